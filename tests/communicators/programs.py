"""What the ranks run: `mpiexec -n N python -m tests.communicators.programs NAME...`."""

import contextlib
import os
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.communicators import group, watchdog
from nnlayers.ext_utils import get_extension_context
from tests.support.case import assert_close
from tests.support.plans import function_names, node_names, stages

BATCH = 8
array = nn.NdArray.from_numpy_array


def network(x, t, normalize):
    h = x
    for name in "ab":
        h = PF.convolution(h, 4, (3, 3), name=name)
        h = F.tanh(normalize(h, name) if normalize else h)
    return F.mean(F.softmax_cross_entropy(PF.affine(h, 3), t))


def trained(comm, normalize=None, by_hand=False, **options):
    """The parameters after a few steps, in which each rank takes its share of every batch."""
    rank, size = (comm.rank, comm.size) if comm else (0, 1)
    nn.clear_parameters()
    nn.seed(0 if by_hand else rank)
    x, t = nn.Variable((BATCH // size, 2, 6, 6)), nn.Variable((BATCH // size, 1))
    loss = network(x, t, normalize)
    solver = S.Momentum(0.1)
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver, communicator=comm, **options)
    rng = np.random.default_rng(0)
    for _ in range(4):
        x.d = rng.normal(size=(BATCH, 2, 6, 6)).astype(np.float32)[rank::size]
        t.d = rng.integers(3, size=(BATCH, 1))[rank::size]
        if by_hand:
            grads = [w.grad for w in nn.get_parameters().values()]
            solver.zero_grad()
            loss.forward(clear_no_need_grad=True)
            callback = comm.all_reduce_callback(grads, 1024, division=True)
            loss.backward(clear_buffer=True, communicator_callbacks=callback)
            solver.update()
        else:
            step()
    return {name: w.d.copy() for name, w in nn.get_parameters(grad_only=False).items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_close(actual[name], values, 1e-4)


def plain(h, name):
    return PF.batch_normalization(h, name=name)


def synchronized(comm):
    return lambda h, name: PF.sync_batch_normalization(h, comm, name=name)


def training(comm):
    comm.bucket_bytes = 600
    assert_same(trained(comm), trained(None))
    whole = trained(None, plain)
    assert_same(trained(comm, synchronized(comm)), whole)
    assert_same(trained(comm, synchronized(comm), by_hand=True), whole)
    options = {"accumulate": 2, "clip_norm": 0.5, "loss_scale": "dynamic", "weight_decay": 0.1}
    assert_same(trained(comm, **options), trained(None, **options))


def native_training(comm):
    comm.bucket_bytes = 600
    whole = trained(None, plain)
    with nn.context_scope(get_extension_context("cpu", fallback=False)):
        assert_same(trained(comm, synchronized(comm)), whole)


def overlap(comm):
    comm.bucket_bytes = 600
    nn.clear_parameters()
    loss = network(nn.Variable((2, 2, 6, 6)), nn.Variable((2, 1)), None)
    solver = S.Sgd(0.1)
    solver.set_parameters(nn.get_parameters())
    backward = stages(nn.compile(loss, solver=solver, communicator=comm), "backward")
    convolutions = [i for i, s in enumerate(backward) if node_names([s]) == ["Convolution"]]
    names = function_names(backward)
    assert names.index("StartAllReduce") < convolutions[0]
    assert convolutions[-1] < names.index("FinishAllReduce")


def second_order(comm):
    """Batches of unequal sizes, with a mean that summed squares would lose."""
    sizes = np.arange(comm.size) + 2
    own = slice(sizes[: comm.rank].sum(), sizes[: comm.rank + 1].sum())
    values, weights = np.random.default_rng(0).normal(size=(2, sizes.sum(), 3))

    def derivatives(rows, comm):
        x = nn.Variable.from_numpy_array(values[rows] + 1e7, need_grad=True)
        y = F.sync_batch_normalization(x, None, None, None, None, comm)
        (first,) = nn.grad(F.sum(F.tanh(y) * weights[rows]), x)
        (second,) = nn.grad(F.sum(first**2), x)
        nn.forward_all([y, first, second])
        return y.d, first.d, second.d

    with nn.context_scope(get_extension_context("numpy", type_config="double")):
        pairs = zip(derivatives(own, comm), derivatives(slice(None), None), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected[own], 1e-6)


def collectives(comm):
    rank, size = comm.rank, comm.size
    total, last = size * (size + 1) // 2, size - 1
    for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int64):
        a, b = array(np.full((2, 3), rank + 1, dtype)), array(np.array(rank + 1, dtype))
        comm.all_reduce([a, b, a])
        assert a.dtype == dtype and (a.data == total).all() and b.data == total
        b.data = np.array(rank + 1, dtype)
        comm.reduce(b, last, division=True)
        assert b.data == (total / size if rank == last else rank + 1)

    a = array(np.array([2**40 + 1])) if rank == last else nn.NdArray((1,))
    comm.bcast(a, last)
    assert a.data.tolist() == [2**40 + 1]

    gathered = [nn.NdArray((2,)) for _ in range(size)]
    comm.all_gather(array(np.float32([rank, 7])), gathered)
    assert [g.data.tolist() for g in gathered] == [[i, 7] for i in range(size)]
    a = nn.NdArray((2,))
    comm.reduce_scatter([array(np.float32([rank + 1, i])) for i in range(size)], a)
    assert a.data.tolist() == [total, rank * size]

    nowhere, somewhere = nn.Variable((2,)), nn.Variable((2,))
    if rank == 0:
        somewhere.g = np.float64([size, 0])
    comm.add_context_and_parameters((nn.get_current_context(), {"a": nowhere, "b": somewhere}))
    comm.allreduce(division=True)
    assert nowhere.grad.zeroing and somewhere.g.tolist() == [1, 0]
    comm.barrier()


class ShortCounts:
    """An MPI communicator that refuses long messages, as those before MPI 4 do from 2 GiB on."""

    def __init__(self, comm, limit):
        self._comm, self._limit, self.size = comm, limit, comm.size

    def __getattr__(self, name):
        def call(*arguments, **options):
            assert all(x.nbytes <= self._limit for x in arguments if isinstance(x, np.ndarray))
            return getattr(self._comm, name)(*arguments, **options)

        return call


def short_counts(comm):
    whole = trained(None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(group, "_PIECE_BYTES", 8))
        for members in (comm._group(), comm._gradient_group):
            stack.enter_context(mock.patch.object(members, "comm", ShortCounts(members.comm, 8)))
        comm.clear_context_parameters()
        collectives(comm)
        assert_same(trained(comm), whole)


def over_2_gib(comm):
    size = 2**29 + 3
    a = array(np.full(size, comm.rank + 1, np.float32))
    comm.bcast(a, 1)
    assert a.data.min() == a.data.max() == 2
    comm.all_reduce(a)
    assert a.data.min() == a.data.max() == 2 * comm.size


def scaled_callback(comm):
    """nnabla's mixed-precision scripts undo their loss scale here."""
    w, unused = (nn.Variable.from_numpy_array(np.float32([1]), need_grad=True) for _ in range(2))
    loss = F.sum(w * (comm.rank + 1.001))
    loss.forward()
    with nn.context_scope(get_extension_context("numpy", type_config="bfloat16")):
        callback = comm.all_reduce_callback([w.grad, unused.grad], 1024, scale_grad=1 / 8)
        loss.backward(8, communicator_callbacks=callback)
    assert_close(w.g, [sum(rank + 1.001 for rank in range(comm.size))], 1e-6)
    assert unused.grad.zeroing


def groups(comm):
    ranks = [comm.size - 1, 0]
    assert comm.new_group(("ends", ranks)) == "ends"
    assert comm.list_groups() == {"world": list(range(comm.size)), "ends": ranks}
    assert comm.find_group("ends") == ranks and comm.find_group("other") == []
    assert comm.local_rank == comm.rank
    a = array(np.float32([comm.rank + 1]))
    if comm.rank in ranks:
        comm.reduce(a, 0, group="ends")
        comm.bcast(a, 0, group="ends")
        assert a.data == comm.size + 1
    else:
        with pytest.raises(ValueError, match="is not in group 'ends'"):
            comm.all_reduce(a, group="ends")


def mismatches(comm):
    odd = comm.rank == 1
    with pytest.raises(ValueError, match=r"shape \(2,\) on rank 0, but \(3,\) on rank 1"):
        comm.all_reduce(nn.NdArray((2 + odd,)))
    with pytest.raises(ValueError, match=r"rank 0 called all_reduce, but rank 1 bcast\(src=0\)"):
        comm.bcast(nn.NdArray(), 0) if odd else comm.all_reduce(nn.NdArray())
    for width, name, message in (
        (2 + odd, "a", r"'a/affine/W' has shape \(4, 2\) on rank 0 and has shape \(4, 3\) on"),
        (2, "ab"[odd], r"'a/affine/W' has shape \(4, 2\) on rank 0 and is missing on rank 1"),
    ):
        nn.clear_parameters()
        loss = F.sum(PF.affine(nn.Variable((1, 4)), width, name=name))
        solver = S.Sgd(0.1)
        solver.set_parameters(nn.get_parameters())
        with pytest.raises(ValueError, match=message):
            nn.compile(loss, solver=solver, communicator=comm)()


def threads(comm):
    from nnlayers.cpu.machine import thread_count

    assert "OMP_NUM_THREADS" in os.environ or thread_count() <= max(os.cpu_count() // comm.size, 1)


def caught_exit(comm):
    with contextlib.suppress(SystemExit):
        sys.exit(3)


def early_exit(comm):
    if comm.rank == 1:
        sys.exit("error: no such folder")
    comm.barrier()


def raised_exit(comm):
    if comm.rank == 1:
        raise SystemExit("error: no such folder")
    comm.barrier()


def fewer_steps(comm):
    loss = F.sum(PF.affine(nn.Variable((1, 4)), 2))
    solver = S.Sgd(0.1)
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver, communicator=comm)
    for _ in range(4 - comm.rank):
        step()


def uneven_ends(comm):
    """Ranks may exit at different times, as may their children, once nobody needs them."""
    comm.new_group(("first", [0]))
    if comm.rank == 0:
        if os.fork() == 0:
            watchdog._leave()
            os._exit(0)
        assert os.wait()[1] == 0
        comm.all_reduce(array(np.float32([1])), group="first")


def failure(comm):
    if comm.rank == 1:
        raise OSError("the disk is full")
    comm.barrier()


if __name__ == "__main__":
    if sys.argv[1] == "failure_before_joining" and os.environ["PMI_RANK"] == "1":
        raise OSError("the disk is full")
    nn.set_default_context(get_extension_context("numpy"))
    communicator = nn.communicators.world()
    for program in sys.argv[1:]:
        globals()[program](communicator)
        print(f"{program} passed\n", end="", flush=True)
