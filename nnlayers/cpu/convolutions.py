"""Direct convolution and its two gradients, on channels-last images."""

from __future__ import annotations

import math
from typing import Any

from nnlayers.cpu.epilogue import AppliesEpilogue
from nnlayers.cpu.kernel import FLOATS, CpuKernel, Native, ceil_div, task_count
from nnlayers.cpu.machine import thread_count
from nnlayers.cpu.tiles import choose_tile
from nnlayers.cpu.windows import MAX_SPATIAL_AXES, window_constants
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionWeightGrad,
)
from nnlayers.functions.convolutions.patches import ProductOfPatches
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.function import Specs
from nnlayers.graph.spec import Order, Spec, channels_last
from nnlayers.ir.symbols import estimate, least, most, of_numbers
from nnlayers.plan.layout import Layouts

#: With this few channels, x is put in order while it is padded.
_FEW_CHANNELS = 8
#: About this many pixels are multiplied by one panel before the next.
_BLOCK_PIXELS = 512
MOST_PARTIAL_SUMS = 1 << 20


class Direct:
    windows: Windows
    groups: int

    def accepts(self, inputs: Specs) -> bool:
        return len(self.windows.kernel) <= MAX_SPATIAL_AXES

    def _constants(self, x: Spec, w: Spec) -> dict[str, Any]:
        sizes = {"IMAGES": x.shape[0], "CHANNELS": w.shape[1], "FILTERS": w.shape[0] // self.groups}
        return {"GROUPS": self.groups, **sizes, **window_constants(self.windows)}

    def _padding(self, x: Spec) -> tuple[dict[str, int], dict[str, Any], Spec]:
        """The phase, constants and scratch that give the kernel a padded, channels-last x."""
        sizes, pads, spans = self.windows.input, self.windows.pad, self.windows.spans
        padded = any(pads) or any(span > n for span, n in zip(spans, sizes, strict=True))
        if not padded and x.has_order(channels_last(x.ndim)):
            return {}, {"COPIES_X": False}, Spec((0,), x.dtype)
        copy = Spec((x.shape[0], *spans, x.shape[1]), x.dtype)
        steps_of_x = (*x.strides[:2], *(0,) * (MAX_SPATIAL_AXES - len(spans)), *x.strides[2:])
        constants = dict(
            zip(("X_IMAGE", "X_CHANNEL", "X_Z", "X_Y", "X_X"), steps_of_x, strict=True)
        )
        phases = {"pad": task_count(math.prod(copy.shape[:-2]), copy.size)}
        return phases, {"COPIES_X": True, **constants}, copy


def order_of_x(x: Spec) -> Order | None:
    return None if x.shape[1] <= _FEW_CHANNELS else channels_last(x.ndim)


@of_numbers
def _block_count(pixels: int, panels: int, work: int) -> int:
    """Blocks of pixels that are small enough, and give every thread as many panels."""
    threads = task_count(thread_count(), work // 8)
    step = threads // math.gcd(threads, panels)
    return ceil_div(pixels, _BLOCK_PIXELS * step) * step


class ConvolutionForwardCpu(
    Direct, AppliesEpilogue, ConvolutionForward, extension="cpu", dtypes=FLOATS
):
    def layouts(self, inputs: Specs) -> Layouts:
        x, w = inputs
        return Layouts([order_of_x(x), tuple(range(w.ndim))], [channels_last(x.ndim)])

    def setup(self, inputs: Specs) -> Specs:
        (y,), (x, w) = super().setup(inputs), inputs
        pixels, filters = y.size // y.shape[1], y.shape[1] // self.groups
        tile, work = choose_tile(pixels, filters, y.dtype), self.flops(inputs, (y,))
        if tile.vectors == 1:  # Rows within one line share a pointer.
            tile = tile._replace(rows=_divisor(estimate(y.shape[-1]), tile.rows))
        panels = self.groups * ceil_div(filters, tile.panel)
        block = ceil_div(pixels, _block_count(pixels, panels, work) * tile.rows) * tile.rows
        phases, padding, padded = self._padding(x)
        phases["pack"] = task_count(panels * tile.vectors, w.size)
        phases["convolve"] = task_count(ceil_div(pixels, block) * panels, work // 8)
        self.kernel = CpuKernel(
            "convolution_forward.c",
            phases,
            y.dtype,
            work,
            self._finish(2, y.shape, channels_last(y.ndim)),
            BLOCK_PIXELS=block,
            **(self._constants(x, w) | padding | tile.constants),
        )
        return y, padded, Spec((panels, *w.shape[1:], tile.panel), y.dtype)


class PatchesCpu(ProductOfPatches, ConvolutionForward, extension="cpu", priority=3):
    pass


def _divisor(size: int, most: int) -> int:
    """A divisor of `size` that is not much less than `most`, or else `most`."""
    return next((n for n in range(most, most * 2 // 3 - 1, -1) if n and size % n == 0), most)


class ConvolutionInputGradCpu(
    Direct, AppliesEpilogue, ConvolutionInputGrad, extension="cpu", dtypes=FLOATS
):
    def layouts(self, inputs: Specs) -> Layouts:
        ndim = inputs[0].ndim
        return Layouts([channels_last(ndim), tuple(range(ndim))], [channels_last(ndim)])

    def setup(self, inputs: Specs) -> Specs:
        (dx,), (dy, w) = super().setup(inputs), inputs
        pixels, work = dy.size // dy.shape[1], self.flops(inputs, (dx,))
        tile = choose_tile(pixels, w.shape[1], dx.dtype)
        panels = self.groups * ceil_div(w.shape[1], tile.panel)
        lines = dx.size // (dx.shape[1] * dx.shape[-1])
        bands = least(lines, _block_count(pixels, panels, work))
        phases = {
            "pack": task_count(panels * w.shape[0] // self.groups, w.size),
            "convolve": task_count(bands * panels, work // 8),
        }
        self.kernel = CpuKernel(
            "convolution_input.c",
            phases,
            dx.dtype,
            work,
            self._finish(2, dx.shape, channels_last(dx.ndim)),
            BANDS=bands,
            **(self._constants(dx, w) | tile.constants),
        )
        packed = (panels, self.windows.taps, w.shape[0] // self.groups, tile.panel)
        return dx, Spec(packed, dx.dtype)


class ConvolutionWeightGradCpu(
    Direct, Native, ConvolutionWeightGrad, extension="cpu", dtypes=FLOATS
):
    def layouts(self, inputs: Specs) -> Layouts:
        x, dy = inputs
        return Layouts([order_of_x(x), channels_last(dy.ndim)], [tuple(range(x.ndim))])

    def setup(self, inputs: Specs) -> Specs:
        (dw,), (x, dy) = super().setup(inputs), inputs
        rows, filters = math.prod(dw.shape[1:]), dw.shape[0] // self.groups
        pixels, work = dy.size // dy.shape[1], self.flops(inputs, (dw,))
        tile = choose_tile(rows, filters, dw.dtype)
        panels = self.groups * ceil_div(filters, tile.panel)
        # Parts of the pixels share no work but need their own sums; blocks of rows the reverse.
        wanted = ceil_div(task_count(pixels * rows, work // 8), panels)
        affordable = MOST_PARTIAL_SUMS // (panels * rows * tile.panel)
        parts = most(1, least(wanted, affordable, pixels // _BLOCK_PIXELS))
        blocks = least(ceil_div(wanted, parts), ceil_div(rows, 4 * tile.rows))
        phases, padding, padded = self._padding(x)
        phases["convolve"] = task_count(parts * panels * blocks, work // 8)
        phases["unpack"] = task_count(dw.size, parts * dw.size)
        self.kernel = CpuKernel(
            "convolution_weight.c",
            phases,
            dw.dtype,
            work,
            PARTS=parts,
            ROW_BLOCKS=blocks,
            **(self._constants(x, dw) | padding | tile.constants),
        )
        return dw, padded, Spec((parts, panels, rows, tile.panel), dw.dtype)
