"""Pooling. The classes work on (N, C, *spatial)."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnlayers.functions.convolutions.windows import Sizes, Windows, over_images, per_axis
from nnlayers.functions.reductions import reduction
from nnlayers.graph import views
from nnlayers.graph.composite import pull_back_through
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import (
    Arrays,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
    takes_missing_grads,
)
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Spec
from nnlayers.graph.tables import table
from nnlayers.graph.variable import Variable
from nnlayers.ir.symbols import of_numbers, steady
from nnlayers.plan.family import takes_shortcut

__all__ = [
    "average_pooling",
    "global_average_pooling",
    "max_pooling",
    "max_pooling_backward",
    "sum_pooling",
]


class Pool(Function):
    """Maps arrays of the windows' input size to their output size, or back if `spreads`."""

    roles = (Role.VALUE, Role.STORED)
    spreads = False

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    def setup(self, inputs: Specs) -> Specs:
        size = self.windows.input if self.spreads else self.windows.output
        return (Spec(inputs[0].shape[:2] + size, inputs[0].dtype),)


class MaxPool(Pool):
    """Each window's maximum, and the tap of its first occurrence. A NaN beats all, padding none."""

    def setup(self, inputs: Specs) -> Specs:
        (y,) = super().setup(inputs)
        return y, Spec(y.shape, np.uint8 if self.windows.taps <= 256 else np.int32)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y, taps) = inputs, outputs
        y[...], taps[...] = -np.inf, 0
        for tap, at_output, at_input in reversed(list(self.windows.overlaps())):
            wins = (x[at_input] >= y[at_output]) | np.isnan(x[at_input])
            np.copyto(y[at_output], x[at_input], where=wins)
            np.copyto(taps[at_output], tap, where=wins, casting="unsafe")

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (grads[0] and SpreadToTaps(self.windows)(grads[0], outputs[1]),)


class SpreadToTaps(Pool):
    """Adds each value to the given tap of its window."""

    spreads = True

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (dy, taps), (dx,) = inputs, outputs
        dx[...] = 0
        for tap, at_output, at_input in self.windows.overlaps():
            dx[at_input] += np.where(taps[at_output] == tap, dy[at_output], 0)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return PickTaps(self.windows)(grads[0], inputs[1]), None


class PickTaps(Pool):
    """The value at the given tap of each window."""

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x, taps), (y,) = inputs, outputs
        y[...] = 0
        for tap, at_output, at_input in self.windows.overlaps():
            np.copyto(y[at_output], x[at_input], where=taps[at_output] == tap)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return SpreadToTaps(self.windows)(grads[0], inputs[1]), None


class SumPool(Pool):
    """Each window's sum."""

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        y[...] = 0
        for _, at_output, at_input in self.windows.overlaps():
            y[at_output] += x[at_input]

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (SpreadToWindows(self.windows)(grads[0]),)


class SpreadToWindows(Pool):
    """Adds each value to its whole window."""

    spreads = True

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (dy,), (dx,) = inputs, outputs
        dx[...] = 0
        for _, at_output, at_input in self.windows.overlaps():
            dx[at_input] += dy[at_output]

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (SumPool(self.windows)(grads[0]),)


