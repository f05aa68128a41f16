"""Initial values of parameters. An initializer is called with a shape, and returns an array.

Without an `rng`, all draw from one generator, which `nn.seed` restarts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnlayers import random
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.spec import as_axis, as_shape
from nnlayers.graph.variable import Variable

__all__ = [
    "BaseInitializer",
    "ConstantInitializer",
    "NormalInitializer",
    "OrthogonalInitializer",
    "RangeInitializer",
    "UniformInitializer",
    "UniformIntInitializer",
    "WeightNormalizationScaleInitializer",
    "calc_normal_std_glorot",
    "calc_normal_std_he_backward",
    "calc_normal_std_he_forward",
    "calc_uniform_lim_glorot",
]

Rng = np.random.RandomState | None
Kernel = Sequence[int] | int


def _floats(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, CONTEXT.get().wide_dtype)


class BaseInitializer:
    """The base class of initializers."""

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(shape)")


class ConstantInitializer(BaseInitializer):
    """`value` everywhere."""

    def __init__(self, value: float = 0) -> None:
        self.value = value

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        return _floats(np.full(as_shape(shape), self.value))


class NormalInitializer(BaseInitializer):
    """Normal values with mean 0 and standard deviation `sigma`."""

    def __init__(self, sigma: float = 1.0, rng: Rng = None) -> None:
        self.sigma, self.rng = sigma, rng or random._generator()

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        return _floats(self.rng.standard_normal(as_shape(shape)) * self.sigma)


class UniformInitializer(BaseInitializer):
    """Uniform values between the two ends of `lim`."""

    def __init__(self, lim: tuple[float, float] = (-1, 1), rng: Rng = None) -> None:
        self.lim, self.rng = lim, rng or random._generator()

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        return _floats(self.rng.uniform(*self.lim, size=as_shape(shape)))


class UniformIntInitializer(BaseInitializer):
    """Uniform integers from `lim[0]` up to, but not including, `lim[1]`."""

    def __init__(self, lim: tuple[int, int] = (0, 10), rng: Rng = None) -> None:
        self.lim, self.rng = lim, rng or random._generator()

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        return np.asarray(self.rng.randint(*self.lim, size=as_shape(shape)))


class RangeInitializer(BaseInitializer):
    """`start`, `start + step`, ... along the last axis, the same in every row."""

    def __init__(self, start: float = 0, step: float = 1) -> None:
        self.start, self.step = start, step

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        sizes = as_shape(shape)
        steps = np.arange(sizes[-1]) if sizes else 0
        return np.full(sizes, self.start + self.step * steps)


class OrthogonalInitializer(BaseInitializer):
    """`gain` times a random matrix of `shape[0]` rows, whose rows or columns are orthonormal."""

    def __init__(self, gain: float = 1.0, rng: Rng = None) -> None:
        self.gain, self.rng = gain, rng or random._generator()

    def __call__(self, shape: Sequence[int]) -> np.ndarray:
        sizes = as_shape(shape)
        if not sizes:
            raise ValueError("OrthogonalInitializer: the shape needs an axis, got ()")
        rows, columns = (sizes[0], math.prod(sizes[1:]))
        tall, _, wide = np.linalg.svd(self.rng.standard_normal((rows, columns)), False)
        return _floats(self.gain * (tall if rows >= columns else wide).reshape(sizes))


class WeightNormalizationScaleInitializer(BaseInitializer):
    """`sqrt(sum(w ** 2) + eps)` over all axes but `dim`, with which normalising changes nothing.

    The result is a vector, unless the shape asked for holds just as many values.
    """

    def __init__(self, w: Variable, dim: int = 0, eps: float = 1e-12) -> None:
        self.w, self.dim, self.eps = w, dim, eps

    def __call__(self, shape: Sequence[int] | None = None) -> np.ndarray:
        dim = as_axis(self.dim, self.w.ndim, "WeightNormalizationScaleInitializer: dim")
        if self.w.parent is not None:
            self.w.forward()
        squares = self.w.data.get_data("r", np.float64) ** 2
        others = tuple(axis for axis in range(self.w.ndim) if axis != dim)
        norms = _floats(np.sqrt(squares.sum(others) + self.eps))
        sizes = norms.shape if shape is None else as_shape(shape)
        return norms.reshape(sizes) if math.prod(sizes) == norms.size else norms


def _volume(kernel: Kernel) -> float:
    return float(np.prod(kernel))


def calc_normal_std_he_forward(inmaps: int, outmaps: int, kernel: Kernel = (1, 1)) -> float:
    """sqrt(2 / (K inmaps)), for a kernel of volume K."""
    return math.sqrt(2 / (_volume(kernel) * inmaps))


def calc_normal_std_he_backward(inmaps: int, outmaps: int, kernel: Kernel = (1, 1)) -> float:
    """sqrt(2 / (K outmaps)), for a kernel of volume K."""
    return math.sqrt(2 / (_volume(kernel) * outmaps))


def calc_normal_std_glorot(inmaps: int, outmaps: int, kernel: Kernel = (1, 1)) -> float:
    """sqrt(2 / (K (inmaps + outmaps))), for a kernel of volume K."""
    return math.sqrt(2 / (_volume(kernel) * (inmaps + outmaps)))


def calc_uniform_lim_glorot(
    inmaps: int, outmaps: int, kernel: Kernel = (1, 1)
) -> tuple[float, float]:
    """±sqrt(6 / (K (inmaps + outmaps))), for a kernel of volume K."""
    limit = math.sqrt(6 / (_volume(kernel) * (inmaps + outmaps)))
    return -limit, limit
