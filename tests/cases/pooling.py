import functools
import math

import numpy as np

import nnlayers.functions as F
from tests.support.case import Case


def windows(shape, kernel, stride=None, pad=None, ignore_border=True):
    """For each of the last axes, every window's bounds within the padding."""
    axes = zip(shape[::-1], kernel[::-1], (stride or kernel)[::-1], (pad or [0] * 3)[::-1])  # noqa: B905
    found = []
    for n, k, s, p in axes:
        starts = range(-p, max(n + p - k, -p) + 1 if ignore_border else n, s)
        found.insert(0, [(start, min(start + k, n + p)) for start in starts])
    return found


def pool(reduce, x, channel_last=False, including_pad=True, **geometry):
    x = np.moveaxis(x, -1, 1) if channel_last else x
    axes = windows(x.shape, **geometry)
    y = np.zeros(x.shape[: -len(axes)] + tuple(map(len, axes)))
    for at in np.ndindex(*map(len, axes)):
        bounds = [axis[i] for axis, i in zip(axes, at, strict=True)]
        cells = x[..., *(slice(max(start, 0), stop) for start, stop in bounds)]
        cells = cells.reshape(*x.shape[: -len(axes)], -1)
        if reduce is np.mean and including_pad:
            y[..., *at] = cells.sum(-1) / math.prod(stop - start for start, stop in bounds)
        else:
            y[..., *at] = reduce(cells, -1)
    return np.moveaxis(y, 1, -1) if channel_last else y


def max_gradient(dy, x):
    """For windows of 3 with stride 2."""
    dx = np.zeros_like(x)
    for *row, i in np.ndindex(dy.shape):
        dx[*row, 2 * i + x[*row, 2 * i : 2 * i + 3].argmax()] += dy[*row, i]
    return dx


def case(op, reduce, shape, kernel, **options):
    options["kernel"] = kernel
    return Case(op, functools.partial(pool, reduce, **options), [shape], options)


CASES = [
    case(F.max_pooling, np.max, (2, 3, 6, 8), (2, 2)),
    case(F.max_pooling, np.max, (2, 17, 7, 9), (3, 3), stride=(2, 2), pad=(1, 1)),
    case(F.max_pooling, np.max, (2, 5, 7, 3), (2, 3), ignore_border=False, channel_last=True),
    case(F.max_pooling, np.max, (11,), (3,), stride=(1,)),
    case(F.max_pooling, np.max, (1, 2, 4, 5, 4), (2, 3, 2), stride=(1, 2, 2), pad=(0, 1, 1)),
    case(F.max_pooling, np.max, (2, 3, 4, 5), (4, 5)),
    case(F.sum_pooling, np.sum, (2, 3, 1, 1), (2, 2), stride=(1, 1), pad=(1, 1)),
    case(F.sum_pooling, np.sum, (2, 3, 4, 6), (2, 3)),
    case(F.sum_pooling, np.sum, (2, 3, 4, 5, 3), (2, 2, 3), stride=(1, 2, 1), channel_last=True),
    case(F.average_pooling, np.mean, (2, 3, 7, 6), (3, 2), stride=(2, 1), pad=(1, 1)),
    case(F.average_pooling, np.mean, (2, 3, 7, 6), (3, 3), pad=(1, 1), including_pad=False),
    case(F.average_pooling, np.mean, (2, 3, 9), (4,), pad=(1,), ignore_border=False),
    case(F.average_pooling, np.mean, (2, 3, 2, 5), (3, 7)),
    Case(F.global_average_pooling, lambda x: x.mean((2, 3), keepdims=True), [(2, 3, 5, 7)]),
    Case(
        F.max_pooling_backward,
        max_gradient,
        [(2, 3, 4), (2, 3, 9)],
        {"kernel": (3,), "stride": (2,)},
    ),
]
