import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

X = [(2, 33)]
UNIT = (-0.9, 0.9)

CASES = [
    Case(F.sin, np.sin, X, domain=(-9, 9)),
    Case(F.cos, np.cos, X, domain=(-9, 9)),
    Case(F.tan, np.tan, X, domain=UNIT),
    Case(F.asin, np.arcsin, X, domain=UNIT),
    Case(F.acos, np.arccos, X, domain=UNIT),
    Case(F.atan, np.arctan, X),
    Case(F.atan2, np.arctan2, [(2, 33), (33,)]),
    Case(F.sinh, np.sinh, X),
    Case(F.cosh, np.cosh, X),
    Case(F.asinh, np.arcsinh, X),
    Case(F.acosh, np.arccosh, X, domain=(1.2, 4)),
    Case(F.atanh, np.arctanh, X, domain=UNIT),
    Case(
        F.sinc, lambda x: np.sinc(x / np.pi), [np.float32([0, 1e-4, -0.09, 0.11, 2, -7])], order=3
    ),
]