@of_numbers
def _window_count(n: int, kernel: int, stride: int, pad: int, ignore_border: bool) -> int:
    if ignore_border:
        return math.trunc((n + 2 * pad - kernel) / stride) + 1
    return -(-(n + pad) // stride)


def _pool(
    x: Variable,
    kernel: Sequence[int],
    stride: Sizes,
    ignore_border: bool,
    pad: Sizes,
    channel_last: bool,
    pool: Callable[[Variable, Windows], Variable],
) -> Variable:
    if not np.iterable(kernel) or not 0 < len(kernel) <= x.ndim - channel_last:
        raise ValueError(f"kernel {kernel} must list the sizes of the last axes of x {x.shape}")
    count = len(kernel)
    kernel = per_axis(kernel, count, 1, "kernel")
    strides = per_axis(kernel if stride is None else stride, count, 1, "stride")
    pads = per_axis(pad, count, 0, "pad", least=0)

    def layer(images: Variable) -> Variable:
        sizes = zip(images.shape[2:], kernel, strides, pads, strict=True)
        output = tuple(_window_count(*axis, ignore_border) for axis in sizes)
        if any(n < 1 for n in output + images.shape[2:]):
            raise ValueError(f"kernel {kernel} is larger than the padded x {x.shape}")
        return pool(
            images, Windows(images.shape[2:], output, tuple(kernel), strides, pads, (1,) * count)
        )

    if x.ndim == count:
        y = over_images(views.reshape(x, (1, *x.shape)), count, False, layer)
        return views.reshape(y, y.shape[1:])
    return over_images(x, count, channel_last, layer)


def _are_tiles(*sizes: int) -> bool:
    """Every four of `sizes` are one axis's input, output, kernel and stride."""
    axes = (sizes[i : i + 4] for i in range(0, len(sizes), 4))
    return all(n == m * k and (k == s or m == 1) for n, m, k, s in axes)


def _window_sums(x: Variable, windows: Windows) -> Variable:
    axes = zip(*windows[:4], strict=True)
    if any(windows.pad) or not takes_shortcut(_are_tiles, *itertools.chain(*axes)):
        sums: Variable = SumPool(windows)(x)
        return sums
    # Windows that tile the input are a plain reduction, which fuses with its neighbours.
    sizes = (n for pair in zip(windows.output, windows.kernel, strict=True) for n in pair)
    tiled = views.reshape(x, (*x.shape[:2], *sizes))
    return reduction.sum(tiled, range(3, tiled.ndim, 2))


@operation("MaxPooling")
def max_pooling(
    x: Variable,
    kernel: Sequence[int],
    stride: Sizes = None,
    ignore_border: bool = True,
    pad: Sizes = None,
    channel_last: bool = False,
) -> Variable:
    """The maximum of each window over the last axes. Only its first occurrence has a gradient.

    `stride` defaults to `kernel`. An axis of size n becomes (n + 2 pad - kernel) // stride + 1,
    or ceil((n + pad) / stride) without `ignore_border`. A kernel that is too large by less than a
    stride gives one window, which is cut off.
    """
    return _pool(x, kernel, stride, ignore_border, pad, channel_last, lambda x, w: MaxPool(w)(x)[0])


@operation("MaxPoolingBackward")
def max_pooling_backward(
    dy: Variable,
    x: Variable,
    kernel: Sequence[int],
    stride: Sizes = None,
    ignore_border: bool = True,
    pad: Sizes = None,
    channel_last: bool = False,
) -> Variable:
    """The gradient of `max_pooling`, in the shape of `x`, from that of its result."""
    y = max_pooling(x, kernel, stride, ignore_border, pad, channel_last)
    if dy.shape != y.shape:
        raise ValueError(f"dy has shape {dy.shape}, expected {y.shape}")

    def pooled(x: Variable) -> tuple[Variable]:
        return (max_pooling(x, kernel, stride, ignore_border, pad, channel_last),)

    (dx,) = pull_back_through(pooled, [x], [dy])
    assert dx is not None
    return dx


@operation("SumPooling")
def sum_pooling(
    x: Variable,
    kernel: Sequence[int],
    stride: Sizes = None,
    ignore_border: bool = True,
    pad: Sizes = None,
    channel_last: bool = False,
) -> Variable:
    """The sum of each window over the last axes, in the shape that `max_pooling` gives."""
    return _pool(x, kernel, stride, ignore_border, pad, channel_last, _window_sums)


def _cell_counts(including_pad: bool, n: int, m: int, k: int, stride: int, pad: int) -> np.ndarray:
    """How many cells count in each of the `m` windows on one axis."""
    starts, margin = np.arange(m) * stride - pad, pad if including_pad else 0
    counts: np.ndarray = np.minimum(starts + k, n + margin) - np.maximum(starts, -margin)
    return counts.clip(1)


@of_numbers
def _common_count(*axis: Any) -> int:
    """The count of cells that all windows on an axis have, or else 0."""
    counts = _cell_counts(*axis)
    return int(counts[0]) if counts.min() == counts.max() else 0


def _shares(including_pad: bool, *axes: int) -> np.ndarray:
    """What each cell of a window counts for. Every five of `axes` describe one axis."""
    counts = (_cell_counts(including_pad, *axes[i : i + 5]) for i in range(0, len(axes), 5))
    shares: np.ndarray = 1 / functools.reduce(np.multiply.outer, counts)
    return shares


@operation("AveragePooling")
def average_pooling(
    x: Variable,
    kernel: Sequence[int],
    stride: Sizes = None,
    ignore_border: bool = True,
    pad: Sizes = None,
    channel_last: bool = False,
    including_pad: bool = True,
) -> Variable:
    """The mean of each window over the last axes, in the shape that `max_pooling` gives.

    `including_pad` counts the padding as zeros. What hangs over the padding never counts.
    """

    def average(images: Variable, windows: Windows) -> Variable:
        axes = list(zip(*windows[:5], strict=True))
        # A sum may overflow float16 where the mean does not.
        with widened() if CONTEXT.get().dtype == np.float16 else contextlib.nullcontext():
            sums = _window_sums(images, windows)
        if cells := math.prod(_common_count(including_pad, *axis) for axis in axes):
            return sums * (1 / steady(cells))
        return sums * table(windows.output, float, _shares, including_pad, *itertools.chain(*axes))

    return _pool(x, kernel, stride, ignore_border, pad, channel_last, average)


@operation("GlobalAveragePooling")
def global_average_pooling(x: Variable) -> Variable:
    """The mean over the spatial axes: (N, C, H, W) gives (N, C, 1, 1)."""
    if x.ndim < 3:
        raise ValueError(f"x needs spatial axes after (N, C), got shape {x.shape}")
    return cast(reduction.mean(x, range(2, x.ndim), keepdims=True), CONTEXT.get().dtype)
