"""Convolutions rewritten so that tensor cores get whole vectors of channels.

Uneven counts are padded with zeros. Very few channels, as an image has, first take in their
neighbours' values, since padding alone would leave most of each product multiplying zeros.
"""

from __future__ import annotations

import math

from nnlayers.cuda.kernel import (
    VECTOR_BYTES,
    Kernel,
    ceil_div,
    family_sizes,
    index_constants,
    launch_size,
    read_source,
)
from nnlayers.cuda.pooling import window_constants
from nnlayers.cuda.tensor_cores.problems import suits_tensor_cores
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionPart,
    ConvolutionWeightGrad,
)
from nnlayers.functions.convolutions.windows import Windows, channels_first
from nnlayers.graph import views
from nnlayers.graph.function import Arrays, Function, Specs, Variables
from nnlayers.graph.spec import Spec, channels_last
from nnlayers.graph.variable import Variable
from nnlayers.ir.spans import span
from nnlayers.ir.symbols import estimate
from nnlayers.plan.layout import Layouts
from nnlayers.plan.stage import ReplaysSetup

_FEW_CHANNELS = 4
_MOST_FOLDED_CHANNELS = 32


class _Rewritten(ConvolutionPart):
    def accepts(self, inputs: Specs) -> bool:
        outputs = self._definition.setup(self, inputs)
        uneven = any(n != self._rounded(n) for n in self.roles_of(inputs, outputs)[1].shape[:2])
        dense = self.groups == 1 and len(self.windows.kernel) <= 3
        return uneven and dense and self._on_tensor_cores(inputs, outputs)

    def _on_tensor_cores(self, inputs: Specs, outputs: Specs) -> bool:
        return suits_tensor_cores(self.context, self.flops(inputs, outputs))

    def _rounded(self, channels: int) -> int:
        step = VECTOR_BYTES // self.context.dtype.itemsize
        return -(-channels // step) * step

    def _padded(self, x: Variable, *axes: int) -> Variable:
        shape = tuple(self._rounded(n) if i in axes else n for i, n in enumerate(x.shape))
        whole = views.Assemble(
            shape, [tuple(span(0, n) for n in x.shape)], order=channels_last(x.ndim)
        )
        padded: Variable = x if shape == x.shape else whole(x)
        return padded

    def _folded_axes(self, channels: int) -> int:
        """How many of the last spatial axes have their taps moved into the channels."""
        kernel = self.windows.kernel
        counts = range(len(kernel) + 1 if channels <= _FEW_CHANNELS else 1)
        sizes = {n: channels * math.prod(kernel[len(kernel) - n :]) for n in counts}
        return max(n for n, size in sizes.items() if not n or size <= _MOST_FOLDED_CHANNELS)

    def _fold(self, x: Variable) -> tuple[Variable, Windows]:
        """The input with even channels, and the windows that remain to be convolved."""
        count = self._folded_axes(x.shape[1])
        if not count:
            return self._padded(x, 1), self.windows
        axes, kept = list(zip(*self.windows, strict=True)), x.ndim - 2 - count
        taken = [(n, n, 1, 1, 0, 1) for n, *_ in axes[:kept]] + axes[kept:]
        left = axes[:kept] + [(m, m, 1, 1, 0, 1) for _, m, *_ in axes[kept:]]
        folding = Windows(*zip(*taken, strict=True))
        folded = _Fold(folding, self._rounded(folding.taps * x.shape[1]))(x)
        return folded, Windows(*zip(*left, strict=True))


class EvenForward(_Rewritten, ConvolutionForward, extension="cuda", priority=2):
    def expand(self, inputs: Variables) -> Variables:
        (x, windows), w = self._fold(inputs[0]), inputs[1]
        # Channels-last, the taps that were folded already lie next to the channels.
        filters = views.transpose(w, channels_last(w.ndim))
        filters = channels_first(views.reshape(filters, (w.shape[0], *windows.kernel, -1)))
        y = ConvolutionForward(windows, 1)(x, self._padded(filters, 0, 1))
        return (views.window(y, slice(None), slice(w.shape[0])),)


class EvenInputGrad(_Rewritten, ConvolutionInputGrad, extension="cuda", priority=2):
    def expand(self, inputs: Variables) -> Variables:
        dy, w = inputs
        dx = ConvolutionInputGrad(self.windows, 1)(self._padded(dy, 1), self._padded(w, 0, 1))
        return (views.window(dx, slice(None), slice(w.shape[1])),)


class EvenWeightGrad(_Rewritten, ConvolutionWeightGrad, extension="cuda", priority=2):
    def expand(self, inputs: Variables) -> Variables:
        (x, windows), dy = self._fold(inputs[0]), inputs[1]
        maps, channels = dy.shape[1], inputs[0].shape[1]
        dw = ConvolutionWeightGrad(windows, 1)(x, self._padded(dy, 1))
        dw = views.window(dw, slice(maps), slice(channels * self.windows.taps // windows.taps))
        dw = views.transpose(dw, channels_last(dw.ndim))
        return (channels_first(views.reshape(dw, (maps, *self.windows.kernel, channels))),)


class _Fold(Function):
    """Each window's values as one pixel's channels, tap by tap, then zeros up to `channels`."""

    def __init__(self, windows: Windows, channels: int) -> None:
        self.windows, self.channels = windows, channels

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((inputs[0].shape[0], self.channels, *self.windows.output), inputs[0].dtype),)


class _FoldCuda(ReplaysSetup, _Fold, extension="cuda"):
    def layouts(self, inputs: Specs) -> Layouts:
        return Layouts([None], [channels_last(inputs[0].ndim)])

    def setup(self, inputs: Specs) -> Specs:
        (x,), (y,) = inputs, super().setup(inputs)
        pixels = y.size // self.channels
        _, threads = launch_size(estimate(pixels))
        strides = (*x.strides[:2], *(0,) * (5 - x.ndim), *x.strides[2:])
        self.kernel = Kernel(
            self.context,
            read_source("windows.cuh") + read_source("fold.cu"),
            "fold",
            ceil_div(pixels, threads),
            threads,
            T=y.dtype,
            IN=x.shape[1],
            OUT=self.channels,
            THREADS=threads,
            LANES=VECTOR_BYTES // y.dtype.itemsize,
            **family_sizes("fold", X=strides, PIXELS=pixels),
            **index_constants(x, y),
            **window_constants(self.windows),
        )
        return (y,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs)
