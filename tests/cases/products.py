import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

CASES = [
    Case(F.affine, lambda x, w, b: x.reshape(5, 12) @ w + b, [(5, 3, 4), (12, 7), (7,)]),
    Case(
        F.affine,
        lambda x, w: np.tensordot(x, w, 1),
        [(2, 3, 33), (33, 2, 5)],
        {"base_axis": 2},
        order=3,
    ),
    Case(F.batch_matmul, np.matmul, [(2, 1, 3, 4), (1, 3, 4, 5)]),
    Case(
        F.batch_matmul,
        lambda a, b: a.mT @ b.mT,
        [(3, 4, 1), (3, 5, 4)],
        {"transpose_a": True, "transpose_b": True},
    ),
]
