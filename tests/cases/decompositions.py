import numpy as np
from scipy import linalg

import nnlayers.functions as F
from tests.support.case import Case


def each(routine):
    return lambda x: np.array([routine(matrix) for matrix in x])


def cholesky(upper):
    return Case(
        lambda x: F.batch_cholesky(F.batch_matmul(x, x, True), upper),
        each(lambda x: linalg.cholesky(x.T @ x, lower=not upper)),
        [(2, 20, 7)],
        name="batch_cholesky",
    )


# Well conditioned, but only after their rows are swapped.
_RNG = np.random.default_rng(0)
MATRICES = (_RNG.uniform(-1, 1, (3, 9, 9)) + 4 * np.eye(9))[:, _RNG.permutation(9)].astype("f") / 4
CASES = [
    Case(F.batch_inv, each(linalg.inv), [MATRICES]),
    Case(F.batch_det, each(linalg.det), [MATRICES], order=3),
    Case(F.batch_logdet, each(lambda x: np.log(linalg.svdvals(x)).sum()), [MATRICES]),
    cholesky(upper=False),
    cholesky(upper=True),
]
