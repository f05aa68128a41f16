import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

CASES = [
    Case(F.matrix_diag, lambda x: x[..., None] * np.eye(3), [(2, 3)]),
    Case(F.matrix_diag_part, np.linalg.diagonal, [(2, 3, 4, 4)]),
    Case(F.trilu, lambda x: np.triu(x, 1), [(2, 3, 5)], {"k": 1}),
    Case(F.trilu, lambda x: np.tril(x, -1), [(4, 3)], {"k": -1, "upper": False}),
    Case(F.eye_like, lambda x: np.eye(3, 5, 1), [(3, 5)], {"k": 1}, order=0),
]
