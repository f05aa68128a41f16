import functools

import numpy as np

import nnlayers.functions as F
from tests.support.case import Case


def einsum(equation, *shapes):
    return Case(F.einsum, functools.partial(np.einsum, equation), shapes, {"equation": equation})


CASES = [
    Case(F.dot, np.dot, [(2, 3, 4), (2, 4, 5)]),
    Case(F.dot, np.dot, [(4,), (4,)]),
    einsum("bhqd, bhkd -> bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
    einsum("iij,jk,kl,m", (3, 3, 2), (2, 4), (4, 5), (2,)),
    einsum("...ij,...j->i...", (2, 1, 3, 4), (5, 1)),
]
