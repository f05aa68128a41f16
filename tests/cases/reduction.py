import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

X = [(3, 2, 33)]
WITH_ZEROS = np.float32([[2, 0, 3], [0, 5, 0], [1, -2, 4]])

CASES = [
    Case(F.sum, lambda x: x.sum((0, 2)), X, {"axis": (0, -1)}),
    Case(F.mean, lambda x: x.mean(1, keepdims=True), X, {"axis": 1, "keepdims": True}),
    Case(F.reduce_sum, np.sum, X),
    Case(F.reduce_mean, np.mean, X),
    Case(F.reduce, np.mean, [()], {"op": "mean"}),
    Case(F.prod, lambda x: x.prod((0, 2)), X, {"axis": (0, 2)}, domain=(0.8, 1.2)),
    Case(F.prod, lambda x: x.prod(1), [WITH_ZEROS], {"axis": 1}, order=3),
    Case(F.max, lambda x: x.max((0, 2)), X, {"axis": (0, 2)}),
    Case(F.max, lambda x: (x.max(-1), x.argmax(-1)), X, {"axis": -1, "with_index": True}),
    Case(F.min, lambda x: x.min(keepdims=True), X, {"keepdims": True}),
    Case(F.min, lambda x: x.argmin(0), X, {"axis": 0, "only_index": True}, order=0),
]
