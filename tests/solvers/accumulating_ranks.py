"""What two ranks run: `mpiexec -n 2 python -m tests.solvers.accumulating_ranks FOLDER`."""

import sys
from pathlib import Path

import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from tests.support.variables import leaf


def build(comm):
    """Two solvers that use one name, and two steps that each reach one of them."""
    weights, solvers = [leaf([0]), leaf([0])], [S.Sgd(1), S.Sgd(1)]
    for w, solver in zip(weights, solvers, strict=True):
        solver.set_parameters({"w": w})
    options = {"solver": solvers, "accumulate": 2, "communicator": comm, "loss_scale": "dynamic"}
    losses = [F.sum(w * slope * (comm.rank + 1)) for w, slope in zip(weights, (2, 20), strict=True)]
    return weights, solvers, [nn.compile(loss, **options) for loss in losses]


def main(folder):
    nn.set_default_context(get_extension_context("numpy"))
    comm = nn.communicators.world()
    _, solvers, (first, _) = build(comm)
    first()
    nn.save_checkpoint(folder / str(comm.rank), solvers)
    comm.barrier()

    weights, solvers, (_, second) = build(comm)
    nn.load_checkpoint(folder / "0", solvers)
    with pytest.raises(RuntimeError, match="own partial sums"):
        second()
    nn.load_checkpoint(folder / str(comm.rank), solvers)
    second()
    assert [w.d.item() for w in weights] == [-3, -30]
    print("passed\n", end="", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
