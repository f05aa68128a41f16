import numpy as np

import nnlayers.functions as F
from tests.support.case import Case


def unpacked(x, _):
    y = np.full((3, 4, 2), 7.0)
    y[:, 0], y[:2, 1], y[0, 2] = x[:3], x[3:5], x[5]
    return y, [3, 2, 1]


CASES = [
    Case(
        F.pack_padded_sequence,
        lambda x, _: (np.concatenate([x[0], x[1, :2], x[2, :2]]), [3, 2, 2, 0]),
        [(4, 3, 2), np.array([3, 3, 1])],
    ),
    Case(
        F.pad_packed_sequence,
        unpacked,
        [(6, 2), np.array([3, 2, 1])],
        {"batch_first": True, "padding_value": 7, "total_length": 4},
    ),
]
