import numpy as np

import nnlayers.functions as F
from tests.support.case import Case


def made(function, expected, **kwargs):
    return Case(function, lambda: expected, [], kwargs, order=0)


CASES = [
    made(F.constant, np.full((2, 33), -1.5), val=-1.5, shape=(2, 33)),
    made(F.arange, np.arange(9, -3, -0.7), start=9, stop=-3, step=-0.7),
    made(F.arange, np.array([1, 1.1, 1.2]), start=1, stop=1.3, step=0.1),
    made(F.linspace, np.linspace(3, -1, 33), start=3, stop=-1, num=33),
    made(F.linspace, np.array([3]), start=3, stop=-1, num=1),
]
