"""What two ranks run: `mpiexec -n 2 python -m tests.runtime.uneven_ranks`."""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from tests.support.variables import leaf

LENGTHS = [[1, 1, 2, 1, 3, 3], [4, 5, 5, 6, 4, 7]]

if __name__ == "__main__":
    nn.set_default_context(get_extension_context("numpy"))
    comm, w = nn.communicators.world(), leaf([0])
    step = nn.compile(lambda x: F.sum(x * w), solver=S.Sgd(1), communicator=comm, accumulate=2)
    for length in LENGTHS[comm.rank]:
        step(np.ones(length, np.float32))
    assert w.d == -np.sum(LENGTHS) / 2
    print("passed\n", end="", flush=True)
