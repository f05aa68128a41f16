import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

X = [np.float32([-2.5, -1.2, -0.5, 0, 0.49999997, 0.5, 1.5, 2.7])]

CASES = [
    Case(F.floor, np.floor, X, order=0),
    Case(F.ceil, np.ceil, X, order=0),
    Case(F.round, lambda x: np.array([-3, -1, -1, 0, 0, 1, 2, 3]), X, order=0),
    Case(F.sign, lambda x: np.where(x, np.sign(x), 0.25), X, {"alpha": 0.25}, order=0),
]
