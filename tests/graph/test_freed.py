"""A gradient never takes the zeros that `clear()` leaves for the values of forward."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnlayers as nn
import nnlayers.functions as F
from tests.support.variables import leaf, run


@pytest.mark.parametrize("looks", [False, True])
def test_backward_computes_again_what_the_user_freed(looks, context):
    x = leaf([2])
    hidden = x * x
    y = F.exp(F.sin(hidden))
    for freed in ([hidden], [y], [hidden, y], [hidden, hidden]):
        y.forward()
        for variable in freed:
            variable.data.clear()
        if looks:
            assert freed[0].d == 0
        for _ in range(2):
            x.grad.zero()
            y.backward()
            assert_allclose(x.g, -2.6146 * np.exp(np.sin(4)), rtol=1e-4)
        assert all(variable.data.clear_called for variable in freed)
    y.forward()
    x.d = 3
    hidden.data.clear()
    x.grad.zero()
    y.backward()
    assert_allclose(x.g, -2.6146 * np.exp(np.sin(4)), rtol=1e-4)


@pytest.mark.parametrize("hook", [None, lambda node: None])
@pytest.mark.parametrize("steps", [0, 4])
def test_backward_raises_for_a_freed_leaf_that_it_needs(steps, hook, context):
    x, w = leaf([2], need_grad=False), leaf([3])
    y = x * w
    for _ in range(steps):
        y.forward(clear_no_need_grad=True)
        y.backward(clear_buffer=True)
    y.forward(clear_no_need_grad=True)
    x.data.clear()
    with pytest.raises(RuntimeError, match=r"`clear\(\)` has freed"):
        y.backward(clear_buffer=True, function_pre_hook=hook)
    assert x.data.clear_called
    w.grad.zero()
    run(y)
    assert (x.d, y.d, w.g) == (0, 0, 0)


@pytest.mark.parametrize("hook", [None, lambda node: None])
def test_backward_does_without_freed_values_that_it_does_not_need(hook, context):
    x, w = leaf([2], need_grad=False), leaf([3])
    hidden = x + 1
    y = (hidden + w) * w
    y.forward()
    x.data.clear()
    hidden.data.clear()
    y.backward(function_pre_hook=hook)
    assert (x.d, w.g) == (0, 9)


def test_a_result_may_be_freed_before_an_eager_graph_is_whole():
    x = leaf([2])
    with nn.auto_forward():
        hidden = x * x
        wave = F.sin(hidden)
        hidden.data.clear()
        (wave * 2).backward()
    assert_allclose(x.g, 2 * -2.6146, rtol=1e-4)


def test_a_result_that_forward_read_as_zeros_stays_zeros():
    x, w = leaf([2]), leaf([3])
    with nn.auto_forward():
        hidden = x * x
        hidden.data.clear()
        (hidden * w).backward()
    assert w.g == 0


def test_a_hook_that_frees_what_a_later_node_needs_gets_an_error():
    x = leaf([2])
    hidden = x * x
    y = F.sin(hidden) * hidden
    y.forward()
    with pytest.raises(RuntimeError, match="has freed"):
        y.backward(function_post_hook=lambda node: hidden.data.clear())


def test_an_eager_grad_raises_for_a_freed_result():
    x = leaf([2])
    with nn.auto_forward():
        hidden = x * x
        y = F.sin(hidden)
        hidden.data.clear()
        with pytest.raises(RuntimeError, match="has freed"):
            nn.grad(y, x)
