import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

X, CHANNELS = (3, 4, 33), (1, 4, 1)
VARIANCE = np.float32([0.5, 1, 2, 3]).reshape(CHANNELS)
BATCH = [X, CHANNELS, CHANNELS, CHANNELS, VARIANCE]
STATISTICS = {"output_stat": True}


def normalized(x, axes, beta=0, gamma=1):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta, mean, variance


def grouped(x, beta, gamma):
    y, *statistics = normalized(x.reshape(3, 2, 2, 33), (2, 3))
    return y.reshape(X) * gamma + beta, *statistics


CASES = [
    Case(
        F.batch_normalization,
        lambda x, beta, gamma, *_: normalized(x, (0, 2), beta, gamma),
        BATCH,
        STATISTICS,
        wrt=[0, 1, 2],
    ),
    Case(
        F.batch_normalization,
        lambda x, beta, gamma, mean, var: (x - mean) / np.sqrt(var + 1e-5) * gamma + beta,
        BATCH,
        {"batch_stat": False},
    ),
    Case(
        F.fused_batch_normalization,
        lambda x, beta, gamma, mean, var, z: (normalized(x, (0, 2), beta, gamma)[0] + z).clip(0),
        [*BATCH, X],
        wrt=[0, 1, 2, 5],
    ),
    Case(
        F.layer_normalization,
        lambda x, beta, gamma: normalized(x, 2, beta, gamma)[0],
        [X, (1, 1, 33), (1, 1, 33)],
        {"batch_axis": (0, 1)},
    ),
    Case(
        F.instance_normalization,
        lambda x, _, gamma: normalized(x, 1, 0, gamma),
        [X, None, (3, 1, 33)],
        {"channel_axis": -1, **STATISTICS},
    ),
    Case(F.group_normalization, grouped, BATCH[:3], {"num_groups": 2, **STATISTICS}),
    Case(F.tensor_normalization, lambda x: normalized(x, 1)[0], [X], {"axes": [0, 2]}),
    Case(
        F.rms_normalization,
        lambda x, gamma: x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * gamma,
        [X, (33,)],
    ),
    Case(
        F.mean_subtraction,
        lambda x, mean, t: x - (2 * mean + x.mean(0)) / 3,
        [X, X[1:], np.int32([2])],
        wrt=[0],
    ),
]
