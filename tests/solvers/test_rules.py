"""Each solver against its published rule, written out in NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.linalg import norm

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from tests.support.case import assert_close

RATE, B1, B2, EPS, MU, WD = 0.1, 0.7, 0.8, 0.01, 0.6, 0.05


def move_moments(s, g):
    s.m, s.v = B1 * s.m + (1 - B1) * g, B2 * s.v + (1 - B2) * g**2
    s.peak = np.maximum(s.peak, s.v)
    return s.lr * np.sqrt(1 - B2**s.t) / (1 - B1**s.t)


def momentum(s, w, g):
    s.m = MU * s.m + s.lr * g
    return s.m


def nesterov(s, w, g):
    old, s.m = s.m, MU * s.m - s.lr * g
    return MU * old - (1 + MU) * s.m


def adam(s, w, g):
    return move_moments(s, g) * s.m / (np.sqrt(s.v) + EPS)


def amsgrad(s, w, g):
    move_moments(s, g)
    return s.lr * s.m / (np.sqrt(s.peak) + EPS)


def adabound(s, w, g):
    rate = move_moments(s, g) / (np.sqrt(s.v) + EPS)
    return s.m * np.clip(rate, s.lr * (1 - 1 / (2 * s.t + 1)), s.lr * (1 + 1 / (2 * s.t)))


def amsbound(s, w, g):
    rate = move_moments(s, g) / (np.sqrt(s.peak) + EPS)
    return s.m * np.clip(rate, s.lr * (1 - 1 / (2 * s.t + 1)), s.lr * (1 + s.t / 2))


def adabelief(s, w, g):
    s.m = B1 * s.m + (1 - B1) * g
    s.v = B2 * s.v + (1 - B2) * (g - s.m) ** 2 + EPS
    return s.lr * s.m / (1 - B1**s.t) / (np.sqrt(s.v / (1 - B2**s.t)) + EPS)


def rectified_adabelief(s, w, g):
    step, limit = adabelief(s, w, g), 2 / (1 - B2) - 1
    rho = limit - 2 * s.t * B2**s.t / (1 - B2**s.t)
    if rho <= 4:
        return s.lr * (s.m + WD * w)
    trust = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return trust * step + s.lr * WD * w


def adamax(s, w, g):
    s.m, s.v = B1 * s.m + (1 - B1) * g, np.maximum(B2 * s.v, abs(g))
    return s.lr / (1 - B1**s.t) * s.m / (s.v + EPS)


def lion(s, w, g):
    sign, s.m = np.sign(B1 * s.m + (1 - B1) * g), B2 * s.m + (1 - B2) * g
    return s.lr * (sign + WD * w)


def adagrad(s, w, g):
    s.v = s.v + g**2
    return s.lr * g / (np.sqrt(s.v) + EPS)


def adadelta(s, w, g):
    s.v = B2 * s.v + (1 - B2) * g**2
    delta = np.sqrt(s.m + EPS) / np.sqrt(s.v + EPS) * g
    s.m = B2 * s.m + (1 - B2) * delta**2
    return s.lr * delta


def rmsprop(s, w, g):
    move_moments(s, g)
    return s.lr * g / (np.sqrt(s.v) + EPS)


def graves(s, w, g):
    s.m, s.v = B2 * s.m + (1 - B2) * g, B2 * s.v + (1 - B2) * g**2
    s.peak = MU * s.peak + s.lr * g / np.sqrt(s.v - s.m**2 + EPS)
    return s.peak


def lars(s, w, g):
    return momentum(s, w, 0.5 * norm(w) / (norm(g) + WD * norm(w)) * (g + WD * w))


def lamb(s, w, g):
    move_moments(s, g)
    step = s.m / (1 - B1**s.t) / (np.sqrt(s.v / (1 - B2**s.t)) + EPS) + WD * w
    return s.lr * min(norm(w), 2) / norm(step) * step


def muon(s, w, g):
    s.m = MU * s.m + (1 - MU) * g
    u, values, vt = np.linalg.svd((MU * s.m + (1 - MU) * g).reshape(len(w), -1), False)
    values /= norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    gain = max(1, len(w) / w[0].size) ** 0.5
    return s.lr * (gain * (u * values @ vt).reshape(w.shape) + WD * w)


def decoupled(rule):
    return lambda s, w, g: rule(s, w, g) + s.lr / RATE * WD * w


ADAM = (B1, B2, EPS)
RULES = {
    "Sgd": ((), lambda s, w, g: s.lr * g),
    "Momentum": ((MU,), momentum),
    "Nesterov": ((MU,), nesterov),
    "SgdW": ((MU,), decoupled(momentum)),
    "Adam": (ADAM, adam),
    "AdamW": (ADAM, decoupled(adam)),
    "AMSGRAD": (ADAM, amsgrad),
    "AdaBound": ((*ADAM, RATE, 2), adabound),
    "AMSBound": ((*ADAM, RATE, 2, True), amsbound),
    "AdaBelief": (ADAM, adabelief),
    "AdaBelief rectified": ((*ADAM, 0, False, True, False, True), rectified_adabelief),
    "Adamax": (ADAM, adamax),
    "Lion": ((B1, B2), lion),
    "Adagrad": ((EPS,), adagrad),
    "Adadelta": ((B2, EPS), adadelta),
    "RMSprop": ((B2, EPS), rmsprop),
    "RMSpropGraves": ((B2, MU, EPS), graves),
    "Lars": ((MU, 0.5, EPS), lars),
    "Lamb": ((B1, B2, 0, 2, EPS, True), lamb),
    "Muon": ((MU,), muon),
}


@pytest.mark.parametrize("name", RULES)
def test_rule_under_decay_and_a_falling_rate(name, context):
    arguments, rule = RULES[name]
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(3, 4))
    w = nn.Variable.from_numpy_array(expected.astype(np.float32), need_grad=True)
    solver = getattr(S, name.split()[0])(RATE, *arguments)
    solver.set_parameters({"w": w})
    state = SimpleNamespace(m=0, v=0, peak=0)
    for state.t in range(1, 9):
        state.lr, g = RATE * 0.9**state.t, rng.normal(size=w.shape).astype(np.float32)
        w.g = g
        solver.set_learning_rate(state.lr)
        solver.weight_decay(WD)
        solver.update()
        decayed = g if solver.weight_decay_is_fused() else g + WD * expected
        expected = expected - rule(state, expected, decayed)
    assert_close(w.d, expected)
    assert solver.get_states()["w"].t == 8


@pytest.mark.parametrize("shape", [(5, 3), (4, 2, 3, 3), (1, 4, 1, 1)])
def test_muon_on_tall_matrices_and_filters(shape, context):
    g = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    w, still = (nn.Variable(shape, need_grad=True) for _ in range(2))
    solver = S.Muon(RATE, MU)
    solver.set_parameters({"w": w, "still": still})
    nn.compile(F.sum(w * g + still * 0), solver=solver)()
    assert_close(w.d, -muon(SimpleNamespace(m=0, lr=RATE), np.zeros(shape), g))
    assert not still.d.any()


def test_every_solver_has_a_rule_here():
    classes = [c for c in vars(S).values() if isinstance(c, type) and hasattr(c, "rule")]
    assert {c.__name__ for c in classes} == {name.split()[0] for name in RULES}
