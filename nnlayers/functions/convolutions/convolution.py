"""Convolution and its two gradients: three Functions that differentiate into each other."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from nnlayers.functions.arrays.slicing import padded
from nnlayers.functions.convolutions.windows import (
    Sizes,
    Windows,
    channels_first,
    over_images,
    per_axis,
)
from nnlayers.graph import views
from nnlayers.graph.function import Arrays, Function, Gradients, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Spec, as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir.symbols import as_int
from nnlayers.plan.choose import ZeroOnEmpty

__all__ = ["convolution"]

_MAX_COLUMN_ELEMENTS = 1 << 21


class ConvolutionPart(ZeroOnEmpty, Function):
    """Of x (N, C, *input), w (K, C / groups, *kernel) and y (N, K, *output), one from the rest."""

    def __init__(self, windows: Windows, groups: int) -> None:
        self.windows, self.groups = windows, groups

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        _, w, y = self.roles_of(inputs, outputs)
        return as_int(2 * y.size * math.prod(w.shape[1:]))

    def roles_of(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """The operands, of any kind, in the order x, w, y."""
        raise NotImplementedError

    def _samples(self, x: np.ndarray) -> Iterator[slice]:
        """Parts of the batch whose columns take bounded memory."""
        per_sample = x.shape[1] * self.windows.taps * math.prod(self.windows.output)
        step = max(1, _MAX_COLUMN_ELEMENTS // per_sample)
        return (slice(start, start + step) for start in range(0, len(x), step))

    def _columns(self, x: np.ndarray) -> np.ndarray:
        """(N, groups, channels and taps, positions)."""
        columns = np.zeros((*x.shape[:2], self.windows.taps, *self.windows.output), x.dtype)
        for tap, outputs, inputs in self.windows.overlaps():
            columns[:, :, tap][outputs] = x[inputs]
        return columns.reshape(len(x), self.groups, -1, math.prod(self.windows.output))

    def _filters(self, w: np.ndarray) -> np.ndarray:
        return w.reshape(self.groups, len(w) // self.groups, -1)

    def _maps(self, y: np.ndarray) -> np.ndarray:
        return y.reshape(len(y), self.groups, y.shape[1] // self.groups, -1)


class ConvolutionForward(ConvolutionPart):
    """y from x and w."""

    def setup(self, inputs: Specs) -> Specs:
        x, w = inputs
        return (Spec((x.shape[0], w.shape[0], *self.windows.output), x.dtype),)

    def roles_of(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs[0], inputs[1], outputs[0]

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        x, w, y = self.roles_of(inputs, outputs)
        for part in self._samples(x):
            np.matmul(self._filters(w), self._columns(x[part]), out=self._maps(y[part]))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (x, w), geometry = grads, inputs, (self.windows, self.groups)
        return ConvolutionInputGrad(*geometry)(dy, w), ConvolutionWeightGrad(*geometry)(x, dy)


class ConvolutionInputGrad(ConvolutionPart):
    """x's gradient from y's and w, which is also a deconvolution."""

    def setup(self, inputs: Specs) -> Specs:
        dy, w = inputs
        return (Spec((dy.shape[0], w.shape[1] * self.groups, *self.windows.input), dy.dtype),)

    def roles_of(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return outputs[0], inputs[1], inputs[0]

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        dx, w, dy = self.roles_of(inputs, outputs)
        dx[...] = 0
        for part in self._samples(dx):
            columns = self._filters(w).swapaxes(1, 2) @ self._maps(dy[part])
            columns = columns.reshape(-1, dx.shape[1], self.windows.taps, *self.windows.output)
            for tap, at_output, at_input in self.windows.overlaps():
                dx[part][at_input] += columns[:, :, tap][at_output]

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (ddx,), (dy, w), geometry = grads, inputs, (self.windows, self.groups)
        return ConvolutionForward(*geometry)(ddx, w), ConvolutionWeightGrad(*geometry)(ddx, dy)


class ConvolutionWeightGrad(ConvolutionPart):
    """w's gradient from x and y's gradient."""

    def setup(self, inputs: Specs) -> Specs:
        x, dy = inputs
        return (Spec((dy.shape[1], x.shape[1] // self.groups, *self.windows.kernel), x.dtype),)

    def roles_of(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs[0], outputs[0], inputs[1]

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        x, dw, dy = self.roles_of(inputs, outputs)
        dw[...] = 0
        for part in self._samples(x):
            maps, columns = self._maps(dy[part]), self._columns(x[part])
            for group, filters in enumerate(self._filters(dw)):
                filters += np.tensordot(maps[:, group], columns[:, group], ((0, 2), (0, 2)))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (ddw,), (x, dy), geometry = grads, inputs, (self.windows, self.groups)
        return ConvolutionInputGrad(*geometry)(dy, ddw), ConvolutionForward(*geometry)(x, ddw)


def spatial_axes(x: Variable, weight: Variable, base_axis: int) -> int:
    """How many axes of `x` follow its batch axes and its channels."""
    count = x.ndim - as_axis(base_axis, x.ndim, "base_axis") - 1
    if count < 1 or weight.ndim != count + 2:
        raise ValueError(
            f"weight has shape {weight.shape}, but x of shape {x.shape} with base_axis="
            f"{base_axis} has {count} spatial axes"
        )
    return count


def add_channel_bias(y: Variable, bias: Variable | None) -> Variable:
    """`y` (N, K, *spatial) plus `bias` (K,)."""
    if bias is None:
        return y
    if bias.size != y.shape[1]:
        raise ValueError(f"bias has shape {bias.shape}, expected ({y.shape[1]},)")
    return y + views.reshape(bias, (bias.size, *(1,) * (y.ndim - 2)))


@operation("Convolution")
def convolution(
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    channel_last: bool = False,
) -> Variable:
    """`y[k, o] = bias[k] + sum(weight[k, c, t] * x[c, o * stride + t * dilation - pad])`.

    (*B, C, *S) with weight (K, C / group, *kernel) gives (*B, K, *S'). With `channel_last`, the
    channels come last in `x`, `weight` and the result. A kernel that is too large by less than a
    stride gives one output, which is cut off.
    """
    count = spatial_axes(x, weight, base_axis)
    w = channels_first(weight) if channel_last else weight
    pads = per_axis(pad, count, 0, "pad", least=0)
    strides, dilations = (
        per_axis(stride, count, 1, "stride"),
        per_axis(dilation, count, 1, "dilation"),
    )

    def convolve(images: Variable) -> Variable:
        if group < 1 or w.shape[0] % group or w.shape[1] * group != images.shape[1]:
            raise ValueError(
                f"weight of shape {weight.shape} does not fit the {images.shape[1]} channels of "
                f"x {x.shape} with group={group}"
            )
        sizes = zip(images.shape[2:], w.shape[2:], pads, dilations, strict=True)
        spare = [n + 2 * p - d * (k - 1) - 1 for n, k, p, d in sizes]
        output = tuple(math.trunc(n / s) + 1 for n, s in zip(spare, strides, strict=True))
        if any(n < 1 for n in output):
            raise ValueError(
                f"weight of shape {weight.shape} is larger than the padded x {x.shape}"
            )
        images = padded(images, [(0, max(-n, 0)) for n in spare])
        windows = Windows(images.shape[2:], output, w.shape[2:], strides, pads, dilations)
        return add_channel_bias(ConvolutionForward(windows, int(group))(images, w), bias)

    return over_images(x, count, channel_last, convolve)
