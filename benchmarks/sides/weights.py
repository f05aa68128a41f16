"""Initial weights that are the same on every side."""

import math

import numpy as np


def initial(number: int, shape: tuple[int, ...], fan_in: int | None) -> np.ndarray:
    """The `number`-th parameter: near 1 if `fan_in` is None, and else uniform about 0."""
    noise = np.random.default_rng(number).random(shape, np.float32) * 2 - 1
    return 1 + noise / 10 if fan_in is None else noise / np.float32(math.sqrt(fan_in))
