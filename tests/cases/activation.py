import numpy as np
from scipy import special, stats

import nnlayers.functions as F
from tests.support.case import Case

X = [(2, 33)]


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def prelu(x, slope):
    return np.maximum(x, 0) + slope.reshape(-1, 1) * np.minimum(x, 0)


CASES = [
    Case(F.relu, lambda x: x.clip(0), X),
    Case(F.relu6, lambda x: x.clip(0, 6), X, domain=(-3, 9)),
    Case(F.leaky_relu, lambda x: np.maximum(x, 0.3 * x), X, {"alpha": 0.3}),
    Case(F.prelu, prelu, [(2, 3, 33), (3,)]),
    Case(F.prelu, prelu, [(2, 3), ()]),
    Case(F.elu, lambda x: elu(x, 0.7), X, {"alpha": 0.7}),
    Case(F.selu, lambda x: 1.0507009873 * elu(x, 1.6732632424), X),
    Case(F.crelu, lambda x: np.hstack([x, -x]).clip(0), X),
    Case(F.celu, lambda x: elu(np.vstack([x, -x]), 0.5), X, {"alpha": 0.5, "axis": -2}),
    Case(F.sigmoid, special.expit, X, order=3),
    Case(F.log_sigmoid, special.log_expit, X, order=3),
    Case(F.hard_sigmoid, lambda x: (x / 5 + 0.5).clip(0, 1), X, domain=(-4, 4)),
    Case(F.tanh, np.tanh, X),
    Case(F.hard_tanh, lambda x: x.clip(-1, 1), X),
    Case(F.tanh_shrink, lambda x: x - np.tanh(x), X),
    Case(F.softplus, lambda x: np.logaddexp(0, 3 * x) / 3, X, {"beta": 3}),
    Case(F.softsign, lambda x: x / (1 + abs(x)), X),
    Case(F.swish, lambda x: x * special.expit(x), X),
    Case(F.mish, lambda x: x * np.tanh(np.logaddexp(0, x)), X),
    Case(F.gelu, tanh_gelu, X),
    Case(F.gelu, lambda x: x * stats.norm.cdf(x), X, {"approximate": False}),
]
