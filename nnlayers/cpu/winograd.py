"""3×3 convolution by Winograd's F(4×4, 3×3), which needs a quarter of the multiplications."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.cpu.epilogue import AppliesEpilogue
from nnlayers.cpu.kernel import CpuKernel, Native, ceil_div, round_up, task_count
from nnlayers.cpu.machine import instruction_set, thread_count
from nnlayers.cpu.tiles import choose_tile
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionPart,
    ConvolutionWeightGrad,
)
from nnlayers.graph.function import Specs
from nnlayers.graph.spec import Spec, channels_last
from nnlayers.ir.symbols import least, most
from nnlayers.plan.layout import Layouts

_POINTS = 36
#: With fewer channels or pixels, the transforms cost more than the multiplications they save.
_FEWEST_CHANNELS = 16
_FEWEST_PIXELS = 64
#: Tiles that are mapped and multiplied together: when filters are shared, when patches are, and
#: for the weight gradient.
_SMALL_BLOCK, _LARGE_BLOCK, _SUMMED_BLOCK = 24, 128, 32


def _accepts(part: ConvolutionPart, inputs: Specs) -> bool:
    windows = part.windows
    x, _, y = part.roles_of(inputs, part._definition.setup(part, inputs))
    plain = windows.kernel == (3, 3) and windows.stride == windows.dilation == (1, 1)
    pixels = y.size // y.shape[1]
    return (
        part.context.winograd
        and plain
        and part.groups == 1
        and min(x.shape[1], y.shape[1]) >= _FEWEST_CHANNELS
        and pixels >= most(_FEWEST_PIXELS, 8 * _tiles(y))
    )


def _tiles(target: Spec) -> int:
    return target.shape[0] * math.prod(ceil_div(n, 4) for n in target.shape[2:])


def _constants(source: Spec, target: Spec, pads: tuple[int, ...]) -> dict[str, Any]:
    names = "IMAGES CHANNELS SOURCE_Y SOURCE_X FILTERS TARGET_Y TARGET_X PAD_Y PAD_X"
    return dict(zip(names.split(), (*source.shape, *target.shape[1:], *pads), strict=True))


def _points(count: int, height: int, width: int) -> Spec:
    """Room for `count` sets of matrices. See PLANE in kernels/winograd.h."""
    return Spec((count, _POINTS, height * width + 16), np.float32)


def _even(total: int, largest: int, step: int) -> int:
    """The size, a multiple of `step`, of even parts of `total` that are about `largest` or less."""
    return round_up(ceil_div(total, ceil_div(total, largest)), step)


class _ForwardOrInputGrad(AppliesEpilogue):
    accepts = _accepts

    def layouts(self, inputs: Specs) -> Layouts:
        return Layouts([channels_last(4), (0, 1, 2, 3)], [channels_last(4)])

    def setup(self: Any, inputs: Specs) -> Specs:
        (target,), (source, w) = self._definition.setup(self, inputs), inputs
        flipped, threads = isinstance(self, ConvolutionInputGrad), thread_count()
        pads = tuple(2 - pad if flipped else pad for pad in self.windows.pad)
        tiles, channels, filters = _tiles(target), source.shape[1], target.shape[1]
        lanes, work = instruction_set().lanes(w.dtype), self.flops(inputs, (target,))

        shares_filters = filters <= tiles
        if shares_filters:
            tile = choose_tile(_SMALL_BLOCK, filters, w.dtype, most_vectors=4)
            block = _even(tiles, least(_SMALL_BLOCK, ceil_div(tiles, threads)), tile.rows)
            chunk = _even(channels, 128, lanes)
        else:
            block = _even(tiles, _LARGE_BLOCK, 1)
            tile = choose_tile(block, filters, w.dtype, most_vectors=32 // lanes)
            chunk = _even(channels, 64, lanes)
        blocks, chunks = ceil_div(tiles, block), ceil_div(channels, chunk)
        panels = ceil_div(filters, tile.panel)
        phases = {
            "share": task_count(panels * chunks if shares_filters else tiles, work // 64),
            "convolve": task_count(blocks if shares_filters else blocks * panels, work // 32),
        }
        self.kernel = CpuKernel(
            "winograd.c",
            phases,
            w.dtype,
            work,
            self._finish(2, target.shape, channels_last(4)),
            FLIPPED=flipped,
            SHARES_FILTERS=shares_filters,
            BLOCK=block,
            LARGEST_BLOCK=_LARGE_BLOCK,
            CHUNK=chunk,
            **(_constants(source, target, pads) | tile.constants),
        )
        return (
            target,
            _points((threads if shares_filters else blocks) * chunks, block, chunk),
            _points(panels * chunks if shares_filters else threads, chunk, tile.panel),
            _points(threads, block, tile.panel),
        )


class WinogradForward(
    _ForwardOrInputGrad, ConvolutionForward, extension="cpu", dtypes=[np.float32], priority=2
):
    pass


class WinogradInputGrad(
    _ForwardOrInputGrad, ConvolutionInputGrad, extension="cpu", dtypes=[np.float32], priority=2
):
    pass


class WinogradWeightGrad(
    Native, ConvolutionWeightGrad, extension="cpu", dtypes=[np.float32], priority=2
):
    accepts = _accepts

    def layouts(self, inputs: Specs) -> Layouts:
        return Layouts([channels_last(4)] * 2, [(0, 1, 2, 3)])

    def setup(self, inputs: Specs) -> Specs:
        (dw,), (x, dy) = super().setup(inputs), inputs
        tiles, (filters, channels), threads = _tiles(dy), dw.shape[:2], thread_count()
        lanes, work = instruction_set().lanes(dw.dtype), self.flops(inputs, (dw,))
        # Whichever keeps fewer points in memory.
        in_parts = 2 * threads * channels * filters <= tiles * (channels + filters)
        parts = least(threads, tiles) if in_parts else 0
        block = _SUMMED_BLOCK if in_parts else tiles
        chunk = _even(channels, 32, lanes)
        tile = choose_tile(min(chunk, channels), filters, dw.dtype, most_vectors=4)
        chunks, panels = ceil_div(channels, chunk), ceil_div(filters, tile.panel)
        phases = {
            "first": parts or task_count(tiles, work // 64),
            "second": task_count(panels * chunks, work // 32),
        }
        self.kernel = CpuKernel(
            "winograd_weight.c",
            phases,
            dw.dtype,
            work,
            PARTS=parts,
            BLOCK=block,
            CHUNK=chunk,
            **(_constants(x, dy, self.windows.pad) | tile.constants),
        )
        owners = threads if in_parts else 1
        return (
            dw,
            _points(owners * chunks, block, chunk),
            _points(owners * panels, block, tile.panel),
            _points(parts * panels * chunks or threads, chunk, tile.panel),
        )
