"""Convolutions to few channels, rewritten to make two neighbouring pixels at once.

A tile of tensor cores is 128 output channels wide. Where twice the filters still fit into one,
their extra column of taps costs more arithmetic, and may yet take less time. A timing decides.
"""

from __future__ import annotations

from typing import NamedTuple

from nnlayers.cuda.cudnn.call import HALF_TYPES
from nnlayers.cuda.cudnn.convolutions import (
    ConvolutionForwardCudnn,
    ConvolutionInputGradCudnn,
    CudnnConvolution,
)
from nnlayers.cuda.libraries.tuning import may_tune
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
from nnlayers.plan.decline import Call, Declined

_TILE_MAPS = 128
# Pairs must also pay for laying out their filters, though that runs beside other kernels.
_FILTERS_SECONDS = 2e-6


class _Plain(NamedTuple):
    """The convolution that pairs stand for, and the call that made them."""

    kind: type[CudnnConvolution]
    windows: Windows
    call: Call


class _OfPairs(ConvolutionForward):
    def __init__(self, windows: Windows, plain: _Plain | None) -> None:
        super().__init__(windows, 1)
        self._plain = plain

    @property
    def name(self) -> str:
        """So that it shares the operation that was timed."""
        return ConvolutionForward.__name__


class _OfPairsCudnn(ConvolutionForwardCudnn, _OfPairs, extension="cudnn"):
    def setup(self, inputs: Specs) -> Specs:
        """The timing waits until now, when the step's other kernels compile in the background."""
        assert self._plain is not None
        kind, windows, call = self._plain
        paired = ConvolutionForwardCudnn.seconds(
            self.context, self.windows, [x.shape for x in inputs]
        )
        if not paired + _FILTERS_SECONDS < kind.seconds(self.context, windows, call[1]):
            raise Declined("pairs of pixels are no faster", [call])
        return super().setup(inputs)


def convolve_pairs(
    x: Variable, w: Variable, windows: Windows, plain: _Plain | None = None
) -> Variable:
    """`ConvolutionForward(windows, 1)(x, w)`, for an even width at stride and dilation 1."""
    maps, taps, order = w.shape[0], w.shape[-1], channels_last(w.ndim)
    whole = tuple(map(range, w.shape[1:-1]))
    regions = [(range(i * maps, (i + 1) * maps), *whole, range(i, i + taps)) for i in range(2)]
    filters = views.Assemble((2 * maps, *w.shape[1:-1], taps + 1), regions, order=order)(w, w)
    pairs = views.transpose(_OfPairs(_doubled(windows), plain)(x, filters), order)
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


def _may_gain(part: ConvolutionPart, inputs: Specs, windows: Windows, maps: int) -> bool:
    narrow = part.groups == 1 and 2 * maps <= _TILE_MAPS and maps % 8 == inputs[0].shape[1] % 8 == 0
    dense = windows.stride[-1] == windows.dilation[-1] == 1 and windows.kernel[-1] >= 3
    possible = narrow and dense and windows.output[-1] % 2 == 0
    return possible and CudnnConvolution.suits(part, inputs) and may_tune(part.context)


def _plain(part: ConvolutionPart, kind: type[CudnnConvolution], inputs: Variables) -> _Plain:
    return _Plain(kind, part.windows, (type(part), tuple(x.shape for x in inputs)))


class _Forward(ConvolutionForward, extension="cudnn", dtypes=HALF_TYPES, priority=2):
    def accepts(self, inputs: Specs) -> bool:
        return _may_gain(self, inputs, self.windows, inputs[1].shape[0])

    def expand(self, inputs: Variables) -> Variables:
        plain = _plain(self, ConvolutionForwardCudnn, inputs)
        return (convolve_pairs(inputs[0], inputs[1], self.windows, plain),)


class _InputGrad(ConvolutionInputGrad, extension="cudnn", dtypes=HALF_TYPES, priority=2):
    def accepts(self, inputs: Specs) -> bool:
        windows = backwards(self.windows)
        reversible = set(windows.stride) == {1} and min(windows.pad) >= 0
        return reversible and _may_gain(self, inputs, windows, inputs[1].shape[1])

    def expand(self, inputs: Variables) -> Variables:
        plain = _plain(self, ConvolutionInputGradCudnn, inputs)
        return (convolve_pairs(inputs[0], flipped(inputs[1]), backwards(self.windows), plain),)
