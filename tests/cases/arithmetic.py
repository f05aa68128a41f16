import numpy as np
from scipy import special

import nnlayers.functions as F
from tests.support.case import Case, Ints

X = [(2, 33)]
PAIR = [(2, 1, 33), (3, 1)]
POSITIVE = (0.5, 3.0)
VAL = {"val": 1.7}
DIVISORS = np.array([[3], [-3], [7]], np.int32)
BYTES = [np.array([200, 7, 255], np.uint8), np.array([[0], [3], [9]], np.uint8)]

CASES = [
    Case(F.add2, np.add, PAIR),
    Case(F.bc_add2, np.add, [(), (3,)]),
    Case(F.sub2, np.subtract, PAIR),
    Case(F.mul2, np.multiply, PAIR),
    Case(F.div2, np.divide, PAIR, domain=POSITIVE),
    Case(F.pow2, np.power, PAIR, domain=POSITIVE),
    Case(F.add_n, lambda a, b, c: a + b + c, [*PAIR, (33,)]),
    Case(F.mul_n, lambda a, b, c: a * b * c, X * 3),
    Case(F.add_scalar, lambda x: x + 1.7, X, VAL),
    Case(F.mul_scalar, lambda x: x * 1.7, X, VAL),
    Case(F.pow_scalar, lambda x: x**1.7, X, VAL, domain=POSITIVE),
    Case(F.pow_scalar, lambda x: x**5, X, {"val": 5}),
    Case(F.r_sub_scalar, lambda x: 1.7 - x, X, VAL),
    Case(F.r_div_scalar, lambda x: 1.7 / x, X, VAL, domain=POSITIVE),
    Case(F.r_pow_scalar, lambda x: 1.7**x, X, VAL),
    Case(F.abs, np.abs, X),
    Case(F.exp, np.exp, X),
    Case(F.expm1, np.expm1, X, domain=(-0.1, 0.1)),
    Case(F.log, np.log, X, domain=POSITIVE),
    Case(F.log1p, np.log1p, X, domain=(-0.1, 0.1)),
    Case(F.sqrt, np.sqrt, X, domain=POSITIVE),
    Case(F.erf, special.erf, X),
    Case(F.where, np.where, [Ints((2, 33), 2), (2, 33), (33,)]),
    Case(F.where, np.where, [Ints((2, 3), 2), Ints((2, 3), 9), (3,)], name="where-integers"),
    Case(F.where, lambda c, a, b: np.where(c[:, None], a, b), [Ints((5,), 2), (5, 5), (5, 5)]),
    Case(F.floor_divide, np.floor_divide, PAIR),
    Case(F.floor_divide, np.floor_divide, [Ints((33,), 20, -20), DIVISORS], order=0),
    Case(F.remainder, np.remainder, PAIR),
    Case(F.mod2, np.fmod, PAIR),
    Case(F.mod2, np.mod, [Ints((33,), 20, -20), DIVISORS], order=0),
    Case(F.mod2, np.fmod, [Ints((33,), 20, -20), DIVISORS], {"fmod": True}, order=0),
    Case(F.bit_shift, np.left_shift, BYTES, order=0),
    Case(F.bit_shift, np.right_shift, BYTES, {"direction": "RIGHT"}, order=0),
]
