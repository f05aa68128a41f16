"""Convolutions to few channels, rewritten to make two neighbouring pixels at once.

Hopper's tensor cores run at full rate only from 128 output channels. With 64, one more column of
taps and twice the filters cost a third more arithmetic, and still take less time.
"""

from __future__ import annotations

import math

from nnlayers.cuda import device
from nnlayers.cuda.cudnn.call import HALF_TYPES
from nnlayers.cuda.cudnn.convolutions import CudnnConvolution
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionPart,
)
from nnlayers.functions.convolutions.windows import Windows, channels_first
from nnlayers.graph import views
from nnlayers.graph.function import Specs, Variables
from nnlayers.graph.spec import channels_last
from nnlayers.graph.variable import Variable

_NARROW_MAPS = range(40, 65, 8)
_MANY_PIXELS = 1 << 16


def convolve_pairs(x: Variable, w: Variable, windows: Windows) -> Variable:
    """`ConvolutionForward(windows, 1)(x, w)`, for an even width at stride and dilation 1."""
    maps, taps, order = w.shape[0], w.shape[-1], channels_last(w.ndim)
    whole = tuple(map(range, w.shape[1:-1]))
    regions = [(range(i * maps, (i + 1) * maps), *whole, range(i, i + taps)) for i in range(2)]
    filters = views.Assemble((2 * maps, *w.shape[1:-1], taps + 1), regions, order=order)(w, w)
    doubled = windows._replace(
        output=(*windows.output[:-1], windows.output[-1] // 2),
        kernel=filters.shape[2:],
        stride=(*windows.stride[:-1], 2),
    )
    pairs = views.transpose(ConvolutionForward(doubled, 1)(x, filters), order)
    return channels_first(views.reshape(pairs, (x.shape[0], *windows.output, maps)))


def backwards(windows: Windows) -> Windows:
    """At stride 1, the windows through which flipped filters give the input's gradient."""
    axes = zip(windows.kernel, windows.dilation, windows.pad, strict=True)
    pad = tuple((k - 1) * d - p for k, d, p in axes)
    return windows._replace(input=windows.output, output=windows.input, pad=pad)


def flipped(w: Variable) -> Variable:
    mirrored = views.window(w, slice(None), slice(None), *[slice(None, None, -1)] * (w.ndim - 2))
    return views.transpose(mirrored, (1, 0, *range(2, w.ndim)))


def _gains(part: ConvolutionPart, inputs: Specs, windows: Windows, maps: int) -> bool:
    batch, channels = inputs[0].shape[:2]
    narrow = part.groups == 1 and maps in _NARROW_MAPS and channels % 8 == 0
    dense = windows.stride[-1] == windows.dilation[-1] == 1 and windows.kernel[-1] >= 3
    many = windows.output[-1] % 2 == 0 and batch * math.prod(windows.output) >= _MANY_PIXELS
    fits = narrow and dense and many and CudnnConvolution.suits(part, inputs)
    return fits and device.gpu_of(part.context).capability == 90


class _Forward(ConvolutionForward, extension="cudnn", dtypes=HALF_TYPES, priority=2):
    def accepts(self, inputs: Specs) -> bool:
        return _gains(self, inputs, self.windows, inputs[1].shape[0])

    def expand(self, inputs: Variables) -> Variables:
        return (convolve_pairs(inputs[0], inputs[1], self.windows),)


class _InputGrad(ConvolutionInputGrad, extension="cudnn", dtypes=HALF_TYPES, priority=2):
    def accepts(self, inputs: Specs) -> bool:
        windows = backwards(self.windows)
        reversible = set(windows.stride) == {1} and min(windows.pad) >= 0
        return reversible and _gains(self, inputs, windows, inputs[1].shape[1])

    def expand(self, inputs: Variables) -> Variables:
        return (convolve_pairs(inputs[0], flipped(inputs[1]), backwards(self.windows)),)
