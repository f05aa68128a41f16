"""Initial values of parameters. An initializer is called with a shape, and returns an array."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnlayers.random import prng

Rng = np.random.RandomState | None


class BaseInitializer:
    """The base class of initializers."""

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        raise NotImplementedError


class ConstantInitializer(BaseInitializer):
    """`value` everywhere."""

    def __init__(self, value: float = 0) -> None:
        self.value = value

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        return np.ones(shape) * self.value


class NormalInitializer(BaseInitializer):
    """Normal values with mean 0 and standard deviation `sigma`."""

    def __init__(self, sigma: float = 1.0, rng: Rng = None) -> None:
        self.sigma, self.rng = sigma, rng or prng

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        return np.asarray(self.rng.standard_normal(shape) * self.sigma)


class UniformInitializer(BaseInitializer):
    """Uniform values between the two ends of `lim`."""

    def __init__(self, lim: tuple[float, float] = (-1, 1), rng: Rng = None) -> None:
        self.lim, self.rng = lim, rng or prng

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        return np.asarray(self.rng.uniform(*self.lim, size=shape))


def calc_uniform_lim_glorot(
    inmaps: int, outmaps: int, kernel: Sequence[int] = (1, 1)
) -> tuple[float, float]:
    """±sqrt(6 / (K (inmaps + outmaps))), for a kernel of volume K."""
    limit = math.sqrt(6 / (math.prod(kernel) * (inmaps + outmaps)))
    return -limit, limit
