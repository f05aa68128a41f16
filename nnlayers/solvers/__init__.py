"""Solvers, which update parameters from their gradients. Import it as `S`."""

from nnlayers.solvers.adam import *
from nnlayers.solvers.adaptive import *
from nnlayers.solvers.averaging import *
from nnlayers.solvers.layerwise import *
from nnlayers.solvers.muon import *
from nnlayers.solvers.schedulers import *
from nnlayers.solvers.sgd import *
from nnlayers.solvers.solver import *
