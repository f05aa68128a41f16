"""nn.grad, and the modes that stop gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from tests.support.variables import computed, leaf, run


@pytest.mark.parametrize("auto", [False, True])
def test_any_order(auto):
    x = leaf([0.5])
    with nn.auto_forward(auto):
        y = F.exp(2 * x) + x**5
        for order, power in enumerate([5 / 16, 20 / 8, 60 / 4, 120 / 2, 120, 0], 1):
            (y,) = nn.grad([y], [x])
            assert_allclose(y.d if auto else computed(y), 2**order * np.e + power, rtol=1e-5)
    assert x.grad.zeroing


def test_backward_through_a_gradient(context):
    x, w = leaf([1, 2]), leaf([3, 4])
    (slope,) = nn.grad(F.sum(w * x * x), x)
    run(F.sum(slope**2))
    assert_allclose(w.g, 8 * w.d * x.d**2)
    assert_allclose(x.g, 8 * w.d**2 * x.d)


def test_unreachable_inputs_give_a_rank_zero_zero():
    (gradient,) = nn.grad([leaf([1]) * 2], [leaf([1, 2])])
    assert gradient.shape == ()
    assert computed(gradient) == 0


def test_inputs_may_be_intermediates_or_the_output():
    x = leaf([3])
    hidden = x * x
    y = hidden * x
    assert [computed(g) for g in nn.grad(y, [x, hidden, y])] == [27, 3, 1]


@pytest.mark.parametrize(
    "seed", [2, np.float32(2), np.full(2, 2.0), leaf([2, 2]), leaf([2, 2]).data], ids=type
)
def test_grad_outputs(seed):
    x = leaf([1, 2])
    (gradient,) = nn.grad([x * x, x * 5], [x], grad_outputs=[seed, None])
    assert_array_equal(computed(gradient), [9, 13])


def test_bad_arguments():
    x = leaf([1, 2])
    with pytest.raises(ValueError, match="2 outputs, but 1"):
        nn.grad([x * 2, x * 3], [x], grad_outputs=[1])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        nn.grad([x * 2], [x], grad_outputs=[np.ones(3)])
    with pytest.raises(TypeError, match="inputs must be Variables"):
        nn.grad([x * 2], [x.d])


@pytest.mark.parametrize("auto", [False, True])
def test_bind_grad_output(auto):
    x = leaf([1, 2])
    with nn.auto_forward(auto):
        (gradient,) = nn.grad([x * x], [x], bind_grad_output=True)
    if not auto:
        gradient.forward()
    assert_array_equal(x.g, [2, 4])


@pytest.mark.parametrize("auto", [False, True])
def test_the_gradient_of_dropout_has_its_mask(auto):
    x = leaf(np.ones(64))
    with nn.auto_forward(auto):
        y = F.dropout(x)
        (gradient,) = nn.grad(y, x)
    if not auto:
        nn.forward_all([y, gradient])
    assert_array_equal(gradient.d, y.d)


def test_no_grad_fixes_parameters_and_lets_other_gradients_through():
    x = leaf([[1]])
    with nn.no_grad():
        y = PF.affine(x, 1)
        assert not PF.affine(leaf([[1]], need_grad=False), 1).need_grad
    run(y)
    w = nn.get_parameters()["affine/W"]
    assert w.grad.zeroing
    assert x.g == w.d


def test_no_grad_under_auto_forward_keeps_no_graph():
    with nn.auto_forward(), nn.no_grad():
        y = leaf([2]) * 3
        with nn.no_grad(False):
            assert (leaf([2]) * 3).need_grad
    assert (y.d, y.parent, y.need_grad) == (6, None, False)
