"""Functions that write state or steer the graph, over several steps."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from tests.support.case import assert_close


def leaf(values, need_grad=False, dtype=np.float32):
    return nn.Variable.from_numpy_array(np.array(values, dtype), need_grad=need_grad)


def test_assign_writes_at_every_forward(context):
    total = leaf([1, 2])
    step = F.assign(total, total * 2)
    for _ in range(3):
        step.forward()
    assert total.d.tolist() == step.d.tolist() == [8, 16]


def test_assign_credits_dst_under_grad():
    dst, src = leaf([1, 2], True), leaf([3, 4], True)
    gradients = nn.grad(F.assign(dst, src) ** 2, [dst, src])
    nn.forward_all(gradients)
    assert [g.d.tolist() for g in gradients] == [[6, 8], 0]


def test_sink_computes_and_keeps_its_inputs(context):
    x = leaf([1, 2], True)
    a, b = x * 2, F.sum(x * x)
    end = F.sink(a, b)
    end.forward(clear_no_need_grad=True)
    end.backward(5, clear_buffer=True)
    assert (a.d.tolist(), b.d, x.g.tolist()) == ([2, 4], 5, [4, 6])


@pytest.mark.parametrize("clear", [False, True])
def test_sink_starts_from_gradients_set_after_forward(clear, context):
    x, other = leaf([1, 2], True), leaf([1], True)
    y = x * x
    end = F.sink(y, other, one_input_grad=False)
    for scale in range(1, 6):
        x.grad.zero()
        end.forward(clear_no_need_grad=clear)
        y.g, other.g = np.float32([3, 4]) * scale, 7
        end.backward(clear_buffer=clear)
        assert (x.g.tolist(), other.g) == ([6 * scale, 16 * scale], 7)


@pytest.mark.parametrize("clear", [False, True])
def test_vat_noise_iterates_on_its_buffer(clear, context):
    buffer, curvature = leaf([[3, 4]]), np.float32([[2, 1]])
    loss = F.sum(F.vat_noise(buffer, buffer, eps=2) ** 2 * curvature)
    expected = buffer.d.copy()
    for _ in range(5):
        loss.forward(clear_no_need_grad=clear)
        loss.backward(clear_buffer=clear)
        expected = 8 * curvature * expected / np.linalg.norm(expected)
        assert_close(buffer.d, expected)


def test_mean_subtraction_averages_every_batch(context):
    x, mean, count = leaf([[1, 2], [3, 8]]), leaf([1, 1]), leaf([2], dtype=np.int32)
    y = F.mean_subtraction(x, mean, count)
    y.forward()
    y.forward()
    assert_close(mean.d, [1.5, 3])
    assert (count.d.dtype, count.d) == (np.int32, 4)
    frozen = F.mean_subtraction(x, mean, count, update_running_mean=False)
    frozen.forward()
    assert_close(frozen.d, y.d)
    assert count.d == 4


@pytest.mark.parametrize("test", [False, True])
def test_spectral_norm_holds_its_vectors_constant(test, context):
    w, u = leaf([[1, 2], [3, 8]], True), leaf([1, 0])
    y, before = F.spectral_norm(w, u, test=test, output_u=True)
    y.forward()
    y.backward()
    right = w.d[0] / np.linalg.norm(w.d[0])
    sigma = np.linalg.norm(w.d @ right)
    left = w.d @ right / sigma
    assert_close(w.g, 1 / sigma - w.d.sum() / sigma**2 * np.outer(left, right))
    assert_close(u.d, [1, 0] if test else left)
    assert_close(before.d, [1, 0])


def test_binary_weights_are_stored(context):
    signs, alpha = nn.Variable((2, 2)), nn.Variable((2,))
    weight = leaf([[1, 0], [-3, 5]])
    F.binary_weight_affine(leaf([[1, 2]]), weight, signs, alpha, quantize_zero_to=-1).forward()
    assert (signs.d.tolist(), alpha.d.tolist()) == ([[1, -1], [-1, 1]], [2, 2.5])


@pytest.mark.parametrize(("ema", "expected"), [(False, [-2, 4]), (True, [-1.5, 3.25])])
def test_min_max_quantize_tracks_the_range(ema, expected, context):
    low, high = leaf([-1]), leaf([2.5])
    F.min_max_quantize(leaf([-2, 1, 4]), low, high, leaf([0]), leaf([7]), 0.5, True, ema).forward()
    assert [low.d, high.d] == expected


def test_min_max_quantize_learns_a_range_that_it_also_widens(context):
    low, high = leaf([0], True), leaf([0], True)
    y = F.min_max_quantize(leaf([0.5, 9]), low, high, leaf([0]), leaf([4]), eps=1)
    solver = S.Sgd(0.25)
    solver.set_parameters({"low": low, "high": high})
    step = nn.compile(-F.sum(y), solver=solver)
    step()
    step()
    assert (low.d, high.d) == (0, 1.5)


def test_inq_fixes_half_of_the_rest_and_undoes_the_solver(context):
    weight = leaf([[0.05, -0.11, 0.2, -0.37, 0.38, 0.7, -0.8, 1.3, 0.01]], True)
    fixed = leaf(np.zeros((1, 9)), dtype=np.int32)
    solver = S.Sgd(0.001)
    solver.set_parameters({"weight": weight})
    y = F.inq_affine(leaf([[1]]), weight, fixed, inq_iterations=[1, 2, 4])
    step = nn.compile([F.sum(y), y], solver=solver)
    counts = []
    for _ in range(6):
        step()
        counts.append(fixed.d.sum())
    assert counts == [0, 4, 6, 6, 9, 9]
    assert y.d.tolist() == [[0, -0.125, 0.25, -0.25, 0.5, 0.5, -1, 1, 0]]


def test_inq_can_choose_at_random():
    weight, fixed = leaf(np.ones((1, 4000))), leaf(np.zeros((1, 4000)))
    y = F.inq_affine(leaf([[1]]), weight, fixed, None, 1, 4, [0, 1, 9], "random", seed=1)
    for share in (0.5, 0.75, 0.75):
        y.forward()
        assert fixed.d.mean() == pytest.approx(share, abs=0.03)
