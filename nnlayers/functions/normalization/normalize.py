"""Normalize: the one Function behind batch, layer, group, instance and RMS normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import (
    Arrays,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
    takes_missing_grads,
)
from nnlayers.graph.generated import Generated, broadcasting_kernel
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, argument
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.reducers import REDUCERS, reduced


@elementwise
def inverse_deviation(variance: Expr, *, eps: float) -> Expr:
    return 1 / s.sqrt(variance + eps)


@elementwise
def standardize(x: Expr, mean: Expr, scale: Expr, gamma: Expr, beta: Expr) -> Expr:
    return (x - mean) * (scale * gamma) + beta


@elementwise
def _moments(shift: Expr, total: Expr, squares: Expr, *, share: float) -> tuple[Expr, Expr]:
    """The mean and variance, from the sums of `x - shift` and of its square."""
    offset = total * share
    variance = s.maximum(squares * share - offset * offset, 0)
    # If the squares overflow, so may the offset's, and inf - inf would be NaN.
    mean = s.where(abs(shift) == math.inf, shift, shift + offset)
    return mean, s.where(squares == math.inf, squares, variance)


@elementwise
def input_gradient(
    g: Expr, unit: Expr, total: Expr, projection: Expr, scale: Expr, gamma: Expr, *, share: float
) -> Expr:
    return (g - total * share - unit * (projection * share)) * (scale * gamma)


class Moments(Generated):
    """The mean over `axes` and the sum of squared deviations from it, in one pass."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def setup(self, inputs: Specs) -> Specs:
        shape = (1 if axis in self.axes else n for axis, n in enumerate(inputs[0].shape))
        return (Spec(shape, self.context.wide_dtype),) * 2

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        _, *results = reduced(REDUCERS["moments"], argument(0))
        return broadcasting_kernel(arrays[0].shape, arrays, results, arrays[1].dtype, self.axes)

    def expand(self, inputs: Variables) -> Variables:
        """In two passes. Only an export uses this."""
        (x,) = inputs
        mean = reduce("sum", x, self.axes) / math.prod(x.shape[axis] for axis in self.axes)
        return mean, reduce("sum", (x - mean) ** 2, self.axes)


class Normalize(Function):
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, with the mean and biased variance.

    The statistics are over `axes`, keep those with size 1, and stay float32. `gamma` and `beta`
    broadcast to `x`. Without `center` the mean is taken as 0. `forward` is the reference; other
    extensions fuse `expand` and `backward` with the formulas around them.
    """

    roles = (Role.VALUE, Role.STORED)

    def __init__(self, axes: tuple[int, ...], eps: float, center: bool) -> None:
        self.axes, self.eps, self.center = axes, eps, center

    def setup(self, inputs: Specs) -> Specs:
        x = inputs[0]
        shape = (1 if axis in self.axes else n for axis, n in enumerate(x.shape))
        statistic = Spec(shape, self.context.wide_dtype)
        self._share = 1 / max(math.prod(x.shape[axis] for axis in self.axes), 1)
        return Spec(x.shape, x.dtype), statistic, statistic

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x, gamma, beta), (y, mean, variance) = inputs, outputs
        mean[...] = x.sum(self.axes, np.float64, keepdims=True) * self._share if self.center else 0
        np.subtract(x, mean, out=y)
        variance[...] = np.square(y).sum(self.axes, np.float64, keepdims=True) * self._share
        y *= gamma / np.sqrt(variance + self.eps)
        y += beta

    def _sum(self, x: Variable) -> Variable:
        return reduce("sum", x, self.axes)

    def expand(self, inputs: Variables) -> Variables:
        x, gamma, beta = inputs
        with widened():
            mean, variance = self._statistics(x)
            scale = inverse_deviation(variance, eps=self.eps)
        return standardize(x, mean, scale, gamma, beta), mean, variance

    def _statistics(self, x: Variable) -> Variables:
        if not self.center:
            variance = self._sum(x * x) * self._share
            return full(variance.shape, 0), variance
        if self.axes == tuple(range(x.ndim - len(self.axes), x.ndim)) or x.size == 0:
            return row_statistics(x, self.axes)
        mean, squares = column_moments(x, self.axes)
        return mean, squares * self._share

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy, d_mean, d_variance), (x, gamma, _), (_, mean, variance) = grads, inputs, outputs
        dx = d_gamma = d_beta = None
        if dy is not None:
            dx, d_gamma, d_beta = self._through_output(dy, x, gamma, mean, variance)
        with widened():
            if d_mean is not None and self.center:
                part = views.broadcast(d_mean * self._share, x.shape)
                dx = part if dx is None else dx + part
            if d_variance is not None:
                part = d_variance * (2 * self._share) * (x - mean)
                dx = part if dx is None else dx + part
        if d_beta is not None and not _spans(d_beta, inputs[2]):
            d_beta = dy
        return dx, d_gamma, d_beta

    def _through_output(
        self, dy: Variable, x: Variable, gamma: Variable, mean: Variable, variance: Variable
    ) -> Variables:
        with widened():
            scale = inverse_deviation(variance, eps=self.eps)
            one, zero = full((), 1), full((), 0)
            unit = standardize(x, mean, scale, one, zero)
            # Where gamma is the same along the axes, the sums are also its and beta's gradients.
            outside = _spans(mean, gamma)
            g = dy if outside else dy * gamma
            total, projection = self._sum(g), self._sum(g * unit)
        offset = total if self.center else zero
        factor = gamma if outside else one
        dx = input_gradient(g, unit, offset, projection, scale, factor, share=self._share)
        with widened():
            return (dx, projection, total) if outside else (dx, dy * unit, dy)


def row_statistics(x: Variable, axes: tuple[int, ...]) -> Variables:
    """The mean and variance over `axes`, which are short or last."""
    share = 1 / max(math.prod(x.shape[axis] for axis in axes), 1)
    # A row stays in registers for a second pass, which corrects the first mean's rounding.
    shift = reduce("sum", x * share, axes)
    shifted = x - shift
    sums = reduce("sum", shifted, axes), reduce("sum", shifted**2, axes)
    moments: Variables = _moments(shift, *sums, share=share)
    return moments


def column_moments(x: Variable, axes: tuple[int, ...]) -> Variables:
    """The mean over `axes` and the sum of squared deviations from it."""
    if is_narrow(x.dtype):  # It has too few digits to lose any.
        moments: Variables = Moments(axes)(x)
        return moments
    # Measuring from the first element avoids cancellation when the mean is large.
    first = views.window(x, *(slice(1 if i in axes else None) for i in range(x.ndim)))
    offset, squares = Moments(axes)(x - first)
    return first + offset, squares


def _spans(wide: Variable, narrow: Variable) -> bool:
    return all(n in (1, m) for n, m in zip(narrow.shape[::-1], wide.shape[::-1], strict=False))


def normalize(
    x: Variable,
    axes: tuple[int, ...],
    gamma: Variable | None,
    beta: Variable | None,
    eps: float,
    center: bool = True,
) -> Variables:
    """`Normalize`'s result, mean and variance. `axes` are sorted and not negative."""
    for name, parameter in (("gamma", gamma), ("beta", beta)):
        if parameter is not None and (parameter.ndim > x.ndim or not _spans(x, parameter)):
            raise ValueError(f"{name} of shape {parameter.shape} does not broadcast to x {x.shape}")
    outputs: Variables = Normalize(axes, eps, center)(x, gamma or full((), 1), beta or full((), 0))
    return outputs
