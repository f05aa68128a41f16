import numpy as np

import nnlayers.functions as F
from tests.support.case import Case, Ints

X = [(2, 33)]
SMALL = Ints((33,), 3, -1)
PAIR = [SMALL, Ints((5, 1), 3, -1)]
ODD = [np.float32([0, -1.5, np.inf, -np.inf, np.nan])]
RELATIONS = ["equal", "not_equal", "greater", "greater_equal", "less", "less_equal"]
CONNECTIVES = ["logical_and", "logical_or", "logical_xor"]


def with_one(name):
    function, reference = getattr(F, f"{name}_scalar"), getattr(np, name)
    return Case(function, lambda x: reference(x, 1), [SMALL], {"val": 1}, order=0)


CASES = [
    *(Case(getattr(F, name), getattr(np, name), PAIR, order=0) for name in RELATIONS + CONNECTIVES),
    *map(with_one, RELATIONS + CONNECTIVES),
    Case(F.logical_not, np.logical_not, [SMALL], order=0),
    Case(F.isnan, np.isnan, ODD, order=0),
    Case(F.isinf, np.isinf, ODD, order=0),
    Case(F.reset_nan, lambda x: np.array([0, -1.5, 7]), [ODD[0][[0, 1, 4]]], {"val": 7}, order=0),
    Case(F.reset_inf, lambda x: np.array([0, -1.5, 7, 7]), [ODD[0][:4]], {"val": 7}, order=0),
    Case(F.maximum2, np.maximum, [(2, 33), (33,)]),
    Case(F.minimum2, np.minimum, [(2, 33), (33,)]),
    Case(F.maximum_scalar, lambda x: x.clip(0.3), X, {"val": 0.3}),
    Case(F.minimum_scalar, lambda x: x.clip(None, 0.3), X, {"val": 0.3}),
    Case(F.clip_by_value, lambda x, low: np.minimum(x.clip(low), 1), [(2, 33), (33,)], {"max": 1}),
]
