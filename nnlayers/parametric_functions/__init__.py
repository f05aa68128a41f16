"""Layers that make their own parameters in the current scope. Import it as `PF`."""

from nnlayers.parametric_functions.linear import *
from nnlayers.parametric_functions.normalization import *
from nnlayers.parametric_functions.scoping import *
from nnlayers.parametric_functions.synchronized import *
