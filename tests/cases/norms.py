import numpy as np
from numpy.linalg import vector_norm

import nnlayers.functions as F
from tests.support.case import Case

X = [(3, 2, 33)]


def clipped(x, limit=6.5):
    return x * np.minimum(1, limit / vector_norm(x, axis=-1, keepdims=True))


CASES = [
    Case(F.norm, vector_norm, X, order=3),
    Case(F.norm, lambda x: vector_norm(x, axis=(0, 2), ord=1.3), X, {"p": 1.3, "axis": (0, 2)}),
    Case(F.norm, lambda x: abs(x).max(-1), X, {"p": np.inf, "axis": -1}),
    Case(F.norm_normalization, lambda x: x / abs(x).sum(0), X, {"p": 1, "axes": 0}),
    Case(F.clip_by_norm, clipped, X, {"clip_norm": 6.5, "axis": -1}),
    Case(F.clip_by_norm, clipped, [*X, np.float32([[1], [9]])], {"axis": -1}),
    Case(F.clip_grad_by_norm, lambda x: x, X, {"clip_norm": 2, "axes": [1, 2]}, order=0),
    Case(F.clip_grad_by_value, lambda x: x, X, {"min": -0.3, "max": 0.4}, order=0),
]
