import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

MATRICES = [(3, 33), (33, 4), (33, 4)]
# A kernel as long as the signal makes a convolution one matrix product.
SIGNALS = [(3, 2, 5), (4, 2, 5), (4, 2, 5)]
WEIGHT = np.float32([[0.05, -0.11, 0.2], [-0.37, 0.38, 0.7], [-0.8, 1.3, 0.01]])
HALF_FIXED = np.array([[0.05, -0.11, 0.2], [-0.37, 0.5, 0.5], [-1, 1, 0.01]])
FREE = np.zeros((3, 3), np.int32)


def correlate(x, w):
    return np.tensordot(x, w, [(1, 2), (1, 2)])[..., None]


def scaled_signs(w, axes):
    return np.sign(w) * abs(w).mean(axes, keepdims=True)


def layer(function, reference, inputs, **kwargs):
    return Case(function, lambda x, w, *_: reference(x, w), inputs, kwargs, order=0, wrt=[0, 1])


CASES = [
    layer(F.binary_connect_affine, lambda x, w: x @ np.sign(w), MATRICES),
    layer(F.binary_connect_convolution, lambda x, w: correlate(x, np.sign(w)), SIGNALS),
    layer(F.binary_weight_affine, lambda x, w: x @ scaled_signs(w, 0), [*MATRICES, (4,)]),
    layer(
        F.binary_weight_convolution,
        lambda x, w: correlate(x, scaled_signs(w, (1, 2))),
        [*SIGNALS, (4,)],
    ),
    layer(F.inq_affine, lambda x, w: x @ HALF_FIXED, [(2, 3), WEIGHT, FREE], inq_iterations=[0, 5]),
    layer(
        F.inq_convolution,
        lambda x, w: correlate(x, HALF_FIXED[:, None]),
        [(2, 1, 3), WEIGHT[:, None], FREE[:, None]],
        inq_iterations=[0, 5],
    ),
]
