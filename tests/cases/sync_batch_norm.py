import numpy as np

import nnlayers.functions as F
from nnlayers.communicators import Communicator
from tests.support.case import Case

ALONE = Communicator()
ALONE.init()


def standardized(x, beta, gamma):
    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta


CASES = [
    Case(
        F.sync_batch_normalization,
        standardized,
        [(4, 3, 5), (1, 3, 1), (1, 3, 1)],
        {"mean": None, "variance": None, "comm": ALONE},
    )
]
