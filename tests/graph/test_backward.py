"""What forward and backward compute, keep and free."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.function import PythonFunction
from tests.support.variables import computed, leaf, run


def test_building_computes_nothing_unless_auto_forward():
    x = leaf([2])
    assert (x * 3).d == 0
    with nn.auto_forward():
        y = x * 3 + 1
    assert y.d == 7
    x.d = 1
    assert computed(y) == 4


def test_need_grad_propagates_and_may_change_after_building():
    x, w = leaf([2], need_grad=False), leaf([3])
    assert not nn.Variable((1,)).need_grad
    assert not (x * 2).need_grad
    hidden = x * w
    y = hidden + w
    assert y.need_grad
    run(y)
    assert (x.g, w.g) == (0, 3)
    x.need_grad = True
    run(y)
    assert (x.g, w.g) == (3, 6)
    hidden.need_grad = False
    run(y)
    assert (x.g, w.g) == (3, 7)


def test_an_intermediate_can_ask_for_its_own_gradient():
    hidden = (leaf([1], need_grad=False) * 2).apply(need_grad=True)
    run(hidden * 3)
    assert hidden.g == 3


def test_leaves_accumulate_intermediates_do_not_and_the_root_stays(context):
    x = leaf([2])
    hidden = 3 * x
    y = hidden * x
    y.g = 5
    run(y)
    y.backward()
    assert (x.g, hidden.g, y.g) == (24, 2, 5)


@pytest.mark.parametrize(
    "seed", [3, 3.0, np.float32(3), np.full(2, 3), [3, 3], "array", "variable", None]
)
def test_the_seed(seed):
    x = leaf([1, 2])
    y = x * x
    y.g = 3
    given = {"array": leaf([3, 3]).data, "variable": leaf([3, 3])}
    run(y, given[seed] if isinstance(seed, str) else seed)
    assert_array_equal(x.g, [6, 12])


def test_a_seed_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"grad has shape \(3,\)"):
        run(leaf([1, 2]) * 2, np.ones(3))


def test_repeated_inputs(context):
    x = leaf([2, 3])
    x.grad.zero()
    run(x * x * x)
    assert_array_equal(x.g, [12, 27])
    x.grad.zero()
    run(F.concatenate(x, x))
    assert_array_equal(x.g, [2, 2])


def test_broadcasts_are_undone(context):
    a, b = leaf([[1], [2]]), leaf([[10, 20, 30]])
    run(a * b)
    assert_array_equal(a.g, [[60], [60]])
    assert_array_equal(b.g, [[3, 3, 3]])


def test_empty_and_rank_zero(context):
    empty = leaf(np.zeros((0, 3)))
    assert_array_equal(computed(F.sum(empty, 0)), [0, 0, 0])
    w = leaf(np.ones((3, 2)))
    y = F.affine(empty, w)
    run(y)
    assert y.d.shape == (0, 2)
    assert_array_equal(w.g, np.zeros((3, 2)))
    x = leaf(3)
    y = x * x
    run(y)
    assert (y.d, x.g) == (9, 6)


def chain(length):
    x = y = leaf([0])
    for _ in range(length):
        y = y + 1
    run(y)
    assert (y.d, x.g) == (length, 1)
    first = weakref.ref(x)
    del x, y
    assert first() is None


def test_a_chain_deeper_than_the_recursion_limit():
    chain(1500)


@pytest.mark.slow
def test_a_chain_of_50_000():
    chain(50_000)


def test_diamonds_are_walked_once():
    x = h = leaf([3])
    for _ in range(60):
        h = (h + h) * 0.5
    run(h)
    assert (h.d, x.g, h.rank) == (3, 1, 120)


def test_clear_buffer_keeps_leaves_the_root_and_persistent_values():
    x = leaf([2])
    dropped = x * x
    kept = (dropped + 1).apply(persistent=True)
    y = kept * 2
    y.forward(clear_buffer=True)
    assert (x.d, kept.d, y.d) == (2, 5, 10)
    assert dropped.data.clear_called
    with pytest.raises(RuntimeError, match="persistent"):
        _ = dropped.d
    y.forward()
    y.backward(clear_buffer=True)
    assert (x.g, kept.g, kept.d) == (8, 2, 5)
    with pytest.raises(RuntimeError, match="persistent"):
        _ = dropped.g


@pytest.mark.parametrize("hook", [None, lambda node: None])
def test_backward_after_clearing_is_right_or_raises(hook):
    x = leaf([2])
    y = F.sin(x * x)
    y.forward(clear_buffer=True)
    y.backward(function_pre_hook=hook)
    assert_allclose(x.g, -2.6146, rtol=1e-4)
    y.forward(clear_buffer=True)
    x.d = 3
    with pytest.raises(RuntimeError, match="call forward again"):
        y.backward(function_pre_hook=hook)


@pytest.mark.parametrize("zeroes", [True, False])
def test_a_training_loop_gives_the_same_gradients_at_every_step(zeroes, context):
    x, w = leaf([0], need_grad=False), leaf([2])
    y = F.sum(F.tanh(x * w) * w)
    total = 0
    for step in range(6):
        x.d = value = step / 5
        if zeroes or step == 3:
            w.grad.zero()
            total = 0
        y.forward(clear_no_need_grad=True)
        assert_allclose(y.d, 2 * np.tanh(2 * value), rtol=1e-5)
        y.backward(1 if step < 4 else 2, clear_buffer=True)
        slope = np.tanh(2 * value) + 2 * value / np.cosh(2 * value) ** 2
        total += slope * (1 if step < 4 else 2)
        assert_allclose(w.g, total, rtol=1e-5)


def test_a_training_loop_may_skip_backward_or_run_another_graph_first():
    x, w = leaf([1], need_grad=False), leaf([2])
    hidden = F.exp(x * w)
    y, other = hidden * w, hidden + 1
    for step in range(8):
        x.d = step / 8
        w.grad.zero()
        y.forward(clear_no_need_grad=True)
        if step == 3:
            continue
        if step > 4:
            other.forward(clear_buffer=step > 5)
        y.backward(clear_buffer=step != 4)
        assert_allclose(w.g, np.exp(step / 4) * (1 + step / 4), rtol=1e-5)


def test_an_unlinked_variable_shares_values_and_gradient():
    x = leaf([1, 2])
    hidden = x * 2
    unlinked = hidden.get_unlinked_variable()
    assert unlinked.parent is None
    assert unlinked.need_grad
    assert (hidden.get_number_of_references, x.get_number_of_references) == (2, 1)
    y = unlinked * unlinked
    for step in range(1, 5):
        unlinked.grad.zero()
        hidden.forward(clear_no_need_grad=True)
        y.forward(clear_no_need_grad=True)
        y.backward(clear_buffer=True)
        assert_array_equal(hidden.g, [4, 8])
        hidden.backward(None, clear_buffer=True)
        assert_array_equal(x.g, [8 * step, 16 * step])


def test_forward_all_draws_shared_random_numbers_once():
    dropped = F.dropout(leaf(np.ones(64)))
    a, b = dropped + 1, dropped * 2
    nn.forward_all([a, b])
    assert_array_equal(a.d - 1, b.d / 2)


@pytest.mark.parametrize("hook", [None, lambda node: None])
@pytest.mark.parametrize("seed", [-1, 5])
def test_recomputed_dropout_reuses_its_mask(seed, hook, context):
    x = leaf(np.ones(64))
    with nn.recompute():
        hidden = F.dropout(x, seed=seed) * x
    y = hidden * x
    masks = set()
    for _ in range(4):
        x.grad.zero()
        y.forward(clear_no_need_grad=True)
        F.dropout(x).forward()
        y.backward(clear_buffer=True, function_post_hook=hook)
        assert_array_equal(x.g, 3 * y.d)
        masks.add(y.d.tobytes())
    assert len(masks) == 4


def test_recomputation_moves_running_statistics_once():
    x = leaf([[1], [3]])
    with nn.recompute():
        hidden = PF.batch_normalization(x)
    run(hidden * hidden)
    assert_allclose(nn.parameter.get_parameter("bn/mean").d, 0.2)


class Twice(nn.Function):
    def __init__(self):
        self.notes = []

    def setup(self, inputs):
        return inputs

    def forward(self, inputs, outputs):
        np.multiply(inputs[0], 2, out=outputs[0])

    def backward(self, grads, inputs, outputs):
        return (self(grads[0]),)


class TwiceInPython(PythonFunction):
    name = "TwiceInPython"

    def setup_impl(self, inputs, outputs):
        outputs[0].reset_shape(inputs[0].shape, True)

    def forward_impl(self, inputs, outputs):
        outputs[0].d = 2 * inputs[0].d

    def backward_impl(self, inputs, outputs, propagate_down, accum):
        inputs[0].g = 2 * outputs[0].g + (inputs[0].g if accum[0] else 0)


@pytest.mark.filterwarnings("ignore:Twice has no cuda kernel")
@pytest.mark.parametrize("layer", [Twice, TwiceInPython])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_dropped_graph_is_freed_without_the_cycle_collector(compiled, layer, context):
    nn.set_default_context(context.replace(fallback=True))
    gc.disable()
    try:
        x, custom = leaf(np.ones((2, 2))), layer()
        custom.table = np.ones(8)
        hidden = F.dropout(PF.batch_normalization(custom(x * x + 1)))
        y = F.sum(F.softmax(hidden))
        for _ in range(3):
            y.forward(clear_no_need_grad=True)
            y.backward(clear_buffer=True)
        if compiled:
            nn.compile(y, backward=True)()
        run(y)
        nodes = []
        y.visit(nodes.append)
        parts = [x, custom, custom.table, hidden, hidden.data._storage, hidden.d.base, *nodes]
        # Equal calls of a built-in function share one copy of it, which holds no values.
        parts += [node.function for node in nodes if node._prepared is None]
        references = list(map(weakref.ref, parts))
        del x, custom, hidden, y, nodes, parts
        assert [r() for r in references if r() is not None] == []
    finally:
        gc.enable()
