"""Solvers written as the manual shows."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from tests.support.case import assert_close
from tests.support.variables import leaf, run

START = np.float32([[1, -2, 3], [0.5, 1, -1]])


class Averaged(S.Solver):
    """A formula, with a `wd` that is an ordinary hyperparameter."""

    state_names = ("m",)

    def __init__(self, lr=0.1, beta1=0.5, wd=0.25):
        super().__init__(lr=lr, beta1=beta1, wd=wd)

    @staticmethod
    @nn.elementwise
    def rule(w, g, m, t, lr, *, beta1, wd):
        m = beta1 * m + (1 - beta1) * g
        return w - lr * m / (1 - beta1**t) - wd * w, m

    @staticmethod
    def expected(w, m, t):
        m = 0.5 * (0 if t == 1 else m) + w
        return 0.75 * w - 0.1 * m / (1 - 0.5**t), m


class ByRow(S.Solver):
    """`F` calls, with a state of its own shape and first value."""

    state_names = ("v",)

    def __init__(self, lr=0.1):
        super().__init__(lr=lr)

    def initial_state(self, parameter):
        return {"v": np.ones((parameter.shape[0], 1))}

    @staticmethod
    def rule(w, g, v, t, lr):
        v = v + F.mean(g**2, axis=1, keepdims=True)
        return w - lr * g / (v * t) ** 0.5, v

    @staticmethod
    def expected(w, v, t):
        v = (1 if t == 1 else v) + (4 * w**2).mean(1, keepdims=True)
        return w - 0.2 * w / (v * t) ** 0.5, v


def started(solver):
    w = leaf(START)
    solver.set_parameters({"w": w})
    return w, F.sum(w**2)


@pytest.mark.parametrize("kind", [Averaged, ByRow])
def test_it_updates_checkpoints_and_compiles(kind, context, tmp_path):
    w, loss = started(solver := kind())
    run(loss)
    solver.update()
    nn.save_checkpoint(tmp_path / "run", [solver])
    w, loss = started(solver := kind(lr=9))
    nn.load_checkpoint(tmp_path / "run", [solver])
    step = nn.compile(loss, solver=solver, loss_scale="dynamic")
    step()
    step()
    expected, state = START, None
    for t in (1, 2, 3):
        expected, state = kind.expected(expected, state, t)
    assert_close(w.d, expected)


def test_a_rule_with_no_state_returns_the_weight_and_may_draw(context):
    class Noisy(S.Solver):
        @staticmethod
        def rule(w, g, t, lr):
            return w - lr * F.rand(shape=w.shape)

    w, loss = started(solver := Noisy(lr=1))
    step = nn.compile(loss, solver=solver)
    step()
    first = START - w.d
    step()
    assert (first > 0).all() and not np.allclose(START - w.d, 2 * first)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "Own must define rule"),
        ({"rule": lambda self, w, g, t, lr: w}, "as a @staticmethod"),
        ({"rule": staticmethod(lambda w, g, t, lr: (w, g))}, "the weight and then each state"),
        ({"rule": staticmethod(lambda w, g, t, lr: lr)}, r"shapes \[\(2, 3\)\], got \[\(\)\]"),
        ({"initial_state": lambda self, w: {"m": 0}}, "'m', not in state_names"),
    ],
)
def test_mistakes_are_named(members, message):
    solver = type("Own", (S.Solver,), members)(lr=1)
    with pytest.raises((TypeError, ValueError), match=message):
        nn.compile(started(solver)[1], solver=solver)()
