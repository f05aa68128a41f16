import numpy as np

import nnlayers.functions as F
from tests.support.case import Case


def separable(x, vertical, horizontal):
    patches = np.lib.stride_tricks.sliding_window_view(
        x, (vertical.shape[1], horizontal.shape[1]), (2, 3)
    )
    height, width = patches.shape[2:4]
    kernels = (kernel[..., :height, :width] for kernel in (vertical, horizontal))
    return np.einsum("nchwji,njhw,nihw->nchw", patches, *kernels)


def correlation(x1, x2):
    """For patches (2, 3) at steps (1, 2), shifts (1, 2) at steps (1, 3) and padding (1, 0)."""
    x1, x2 = (np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]) for x in (x1, x2))
    y = np.zeros((2, 5, 2, 3, 2))
    for h, w, j, i in np.ndindex(y.shape[1:]):
        top, left = h + 1, 2 * w + 2
        row, column = top + j - 1, left + 3 * i - 2
        product = x1[:, top : top + 2, left : left + 3] * x2[:, row : row + 2, column : column + 3]
        y[:, h, w, j, i] = product.sum((1, 2, 3))
    return y


GEOMETRY = {"patch": (2, 3), "patch_step": (1, 2), "shift": (1, 2), "shift_step": (1, 3)}

CASES = [
    Case(F.adaptive_separable_convolution, separable, [(2, 3, 5, 6), (2, 2, 4, 4), (2, 3, 5, 6)]),
    Case(
        F.patch_correlation,
        correlation,
        [(2, 4, 5, 3)] * 2,
        {**GEOMETRY, "padding": (1, 0), "channel_last": True},
    ),
]
