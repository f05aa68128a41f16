"""Every operation on Variables, under nnabla's names. Import it as `F`."""

import typing as _typing

from nnlayers.functions import plugins as _plugins
from nnlayers.functions.arrays.control import *
from nnlayers.functions.arrays.creation import *
from nnlayers.functions.arrays.matrices import *
from nnlayers.functions.arrays.shaping import *
from nnlayers.functions.arrays.slicing import *
from nnlayers.functions.convolutions.convolution import *
from nnlayers.functions.convolutions.deconvolution import *
from nnlayers.functions.convolutions.fused_convolution import *
from nnlayers.functions.convolutions.pooling import *
from nnlayers.functions.elementwise.activation import *
from nnlayers.functions.elementwise.arithmetic import *
from nnlayers.functions.elementwise.logic import *
from nnlayers.functions.elementwise.rounding import *
from nnlayers.functions.elementwise.trigonometry import *
from nnlayers.functions.indexing.gathering import *
from nnlayers.functions.indexing.masks import *
from nnlayers.functions.indexing.rows import *
from nnlayers.functions.indexing.sorting import *
from nnlayers.functions.indexing.subscripts import *
from nnlayers.functions.linalg.decompositions import *
from nnlayers.functions.linalg.einsum import *
from nnlayers.functions.linalg.products import *
from nnlayers.functions.losses.criteria import *
from nnlayers.functions.losses.ctc import *
from nnlayers.functions.losses.metrics import *
from nnlayers.functions.losses.softmax import *
from nnlayers.functions.normalization.layers import *
from nnlayers.functions.normalization.sync_batch_norm import *
from nnlayers.functions.normalization.weight_norm import *
from nnlayers.functions.quantization.quantized_layers import *
from nnlayers.functions.quantization.quantizers import *
from nnlayers.functions.reductions.log_sums import *
from nnlayers.functions.reductions.norms import *
from nnlayers.functions.reductions.reduction import *
from nnlayers.functions.reductions.scans import *
from nnlayers.functions.sampling.distributions import *
from nnlayers.functions.sampling.noise import *
from nnlayers.functions.sequence.attention import *
from nnlayers.functions.sequence.multihead import *
from nnlayers.functions.sequence.packing import *
from nnlayers.functions.sequence.rnn import *
from nnlayers.functions.signal.fft import *
from nnlayers.functions.signal.stft import *
from nnlayers.functions.vision.augmentation import *
from nnlayers.functions.vision.image_augmentation import *
from nnlayers.functions.vision.interpolation import *
from nnlayers.functions.vision.nms import *
from nnlayers.functions.vision.optical_flow import *
from nnlayers.functions.vision.roi_align import *
from nnlayers.functions.vision.warping import *

if not _typing.TYPE_CHECKING:  # A type checker would then accept any name.
    __getattr__ = _plugins.find
