"""Sliding windows over spatial axes, as convolution and pooling use them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.spec import Shape, channels_last
from nnlayers.graph.variable import Variable
from nnlayers.ir.symbols import as_int

Sizes = Sequence[int] | None


class Windows(NamedTuple):
    """On each spatial axis, output `o` and tap `k` meet input `o * stride + k * dilation - pad`.

    A position outside the input is padding, at either end.
    """

    input: Shape
    output: Shape
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def spans(self) -> Shape:
        """How much of the padded input they cover."""
        axes = zip(self.output, self.kernel, self.stride, self.dilation, strict=True)
        return tuple((m - 1) * s + (k - 1) * d + 1 for m, k, s, d in axes)

    def overlaps(self) -> Iterator[tuple[int, tuple[Any, ...], tuple[Any, ...]]]:
        """Each tap's number, with the outputs and the inputs that it joins, as NumPy indices."""
        per_axis = []
        for n, m, kernel, stride, pad, dilation in zip(*self, strict=True):
            pairs = []
            for shift in range(-pad, kernel * dilation - pad, dilation):
                first = max(0, -(shift // stride))
                count = max(0, min(m, (n - 1 - shift) // stride + 1) - first)
                start = first * stride + shift
                pairs.append(
                    (slice(first, first + count), slice(start, start + count * stride, stride))
                )
            per_axis.append(pairs)
        for tap, pairs_of_tap in enumerate(itertools.product(*per_axis)):
            outputs, inputs = zip(*pairs_of_tap, strict=True)
            yield tap, (..., *outputs), (..., *inputs)

    def in_3d(self) -> Windows:
        """The same windows with leading axes of size 1, for kernels that take three."""
        missing = 3 - len(self.kernel)
        fills = (1, 1, 1, 1, 0, 1)
        return Windows(*((fill,) * missing + v for fill, v in zip(fills, self, strict=True)))


def per_axis(value: Any, count: int, default: int, name: str, least: int = 1) -> Shape:
    """An argument with one entry for each of `count` spatial axes; a number serves for all."""
    value = default if value is None else value
    values = tuple(map(as_int, value)) if np.iterable(value) else (as_int(value),) * count
    if len(values) != count or any(v < least for v in values):
        raise ValueError(f"{name} must have {count} entries of at least {least}, got {value}")
    return values


def over_images(
    x: Variable, spatial: int, channel_last: bool, layer: Callable[[Variable], Variable]
) -> Variable:
    """Apply `layer`, which takes and gives (N, C, *spatial), under any batch axes and layout."""
    batch: Sequence[int] = x.shape[: -spatial - 1]
    x = views.reshape(x, (math.prod(batch), *x.shape[-spatial - 1 :]))
    y = layer(channels_first(x) if channel_last else x)
    if channel_last:
        y = views.transpose(y, channels_last(y.ndim))
    return views.reshape(y, (*batch, *y.shape[1:]))


def channels_first(x: Variable) -> Variable:
    return views.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
