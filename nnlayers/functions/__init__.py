"""Every operation on Variables, under nnabla's names. Import it as `F`."""

from nnlayers.functions.activation import *
from nnlayers.functions.arithmetic import *
from nnlayers.functions.attention import *
from nnlayers.functions.contraction import *
from nnlayers.functions.control import *
from nnlayers.functions.convolutions import *
from nnlayers.functions.creation import *
from nnlayers.functions.deconvolutions import *
from nnlayers.functions.gathering import *
from nnlayers.functions.indexing import *
from nnlayers.functions.logic import *
from nnlayers.functions.masks import *
from nnlayers.functions.matrices import *
from nnlayers.functions.normalization import *
from nnlayers.functions.pooling import *
from nnlayers.functions.probabilities import *
from nnlayers.functions.products import *
from nnlayers.functions.random import *
from nnlayers.functions.reduction import *
from nnlayers.functions.rounding import *
from nnlayers.functions.rows import *
from nnlayers.functions.shaping import *
from nnlayers.functions.slicing import *
from nnlayers.functions.sorting import *
from nnlayers.functions.synchronized import *
from nnlayers.functions.trigonometry import *
