"""Convolution with one filter for each channel, vectorised across the channels."""

from __future__ import annotations

from typing import Any

from nnlayers.cpu.epilogue import AppliesEpilogue
from nnlayers.cpu.kernel import FLOATS, CpuKernel, Native, task_count
from nnlayers.cpu.windows import MAX_SPATIAL_AXES, window_constants
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionPart,
    ConvolutionWeightGrad,
)
from nnlayers.graph.function import Specs
from nnlayers.graph.spec import Order, Spec, channels_last
from nnlayers.plan.layout import Layouts


def _accepts(part: ConvolutionPart, inputs: Specs) -> bool:
    x, _, y = part.roles_of(inputs, part._definition.setup(part, inputs))
    return 1 < part.groups == x.shape[1] == y.shape[1] and x.ndim - 2 <= MAX_SPATIAL_AXES


def _filters_last(ndim: int) -> Order:
    return (*range(1, ndim), 0)


def _constants(part: ConvolutionPart, images: Spec) -> dict[str, Any]:
    return {"IMAGES": images.shape[0], "CHANNELS": part.groups, **window_constants(part.windows)}


def _lines(images: Spec) -> int:
    return images.size // (images.shape[1] * images.shape[-1])


class _ForwardOrInputGrad(AppliesEpilogue):
    accepts = _accepts

    def layouts(self, inputs: Specs) -> Layouts:
        ndim = inputs[0].ndim
        return Layouts([channels_last(ndim), _filters_last(ndim)], [channels_last(ndim)])

    def setup(self: Any, inputs: Specs) -> Specs:
        (y,) = self._definition.setup(self, inputs)
        work = self.flops(inputs, (y,))
        self.kernel = CpuKernel(
            "depthwise.c",
            {"convolve": task_count(_lines(y), work)},
            y.dtype,
            work,
            self._finish(2, y.shape, channels_last(y.ndim)),
            BACKWARD=isinstance(self, ConvolutionInputGrad),
            **_constants(self, y),
        )
        return (y,)


class DepthwiseForward(
    _ForwardOrInputGrad, ConvolutionForward, extension="cpu", dtypes=FLOATS, priority=1
):
    pass


class DepthwiseInputGrad(
    _ForwardOrInputGrad, ConvolutionInputGrad, extension="cpu", dtypes=FLOATS, priority=1
):
    pass


class DepthwiseWeightGrad(
    Native, ConvolutionWeightGrad, extension="cpu", dtypes=FLOATS, priority=1
):
    accepts = _accepts

    def layouts(self, inputs: Specs) -> Layouts:
        ndim = inputs[0].ndim
        return Layouts([channels_last(ndim)] * 2, [_filters_last(ndim)])

    def setup(self, inputs: Specs) -> Specs:
        (dw,), (_, dy) = super().setup(inputs), inputs
        work = self.flops(inputs, (dw,))
        parts = task_count(_lines(dy), work)
        phases = {"sum_parts": parts, "combine": task_count(self.windows.taps, parts * dw.size)}
        self.kernel = CpuKernel(
            "depthwise.c", phases, dw.dtype, work, PARTS=parts, **_constants(self, dy)
        )
        return dw, Spec((parts, dw.size), dw.dtype)
