import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import softmax

import nnlayers as nn
from tests.support.case import Case


def l1_convolution(x, w):
    windows = sliding_window_view(x, w.shape[2:], axis=(2, 3))
    return -np.abs(windows[:, None] - w[None, :, :, None, None]).sum(axis=(2, 5, 6))


def upsampled(x, w):
    spread = np.zeros(2 * len(x) - 1)
    spread[::2] = x
    return np.convolve(spread, w)


CASES = [
    Case(
        nn.loop_nest("y[n, o, r, c] += -abs(x[n, i, r + p, c + q] - w[o, i, p, q])", name="l1"),
        l1_convolution,
        [(4, 2, 8, 21), (4, 2, 3, 2)],
    ),
    Case(
        nn.loop_nest("y[n, r] = x[n, 2 * r + p]", reduce="max", bounds={"p": 3}, name="pool"),
        lambda x: sliding_window_view(x, 3, axis=1)[:, ::2].max(axis=-1),
        [(3, 36)],
    ),
    Case(
        nn.loop_nest("y[2 * r + p] += x[r] * w[p]", name="upsample"),
        upsampled,
        [(33,), (5,)],
        order=3,
    ),
    Case(
        nn.loop_nest(
            """
            top[n] max= x[n, j]
            e[n, j] = exp(x[n, j] - top[n])
            total[n] += e[n, j]
            y[n, j] = e[n, j] / total[n]
            """,
            name="softmax_nest",
        ),
        lambda x: softmax(x, axis=1),
        [(3, 70)],
    ),
]
