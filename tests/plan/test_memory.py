"""The arena, recomputation, and what happens when memory runs out."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from tests.support.case import assert_close
from tests.support.models import Net, assert_as_stepwise
from tests.support.plans import arena_bytes, stages
from tests.support.variables import leaf

ROWS, WIDTH = 512, 8
LAYER_BYTES = ROWS * WIDTH * 4


def tower(depth, recomputed=lambda layer: False):
    rng = np.random.default_rng(0)
    h = leaf(rng.standard_normal((ROWS, WIDTH)), need_grad=False)
    weights = [leaf(rng.standard_normal((WIDTH, WIDTH)) / 3) for _ in range(depth)]
    for layer, w in enumerate(weights):
        with nn.recompute(recomputed(layer)):
            h = F.tanh(F.affine(h, w))
    return F.sum(h), weights


def test_a_forward_arena_does_not_grow_with_depth(uncompiled_cpu):
    assert arena_bytes(nn.compile(tower(32)[0])) <= 2 * LAYER_BYTES
    assert arena_bytes(nn.compile(tower(32)[0], skip=["reuse"])) >= 32 * LAYER_BYTES


def test_formulas_work_in_place(uncompiled_cpu):
    h = leaf(np.ones((ROWS, WIDTH)))
    for _ in range(6):
        h = F.tanh(h)
    assert arena_bytes(nn.compile(h, skip=["fuse"])) == LAYER_BYTES


def test_recompute_trades_stages_for_memory(uncompiled_cpu):
    (loss, weights), (lean_loss, lean_weights) = tower(25), tower(25, lambda i: i % 5 != 4)
    step, lean = nn.compile(loss, backward=True), nn.compile(lean_loss, backward=True)
    step()
    lean()
    assert arena_bytes(lean) < 0.5 * arena_bytes(step)
    assert len(stages(lean)) > len(stages(step))
    for have, want in zip(lean_weights, weights, strict=True):
        assert_close(have.g, want.g)


@pytest.mark.parametrize("how", ["compiled", "loop"])
def test_recompute_may_be_set_between_steps(how, uncompiled_cpu):
    def script(net):
        net.train()
        net.hidden.recompute = net.hidden.parent.inputs[0].recompute = True
        net.train()

    assert_as_stepwise(script, how)


def test_a_recomputed_dropout_reuses_its_mask_in_a_compiled_step(context):
    x = leaf(np.ones(256))
    with nn.recompute():
        dropped = F.dropout(x, 0.5)
    y = dropped * dropped
    step = nn.compile(y, backward=True)
    for _ in range(3):
        step()
        np.testing.assert_array_equal(x.g, 2 * y.d)


def limit_memory(monkeypatch, context, largest):
    allocate = context.memory.allocate

    def limited(size, dtype):
        if size * dtype.itemsize > largest:
            raise MemoryError
        return allocate(size, dtype)

    monkeypatch.setattr(context.memory, "allocate", limited)


@pytest.mark.parametrize("how", ["compiled", "loop"])
def test_running_out_of_memory_says_what_is_needed_and_loses_nothing(how, context, monkeypatch):
    def script(net):
        if net.how != "stepwise":
            with monkeypatch.context() as patch:
                limit_memory(patch, context, largest=0)
                with pytest.raises(MemoryError, match=r"needs [\d,.]+ MiB of .*smaller batch"):
                    net.run()
        net.train()

    Net(how).train()  # A library's tuning needs memory too.
    assert_as_stepwise(script, how)


def test_no_room_for_a_result_leaves_an_assigned_variable_as_it_was(context, monkeypatch):
    state = leaf([1, 2], need_grad=False)
    outputs = [F.assign(state, leaf([3, 4])), F.broadcast(leaf([1]), (1 << 20,))]
    step = nn.compile(outputs)
    limit_memory(monkeypatch, context, largest=1 << 20)
    with pytest.raises(MemoryError, match=r"needs 4\.0 MiB"):
        step()
    assert state.d.tolist() == [1, 2]


def test_a_gpu_stays_usable_after_a_step_that_does_not_fit(gpu):
    side = 1 << 19
    w = leaf(np.ones((side, 1)))
    outer = F.sin(w * F.transpose(w, (1, 0)))
    loss = F.sum(outer * F.transpose(outer, (1, 0)))
    solver = S.Sgd(1)
    solver.set_parameters({"w": w})
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ MiB of cuda:0 memory"):
        nn.compile(loss, solver=solver, skip=["fuse"])()
    assert (w.d == 1).all()
    assert_as_stepwise(Net.train, "compiled")


def test_empty_inputs_launch_nothing(context):
    x = leaf(np.zeros((0, 3)))
    y = F.softmax(F.affine(F.relu(x), leaf(np.ones((3, 2)), need_grad=False)))
    step = nn.compile(y, backward=True)
    step()
    assert (stages(step), y.d.shape, x.g.shape) == ([], (0, 2), (0, 3))


@pytest.mark.slow
def test_the_gradient_of_more_than_2_to_the_31_elements(gpu):
    x = nn.Variable((2**31 + 1,), need_grad=True)
    x.d = np.ones(x.shape, np.uint8)
    x.d[-1] = 7
    peak = F.max(x * x)
    nn.compile(peak, backward=True)()
    assert (peak.d, x.g[-1], np.count_nonzero(x.g)) == (49, 14, 1)
