import numpy as np

import nnlayers.functions as F
from tests.support.case import Case, Ints

X = [(2, 33)]
RANGE = [np.float32([end]) for end in (-1, 0.75, 0, 7)]


def nearest(x, levels):
    return np.array(levels)[abs(x[..., None] - levels).argmin(-1)]


def nearest_power(x):
    exponent = nearest(np.log2(abs(x)), [-4, -3, -2, -1, 0])
    return np.sign(x) * 2.0**exponent * (exponent > -4)


def stepped(function, reference, inputs=X, **kwargs):
    return Case(function, reference, inputs, kwargs, order=0)


CASES = [
    stepped(F.binary_sigmoid, lambda x: x > 0),
    stepped(F.binary_tanh, np.sign),
    stepped(F.fixed_point_quantize, lambda x: nearest(x, np.arange(-3, 4) * 0.3), n=3, delta=0.3),
    stepped(F.pow2_quantize, nearest_power, n=4, m=0),
    stepped(F.min_max_quantize, lambda x, *_: nearest(x, np.arange(-4, 4) / 4), [*X, *RANGE]),
    stepped(F.prune, lambda x: x * (abs(x) >= np.quantile(abs(x), 0.6, method="lower")), rate=0.6),
    stepped(
        F.quantize_linear,
        lambda x, scale, zero: (np.rint(x / scale) + zero).clip(0, 255),
        [*X, np.float32([[0.01], [0.1]]), Ints((2, 1), 130, 100)],
        dtype=np.uint8,
    ),
    Case(F.dequantize_linear, lambda x, s, zero: (x - zero) * s, [*X, (2, 1), Ints((2, 1), 9)]),
]
