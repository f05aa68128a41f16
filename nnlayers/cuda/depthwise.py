"""Convolution whose groups have one input channel each, channels-last or in C order."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from nnlayers.cuda import device, epilogue
from nnlayers.cuda.depthwise_tiles import THREADS, Part, Tiling, tiling
from nnlayers.cuda.kernel import (
    Kernel,
    ceil_div,
    family_sizes,
    index_constants,
    read_source,
    vector_width,
)
from nnlayers.cuda.pooling import window_constants
from nnlayers.functions.convolutions import convolution
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph import views
from nnlayers.graph.function import Arrays, Specs, Variables
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Order, Shape, Spec, channels_last, dense_strides
from nnlayers.ir.kernel import plain_store
from nnlayers.ir.symbols import as_int, estimate
from nnlayers.plan.epilogue import TakesEpilogue
from nnlayers.plan.family import generalised
from nnlayers.plan.layout import Layouts
from nnlayers.plan.stage import ReplaysSetup

#: Above every other way to run a convolution.
PRIORITY = 10
_PIXEL = "Index image, Index channel, Point p"
#: Past these, an image in C order is quicker to convolve as a channels-last copy.
_SHORTEST_LINE, _WIDEST_KERNEL = 32, 7


def _is_depthwise(part: convolution.ConvolutionPart, inputs: Specs) -> bool:
    x, _, _ = part.roles_of(inputs, part._definition.setup(part, inputs))
    return 1 < part.groups == x.shape[1] and len(part.windows.kernel) <= 3


class _Depthwise(convolution.ConvolutionPart):
    part: ClassVar[Part]
    #: Whether the images lie in C order. `layouts` settles it.
    _planar = False

    def _choose_order(self, image: Spec) -> Order:
        """C order stays, if a warp can read along its lines."""
        is_long = image.has_order() and estimate(image.shape[-1]) >= _SHORTEST_LINE
        self._planar = is_long and self.windows.kernel[-1] <= _WIDEST_KERNEL
        return self._order(image)

    def _order(self, image: Spec) -> Order:
        return tuple(range(image.ndim)) if self._planar else channels_last(image.ndim)

    def _strides(self, image: Spec) -> Shape:
        steps = dense_strides(image.shape, self._order(image))
        return (*steps[:2], *(0,) * (5 - image.ndim), *steps[2:])

    def _tiling(self, x: Spec, y: Spec, windows: Windows) -> Tiling:
        channels = (x if self.part is Part.INPUT_GRAD else y).shape[1]
        is_packed = x.shape[1] == y.shape[1] and not self._planar
        widest = vector_width(channels, x.dtype) if is_packed else 1
        words = self.context.wide_dtype.itemsize // 4
        return tiling(windows, self.part, int(channels), widest, self._planar, words)

    def _kernel(self, x: Spec, y: Spec, parts: int = 0, finish: str = "") -> Kernel:
        """With `parts`, that many blocks share all tiles. Without, each worker takes one tile."""
        windows, constants = self.windows, window_constants(self.windows)
        if not self.context.deterministic:  # A tile for any size may add in another order.
            windows = windows.in_3d()._replace(input=constants["INPUT"], output=constants["OUTPUT"])
        plan = self._tiling(x, y, windows)
        tiles = as_int(x.shape[0] * math.prod(plan.tiles))
        sizes: dict[str, Any] = {"X": self._strides(x), "Y": self._strides(y)}
        blocks = parts * plan.passes if parts else ceil_div(tiles, plan.workers)
        header = f"#define PART {self.part}\n{read_source('windows.cuh')}"
        return Kernel(
            self.context,
            header + finish + read_source("depthwise.cu"),
            "depthwise",
            blocks * plan.channel_blocks,
            THREADS,
            T=x.dtype,
            MAPS=int(y.shape[1]),
            MULTIPLIER=int(y.shape[1] // x.shape[1]),
            **plan.constants(),
            **index_constants(x, y),
            **family_sizes(f"depthwise {self.part}", TILES=tiles, PARTS=parts, **sizes),
            **constants,
        )


class _Images(ReplaysSetup, TakesEpilogue, _Depthwise):
    """The two parts whose result is a batch of images."""

    accepts = _is_depthwise

    def layouts(self, inputs: Specs) -> Layouts:
        order = self._choose_order(inputs[0])
        return Layouts([order, (*range(1, len(order)), 0)], [order])

    def setup(self, inputs: Specs) -> Specs:
        (result,) = super().setup(inputs)
        x, _, y = self.roles_of(inputs, (result,))
        plain = plain_store(result.shape, result.dtype, self.context.wide_dtype)
        self._finish = generalised(self.epilogue) if self.epilogue else plain
        coordinates = ("image", "channel", *("p.z", "p.y", "p.x")[5 - result.ndim :])
        finish = epilogue.epilogue_source(self._finish, coordinates, _PIXEL)
        self.kernel = self._kernel(x, y, finish=finish)
        return (result,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        operands = epilogue.epilogue_operands(self._finish, inputs[2:], self.context)
        self.kernel(*inputs[:2], *outputs, operands)


class DepthwiseForward(
    _Images, convolution.ConvolutionForward, extension="cuda", priority=PRIORITY
):
    part = Part.FORWARD


class DepthwiseInputGrad(
    _Images, convolution.ConvolutionInputGrad, extension="cuda", priority=PRIORITY
):
    part = Part.INPUT_GRAD


class DepthwiseWeightGrad(convolution.ConvolutionWeightGrad, extension="cuda", priority=PRIORITY):
    accepts = _is_depthwise

    def expand(self, inputs: Variables) -> Variables:
        total = reduce("sum", DepthwiseShares(self.windows, self.groups)(*inputs), (0,))
        return (views.reshape(views.transpose(total, (2, 0, 1)), (-1, 1, *self.windows.kernel)),)


class DepthwiseShares(_Depthwise):
    """The weight's gradient over several parts of the pixels, as (part, tap, channel)."""

    part = Part.WEIGHT_GRAD

    def setup(self, inputs: Specs) -> Specs:
        """The parts fill the GPU once. The layout is not known yet, so they suit channels-last."""
        x, dy = inputs
        plan = self._tiling(x, dy, self.windows)
        resident = device.gpu_of(self.context).processors * plan.resident_blocks
        most_parts = max(resident // (plan.channel_blocks * plan.passes), 1)
        turns = ceil_div(estimate(x.shape[0] * math.prod(plan.tiles)), plan.workers)
        self._parts = ceil_div(turns, ceil_div(turns, most_parts))
        return (self._shares(dy),)

    def _shares(self, dy: Spec) -> Spec:
        return Spec((self._parts, self.windows.taps, dy.shape[1]), self.context.wide_dtype)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return 2 * inputs[1].size * self.windows.taps


class DepthwiseSharesCuda(ReplaysSetup, DepthwiseShares, extension="cuda"):
    def layouts(self, inputs: Specs) -> Layouts:
        order = self._choose_order(inputs[0])
        return Layouts([order, order], [(0, 1, 2)])

    def setup(self, inputs: Specs) -> Specs:
        x, dy = inputs
        self.kernel = self._kernel(x, dy, self._parts)
        return (self._shares(dy),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs)
