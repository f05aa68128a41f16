import numpy as np

import nnlayers.functions as F
from tests.support.case import Case, Ints


def top(x, k, key):
    rows = x.reshape(len(x), -1)
    index = np.argsort(key(rows), stable=True)[:, :k]
    return np.take_along_axis(rows, index, 1), index


def search(side):
    return lambda rows, values: np.stack(list(map(np.searchsorted, rows, values, [side] * 2)))


ROWS = np.array([[0, 1, 1, 1, 4, 6, 6], [-2, 0, 2, 3, 3, 5, 7]])
CASES = [
    Case(
        F.sort,
        lambda x: (np.sort(x, 0), np.argsort(x, 0)),
        [(5, 2, 3)],
        {"axis": 0, "with_index": True},
    ),
    Case(F.sort, lambda x: -np.sort(-x), [(2, 150)], {"reverse": True}),
    Case(
        F.sort,
        lambda x: np.argsort(-x, stable=True),
        [Ints((3, 70), 4)],
        {"reverse": True, "only_index": True},
        order=0,
    ),
    Case(
        F.top_k_data,
        lambda x: top(x, 3, lambda v: -abs(v)),
        [(2, 3, 4)],
        {"k": 3, "abs": True, "with_index": True},
    ),
    Case(F.top_k_data, lambda x: top(x, 2, np.positive)[0], [(3, 5)], {"k": 2, "largest": False}),
    Case(
        F.top_k_data,
        lambda x: x * (x == x.max(-1, keepdims=True)),
        [(2, 3, 4)],
        {"k": 1, "reduce": False, "base_axis": 2},
        order=0,
    ),
    Case(F.top_k_grad, lambda x: x, [(2, 3, 4)], {"k": 3}, order=0),
    Case(F.searchsorted, search("left"), [ROWS, Ints((2, 20), 9, -3)], order=0),
    Case(
        F.searchsorted,
        search("right"),
        [ROWS.astype(np.float32), Ints((2, 20), 9, -3)],
        {"right": True},
        order=0,
    ),
]
