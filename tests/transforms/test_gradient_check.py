import re

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF


def square_with(rule):
    @nn.elementwise
    def square(a, x):
        return a + x * x

    square.gradient(lambda dy, a, x: (dy, rule(dy, x)))
    return square


POINT = [np.zeros(2, np.float32), np.array([0, 3], np.float32)]


def test_a_failure_names_the_input_the_index_and_both_values():
    with pytest.raises(nn.GradientError, match=r"square.*input 1 at index \(1,\)") as caught:
        nn.check_gradients(square_with(lambda dy, x: dy * x * 2.001), POINT)
    claimed, numeric = map(float, re.findall(r"gives? (-?[\d.]+)", str(caught.value)))
    assert claimed / numeric == pytest.approx(2.001 / 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_never_agrees(bad):
    with pytest.raises(nn.GradientError):
        nn.check_gradients(square_with(lambda dy, x: dy * bad), POINT)
    with pytest.raises(nn.GradientError):
        nn.check_gradients(lambda x: x * bad, POINT[:1])


def test_inputs_outside_the_domain_are_not_blamed_on_the_gradient():
    with pytest.raises(nn.GradientError, match="an output is inf or NaN at these inputs"):
        nn.check_gradients(F.log, [-np.ones(2)])


def test_a_gradient_that_is_wrong_only_at_order_two():
    layer = square_with(lambda dy, x: dy * (2 * x + F.round(x * 0)) + dy * F.round(x * 1e-3) * 50)
    nn.check_gradients(layer, POINT)
    with pytest.raises(nn.GradientError, match="order 2"):
        nn.check_gradients(layer, POINT, order=2)


@pytest.mark.parametrize(
    ("function", "values", "kinks"), [(F.relu, [0, 1, -1], [0]), (F.max, [3, 3, 1], [0, 1])]
)
def test_kinks_are_reported_and_not_failed(function, values, kinks):
    report = nn.check_gradients(function, [np.array(values, np.float32)])
    assert [kink.at for kink in report.kinks] == [(i,) for i in kinks]
    assert report.checked == len(values) - len(kinks)


def test_nan_is_not_excused_by_a_kink():
    @nn.elementwise
    def magnitude(x):
        return abs(x)

    magnitude.gradient(lambda dy, x: (dy * x / abs(x),))
    with pytest.raises(nn.GradientError, match="gives nan"):
        nn.check_gradients(magnitude, [np.zeros(1)])


def test_differences_are_taken_in_float64():
    # Near 100, a step of 1e-6 is lost in any shorter type.
    report = nn.check_gradients(F.sin, [np.array([100], np.float16)], order=3)
    assert (report.checked, report.kinks) == (3, [])


def test_random_and_stateful_layers_repeat_their_draws():
    x = np.random.default_rng(0).normal(size=(4, 2))
    report = nn.check_gradients(lambda x: F.dropout(PF.batch_normalization(x)), [x], order=2)
    assert report.checked == 16


def test_the_check_leaves_no_trace():
    w = nn.Variable.from_numpy_array(np.ones(2), need_grad=True)
    w.g = 5
    before = np.random.get_state()[1].copy()
    nn.check_gradients(lambda x: x * w, [np.ones(2)])
    assert (np.random.get_state()[1] == before).all()
    assert list(w.g) == [5, 5]


def test_there_must_be_something_to_check():
    with pytest.raises(ValueError, match="no input holds floats"):
        nn.check_gradients(F.relu, [np.array([1])])
    with pytest.raises(ValueError, match="order"):
        nn.check_gradients(F.relu, POINT[:1], order=0)


@pytest.mark.parametrize(
    ("function", "inputs", "options", "message"),
    [
        (lambda x: np.sin(x.d), [np.ones(3)], {}, "must return Variables"),
        (F.add2, np.ones((2, 3)), {}, "inputs must be a list"),
        (F.tanh, [np.ones(3)], {"wrt": [-1]}, "wrt must be among"),
        (F.tanh, [np.ones(3)], {"max_elements": 0}, "max_elements must be at least 1"),
    ],
)
def test_a_call_that_would_check_the_wrong_thing_is_refused(function, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.check_gradients(function, inputs, **options)
