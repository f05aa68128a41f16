"""Every operation on Variables, under nnabla's names. Import it as `F`."""

import typing as _typing

from nnlayers.functions import plugins as _plugins
from nnlayers.functions.activation import *
from nnlayers.functions.arithmetic import *
from nnlayers.functions.attention import *
from nnlayers.functions.augmentation import *
from nnlayers.functions.contraction import *
from nnlayers.functions.control import *
from nnlayers.functions.convolution_block import *
from nnlayers.functions.convolutions import *
from nnlayers.functions.creation import *
from nnlayers.functions.deconvolutions import *
from nnlayers.functions.distributions import *
from nnlayers.functions.fourier import *
from nnlayers.functions.gathering import *
from nnlayers.functions.image_changes import *
from nnlayers.functions.indexing import *
from nnlayers.functions.linear_algebra import *
from nnlayers.functions.logic import *
from nnlayers.functions.losses import *
from nnlayers.functions.masks import *
from nnlayers.functions.matrices import *
from nnlayers.functions.motion import *
from nnlayers.functions.multihead import *
from nnlayers.functions.normalization import *
from nnlayers.functions.norms import *
from nnlayers.functions.pooling import *
from nnlayers.functions.probabilities import *
from nnlayers.functions.products import *
from nnlayers.functions.quantization import *
from nnlayers.functions.quantized_layers import *
from nnlayers.functions.random import *
from nnlayers.functions.recurrent import *
from nnlayers.functions.reduction import *
from nnlayers.functions.regions import *
from nnlayers.functions.resizing import *
from nnlayers.functions.rounding import *
from nnlayers.functions.rows import *
from nnlayers.functions.scans import *
from nnlayers.functions.sequences import *
from nnlayers.functions.shaping import *
from nnlayers.functions.slicing import *
from nnlayers.functions.sorting import *
from nnlayers.functions.spectrogram import *
from nnlayers.functions.suppression import *
from nnlayers.functions.synchronized import *
from nnlayers.functions.trigonometry import *
from nnlayers.functions.validation import *
from nnlayers.functions.warping import *
from nnlayers.functions.weights import *

if not _typing.TYPE_CHECKING:  # A type checker would then accept any name.
    __getattr__ = _plugins.find
