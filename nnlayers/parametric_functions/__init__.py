"""Layers that make their own parameters in the current scope. Import it as `PF`."""

from nnlayers.parametric_functions.binary import *
from nnlayers.parametric_functions.linear import *
from nnlayers.parametric_functions.low_rank import *
from nnlayers.parametric_functions.min_max import *
from nnlayers.parametric_functions.normalization import *
from nnlayers.parametric_functions.quantized import *
from nnlayers.parametric_functions.rnn_layers import *
from nnlayers.parametric_functions.scoping import *
from nnlayers.parametric_functions.sync_batch_norm import *
from nnlayers.parametric_functions.transformers import *
