"""A process that no launcher started is a job of one rank, which needs no MPI."""

import ctypes
import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.communicators import MultiProcessCommunicator
from nnlayers.cuda.collectives import NcclLink
from nnlayers.ext_utils import get_extension_context
from tests.communicators import programs
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.plans import is_generated, uncompiled_stages


class LoneNccl:
    """Stands in for `cupy.cuda.nccl` on the emulator. A type's code is its size in bytes."""

    NCCL_UINT8, NCCL_FLOAT16, NCCL_BFLOAT16, NCCL_FLOAT32 = 1, 2, 2, 4
    NCCL_FLOAT64 = NCCL_INT64 = 8
    NCCL_SUM = NCCL_AVG = 0
    groupStart = groupEnd = get_unique_id = staticmethod(lambda: None)

    class NcclCommunicator:
        def __init__(self, size, key, rank):
            assert (size, rank) == (1, 0)

        def allReduce(self, source, target, count, kind, op, stream):
            ctypes.memmove(target, source, count * kind)

        def reduce(self, source, target, count, kind, op, root, stream):
            ctypes.memmove(target, source, count * kind)

        def broadcast(self, source, target, count, kind, root, stream):
            ctypes.memmove(target, source, count * kind)


@pytest.fixture(autouse=True)
def nccl_where_there_is_no_gpu(monkeypatch):
    if importlib.util.find_spec("cupy") is None:
        monkeypatch.setattr("nnlayers.cuda.collectives._nccl", lambda: LoneNccl)


def joined():
    comm = MultiProcessCommunicator(nn.get_current_context())
    comm.init()
    return comm


def test_world_is_none_and_mpi_is_not_loaded():
    code = "import sys, nnlayers as nn; print(nn.communicators.world(), 'mpi4py' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None False\n"


def test_collectives():
    programs.collectives(joined())


def test_nccl_collectives_on_cuda(cuda):
    programs.collectives(joined())


def test_nccl_inside_a_captured_step_on_cuda(cuda):
    with nn.context_scope(get_extension_context("numpy")):
        expected = programs.trained(None, programs.plain)
    comm = joined()
    comm.bucket_bytes = 600
    programs.assert_same(programs.trained(comm, programs.synchronized(comm)), expected)
    assert [type(link).__name__ for link in comm._gradient_group._links.values()] == ["NcclLink"]


def test_nccl_is_called_while_capturing_and_then_only_replayed(gpu, monkeypatch):
    import cupy

    capturing, add_up = [], NcclLink.sum

    def watched(*arguments):
        capturing.append(cupy.cuda.get_current_stream().is_capturing())
        add_up(*arguments)

    monkeypatch.setattr(NcclLink, "sum", watched)
    w = nn.Variable.from_numpy_array(np.zeros(1 << 20, np.float32), need_grad=True)
    solver = S.Sgd(1.0)
    solver.set_parameters({"w": w})
    x = nn.Variable(w.shape)
    step = nn.compile(F.sum(w * x), solver=solver, communicator=joined())
    for value in (1, 2, 3, 4):
        x.d = np.float32(value)
        step()
    assert capturing == [True]
    assert (w.d == -10).all()


def test_every_gradient_of_a_large_bucket_is_packed_on_cuda():
    with standing_in(CollectingGpu()), nn.context_scope(get_extension_context("cuda")):
        comm, h = joined(), nn.Variable((2, 512))
        comm.bucket_bytes = 1 << 28
        for layer in range(6):
            h = F.tanh(PF.affine(h, 512, name=str(layer)))
        solver = S.Sgd(0.1)
        solver.set_parameters(nn.get_parameters())
        planned = uncompiled_stages(nn.compile(F.sum(h), solver=solver, communicator=comm))
    (bucket,) = (stage.inputs[0].buffer for stage in planned if stage.is_collective)
    kernels = (
        kernel for stage in planned if is_generated(stage) for kernel in stage.function.kernels
    )
    stores = [ref for stage in planned if is_generated(stage) for ref in stage.outputs]
    assert sum(len(kernel.stores) for kernel in kernels) == len(stores)
    assert sum(ref.size for ref in stores if ref.buffer is bucket) == bucket.size


def test_buckets_wait_for_their_own_gradients_and_each_other_only(context):
    comm = joined()
    comm.bucket_bytes = 4 * (16 * 16 + 16)
    h = nn.Variable((4, 16))
    for layer in range(6):
        h = F.tanh(PF.affine(h, 16, name=str(layer)))
    solver = S.Sgd(0.1)
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(F.sum(h), solver=solver, communicator=comm)
    step()
    plan = step._next()[1].binding.plan
    behind = []
    for after in plan.allocation.after:
        behind.append(set(after).union(*(behind[i] for i in after)))
    sums = [i for i, stage in enumerate(plan.stages) if stage.is_collective]
    products = {i for i, stage in enumerate(plan.stages) if stage.function.name == "MatMul"}
    assert len(sums) >= 6
    assert all(behind[later] >= {*sums[:turn]} for turn, later in enumerate(sums))
    assert sum(i > sums[0] for i in products) >= 8
    if context.extension == "cuda":  # Elsewhere stages run in order, and share space freely.
        assert not any(behind[i] & {*sums} for i in products)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda comm: comm.all_reduce(nn.Variable()), TypeError, "x.data or x.grad, got Variable"),
        (lambda comm: comm.bcast(nn.NdArray(), 1), ValueError, "rank 1 is not in group 'world'"),
        (lambda comm: comm.all_reduce([], group="g"), ValueError, "unknown group 'g'"),
        (lambda comm: comm.new_group(("g", [0, 0])), ValueError, "must differ and be below 1"),
        (lambda comm: comm.new_group(("world", [0])), ValueError, "already names"),
        (lambda comm: comm.all_gather(nn.NdArray(), []), ValueError, "needs 1 arrays of shape"),
        (lambda comm: type(comm)().rank, RuntimeError, r"call its init\(\) first"),
        (lambda comm: nn.compile(nn.Variable(), communicator=1), TypeError, "must come from"),
    ],
)
def test_bad_calls_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(joined())
