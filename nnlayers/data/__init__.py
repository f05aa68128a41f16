"""Data sets, and iterators that make batches of them."""

from nnlayers.data.arrays import *
from nnlayers.data.caches import *
from nnlayers.data.cifar import *
from nnlayers.data.csv_source import *
from nnlayers.data.digits import *
from nnlayers.data.factories import *
from nnlayers.data.idx import *
from nnlayers.data.iterator import *
from nnlayers.data.slices import *
from nnlayers.data.sources import *
