"""Convolutions to few channels, rewritten to make two neighbouring pixels at once.

A tile of tensor cores is 128 output channels wide. With fewer, one more column of taps and twice
the filters cost more arithmetic, and may still take less time. A timing of both decides.
"""

from __future__ import annotations

from nnlayers.cuda.cudnn.call import HALF_TYPES
from nnlayers.cuda.cudnn.convolutions import (
    ConvolutionForwardCudnn,
    ConvolutionInputGradCudnn,
    CudnnConvolution,
)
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

_TILE_MAPS = 128
# Pairs must also pay for laying out their filters, though that runs beside other kernels.
_FILTERS_SECONDS = 2e-6
# Enough of cuDNN's guesses to judge a usual convolution by. They are poor for the paired one.
_PLAIN_CANDIDATES = 4


def convolve_pairs(x: Variable, w: Variable, windows: Windows) -> Variable:
    """`ConvolutionForward(windows, 1)(x, w)`, for an even width at stride and dilation 1."""
    maps, taps, order = w.shape[0], w.shape[-1], channels_last(w.ndim)
    whole = tuple(map(range, w.shape[1:-1]))
    regions = [(range(i * maps, (i + 1) * maps), *whole, range(i, i + taps)) for i in range(2)]
    filters = views.Assemble((2 * maps, *w.shape[1:-1], taps + 1), regions, order=order)(w, w)
    pairs = views.transpose(ConvolutionForward(_doubled(windows), 1)(x, filters), order)
    return channels_first(views.reshape(pairs, (x.shape[0], *windows.output, maps)))


def _doubled(windows: Windows) -> Windows:
    return windows._replace(
        output=(*windows.output[:-1], windows.output[-1] // 2),
        kernel=(*windows.kernel[:-1], windows.kernel[-1] + 1),
        stride=(*windows.stride[:-1], 2),
    )


def backwards(windows: Windows) -> Windows:
    """At stride 1, the windows through which flipped filters give the input's gradient."""
    axes = zip(windows.kernel, windows.dilation, windows.pad, strict=True)
    pad = tuple((k - 1) * d - p for k, d, p in axes)
    return windows._replace(input=windows.output, output=windows.input, pad=pad)


def flipped(w: Variable) -> Variable:
    mirrored = views.window(w, slice(None), slice(None), *[slice(None, None, -1)] * (w.ndim - 2))
    return views.transpose(mirrored, (1, 0, *range(2, w.ndim)))


def _gains(
    part: ConvolutionPart, plain: type[CudnnConvolution], inputs: Specs, windows: Windows, maps: int
) -> bool:
    """Whether pairs that convolve `inputs[0]` through `windows` take less time than `plain`."""
    (x, w), context = (spec.shape for spec in inputs), part.context
    narrow = part.groups == 1 and maps < _TILE_MAPS and maps % 8 == x[1] % 8 == 0
    dense = windows.stride[-1] == windows.dilation[-1] == 1 and windows.kernel[-1] >= 3
    possible = narrow and dense and windows.output[-1] % 2 == 0
    if context.deterministic or not (possible and CudnnConvolution.suits(part, inputs)):
        return False
    doubled = _doubled(windows)
    filters = (2 * maps, x[1], *doubled.kernel)
    paired = ConvolutionForwardCudnn.seconds(context, doubled, (x, filters), plain.candidates)
    return paired + _FILTERS_SECONDS < plain.seconds(
        context, part.windows, (x, w), _PLAIN_CANDIDATES
    )


class _Forward(ConvolutionForward, extension="cudnn", dtypes=HALF_TYPES, priority=2):
    def accepts(self, inputs: Specs) -> bool:
        return _gains(self, ConvolutionForwardCudnn, inputs, self.windows, inputs[1].shape[0])

    def expand(self, inputs: Variables) -> Variables:
        return (convolve_pairs(inputs[0], inputs[1], self.windows),)


class _InputGrad(ConvolutionInputGrad, extension="cudnn", dtypes=HALF_TYPES, priority=2):
    def accepts(self, inputs: Specs) -> bool:
        windows = backwards(self.windows)
        reversible = set(windows.stride) == {1} and min(windows.pad) >= 0
        plain, maps = ConvolutionInputGradCudnn, inputs[1].shape[1]
        return reversible and _gains(self, plain, inputs, windows, maps)

    def expand(self, inputs: Variables) -> Variables:
        return (convolve_pairs(inputs[0], flipped(inputs[1]), backwards(self.windows)),)
