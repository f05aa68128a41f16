import numpy as np
from scipy import stats

import nnlayers.functions as F
from tests.support.case import Case

CHANNELS = (1, 1, 4)


def block(x, w, bias, beta, gamma, mean, variance, z):
    padded = np.pad(x, [(0, 0), (2, 0), (0, 0)], "reflect")
    y = sum(padded[:, i : i + 9] @ w[:, i].T for i in range(3))
    y = stats.zscore(y, (0, 1)) * gamma + beta + z
    return np.maximum(y, 0.2 * y)


CASES = [
    Case(
        F.fused_convolution,
        block,
        [(2, 9, 3), (4, 3, 3), None, *[CHANNELS] * 4, (2, 9, 4)],
        {
            "pad": (2, 0),
            "pad_mode": "reflect",
            "channel_last": True,
            "nonlinearity": "leaky_relu",
            "nonlinearity_args": [0.2],
        },
        wrt=[0, 1, 3, 4, 7],
    ),
]
