"""Rows whose results chance cannot change. The distributions have tests of their own."""

import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

X = (3, 33)
IMAGES = (2, 3, 4, 5)


def kept_or_dropped(x):
    y = F.dropout(x, 0.2)
    return F.where(F.equal_scalar(y, 0), x, 0.8 * y)


def flipped_or_not(x):
    y = F.random_flip(x, [1])
    return y + F.flip(y, [1])


def steps_in_crop(offset):
    y = F.random_crop(offset + F.arange(0, 33), (5,))
    return y[:, 1:] - y[:, :-1], offset


def certain(function, value, **kwargs):
    kwargs["shape"] = X
    return Case(function, lambda: np.full(X, value), [], kwargs, order=0, tolerance=0.01)


CASES = [
    Case(kept_or_dropped, lambda x: x, [X], name="dropout"),
    certain(F.rand, 2, low=1.99, high=2.01),
    certain(F.randn, 2, mu=2, sigma=0.003),
    certain(F.randint, -4, low=-4, high=-3),
    certain(F.rand_gamma, 3, k=1e6, theta=3e-6),
    certain(F.rand_beta, 0.25, alpha=1e6, beta=3e6),
    certain(F.rand_binomial, 3e6, n=10**7, p=0.3),
    Case(
        F.random_choice,
        lambda x, w: np.diag(x)[:, None].repeat(2, 1),
        [X, np.eye(*X, dtype=np.float32)],
        {"shape": [2]},
        wrt=[0],
    ),
    Case(
        F.random_choice,
        lambda x, w: np.diag(x)[:, None],
        [X, np.eye(*X, dtype=np.float32)],
        {"replace": False},
        wrt=[0],
    ),
    Case(flipped_or_not, lambda x: x + x[:, ::-1], [X], name="random_flip"),
    Case(steps_in_crop, lambda x: (np.ones((3, 4)), x), [(3, 1)], name="random_crop"),
    Case(F.random_shift, lambda x: x, [(3, 33, 1)], {"shifts": [4], "border_mode": "reflect"}),
    Case(
        F.random_erase,
        lambda x: np.full(IMAGES, 7),
        [IMAGES],
        {"prob": 1, "area_ratios": (4, 4), "aspect_ratios": (1, 1), "replacements": (7, 7)},
    ),
    Case(
        F.image_augmentation,
        lambda x: x[..., ::2, ::2],
        [(2, 3, 4, 6)],
        {"shape": (2, 3), "min_scale": 0.5, "max_scale": 0.5},
    ),
    Case(
        F.vat_noise,
        lambda x, w: 2 * x / np.linalg.norm(x, axis=1, keepdims=True),
        [X, X],
        {"eps": 2},
        order=0,
        wrt=[],
    ),
]
