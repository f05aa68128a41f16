import numpy as np

import nnlayers.functions as F
from tests.support.case import Case, Ints

MASK = np.array([[0, 2, 1], [-1, 0, 1]])


def scattered(x, mask, output=None):
    y = np.zeros(mask.shape + x.shape[1:]) if output is None else output.copy()
    y[mask != 0] = x[: np.count_nonzero(mask)]
    return y


CASES = [
    Case(F.bool_fill, lambda x, m: np.where(m, -1.5, x), [(4, 2, 3), MASK], {"value": -1.5}),
    Case(F.bool_gather, lambda x, m: x[m != 0], [(2, 3, 4), MASK]),
    Case(F.bool_scatter, scattered, [(4, 2), MASK]),
    Case(F.bool_scatter, scattered, [(5,), MASK, (2, 3)]),
    Case(F.nonzero, lambda x: np.array(x.nonzero()), [Ints((2, 3, 4), 2)], order=0),
    Case(F.unique, np.unique, [(2, 3)]),
    Case(
        F.unique,
        lambda x: np.unique(x, True, True, True, axis=1),
        [Ints((2, 9), 2)],
        {
            "flatten": False,
            "axis": 1,
            "with_index": True,
            "with_inverse": True,
            "with_counts": True,
        },
        order=0,
    ),
]
