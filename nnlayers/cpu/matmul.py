"""The matrix product."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from nnlayers.cpu.epilogue import AppliesEpilogue
from nnlayers.cpu.kernel import FLOATS, CpuKernel, ceil_div, round_up, task_count
from nnlayers.cpu.machine import has_fast_bfloat16, instruction_set, thread_count
from nnlayers.cpu.tiles import Tile, choose_tile
from nnlayers.functions.linalg.products import MatMul, leading_stride
from nnlayers.graph.function import Specs
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.spec import Shape, Spec
from nnlayers.ir.symbols import estimate, least, most, of_numbers
from nnlayers.plan.family import shares_kernels
from nnlayers.plan.layout import Layouts

_PANEL_BYTES = 256 << 10
#: The floats in a cache line.
_STRETCH = 16
#: Each block of rows packs its panel anew, which takes as long as multiplying this many.
_PACKING_ROWS = 16
_MOST_BLOCK_ROWS = 512
_FEWEST_SHARED_ROWS, _MANY_ROWS = 64, 1 << 20
#: Columns further apart than this are packed.
_NEAR_BYTES = 512
#: A larger left operand would come from memory for each panel, so panels share slabs of it.
_LARGE_BYTES, _LARGE_PACKED_BYTES, _SHARED_SLAB_BYTES = 16 << 20, 4 << 20, 2 << 20
#: Where an item's sums stay in the cache, slabs this deep let both operands stay there too.
_SHALLOW_SLAB = 256
#: That leaves fewer items for the threads. This share of their time must go into multiplying.
_LEAST_EFFICIENCY = 0.75
#: Ctrl-C waits for an item's multiplications.
_MOST_ITEM_WORK = 1 << 33


class MatMulCpu(AppliesEpilogue, MatMul, extension="cpu", dtypes=FLOATS):
    """Under float32, `nnlayers.cpu.stored` may give it a 16-bit `b`, or bfloat16 on both sides."""

    def layouts(self, inputs: Specs) -> Layouts:
        (a, b), y = super().layouts(inputs)
        return Layouts([y[0] if is_narrow(inputs[0].dtype) else a, b], y)

    def setup(self, inputs: Specs) -> Specs:
        a, b = inputs
        if pairs := is_narrow(a.dtype):
            a = Spec((*a.shape[:-1], a.shape[-1] // 2), np.dtype(np.float32))
        (y,) = super().setup((a, b))
        batch, (rows, columns), depth = math.prod(y.shape[:-2]), y.shape[-2:], a.shape[-1]
        (a_row, a_depth), (b_depth, b_column) = _strides(a), _strides(b)
        kernel = functools.partial(
            CpuKernel,
            real=y.dtype,
            work=2 * y.size * depth,
            preamble=self._finish(2, y.shape, tuple(range(y.ndim))),
            STORED="real" if b.dtype == y.dtype else b.dtype.name,
            PAIRS=pairs,
            BATCH=batch,
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=depth,
            A_BATCH=a.strides[0] * (batch > 1),
            A_ROW=a_row,
            A_DEPTH=a_depth,
            B_BATCH=b.strides[0] * (batch > 1),
            B_DEPTH=b_depth,
            B_COLUMN=b_column,
        )
        along_depth = a_depth == b_depth == 1 and depth >= instruction_set().lanes(y.dtype)
        self.kernel, scratch = (_dots if _are_few(rows) and along_depth else _tiles)(kernel, a, y)
        return (y, *scratch)


def multiplies_pairs(a: Shape) -> bool:
    """Whether a product of two bfloat16 operands should take its left one as such too."""
    return has_fast_bfloat16() and a[-1] % 2 == 0 and not _are_few(a[-2])


def _are_few(rows: int) -> bool:
    return rows <= instruction_set().registers // 4


def _dots(kernel: Callable[..., CpuKernel], a: Spec, y: Spec) -> tuple[CpuKernel, Specs]:
    machine = instruction_set()
    batch, (rows, columns), depth = math.prod(y.shape[:-2]), y.shape[-2:], a.shape[-1]
    lanes = machine.lanes(y.dtype)
    group = min(lanes, 4 if 4 * (rows + 1) < machine.registers else 2)
    tasks = task_count(batch * ceil_div(columns, lanes), y.size * depth // 4)
    return kernel("dots.c", {"multiply": tasks}, GROUP=group), ()


def _tiles(kernel: Callable[..., CpuKernel], a: Spec, y: Spec) -> tuple[CpuKernel, Specs]:
    batch, (rows, columns), depth = math.prod(y.shape[:-2]), y.shape[-2:], a.shape[-1]
    # The shapes of a family take one tile, though another might leave a smaller rest.
    height = _MANY_ROWS if shares_kernels() and estimate(rows) >= _FEWEST_SHARED_ROWS else rows
    tile, work = choose_tile(height, columns, y.dtype), 2 * y.size * depth
    panels, tiles = ceil_div(columns, tile.panel), ceil_div(rows, tile.rows)
    packs_a = estimate(_strides(a)[1]) * y.dtype.itemsize > _NEAR_BYTES and panels > 1
    limit = _LARGE_PACKED_BYTES if packs_a else _LARGE_BYTES
    is_large = rows * depth * y.dtype.itemsize > limit and panels > 1
    grouped = _grouped_panels(batch, rows, columns, depth, tile) if is_large else None
    blocks, groups = grouped or (least(tiles, _row_blocks(rows, batch * panels, work)), panels)
    block_rows, packs_slabs = ceil_div(tiles, blocks) * tile.rows, packs_a and bool(grouped)
    slabs = ceil_div(depth * tile.panel * y.dtype.itemsize, _PANEL_BYTES)
    if grouped:
        slabs = most(slabs, ceil_div(depth * block_rows * y.dtype.itemsize, _SHARED_SLAB_BYTES))
        if block_rows * columns * y.dtype.itemsize <= _PANEL_BYTES * groups:
            slabs = most(slabs, ceil_div(depth, _SHALLOW_SLAB))
    slab = least(depth, round_up(ceil_div(depth, slabs), _STRETCH))

    phases, packed_a = {}, packs_slabs * thread_count() * block_rows * slab
    if packs_a and not packs_slabs:
        phases["pack_a"] = task_count(batch * depth // 8, a.size)
        packed_a = batch * tiles * tile.rows * depth
    phases["multiply"] = task_count(batch * blocks * groups, work // 8)
    constants = {"SLAB": slab, "STRETCH": _STRETCH, "ROW_BLOCKS": blocks, "PANEL_GROUPS": groups}
    constants |= {"PACKS_A": packs_a, "PACKS_SLABS": packs_slabs, **tile.constants}
    scratch = Spec((thread_count(), slab, tile.panel), y.dtype), Spec((packed_a,), y.dtype)
    return kernel("matmul.c", phases, **constants), scratch


def _grouped_panels(
    batch: int, rows: int, columns: int, depth: int, tile: Tile
) -> tuple[int, int] | None:
    """How many blocks of rows and groups of panels keep all threads busy, if few enough do."""
    threads, panels = thread_count(), ceil_div(columns, tile.panel)
    fewest_blocks = ceil_div(rows, _MOST_BLOCK_ROWS)
    fewest_groups = min(panels, ceil_div(rows * columns * depth, fewest_blocks * _MOST_ITEM_WORK))

    def time(cut: tuple[int, int]) -> float:
        blocks, groups = cut
        height, width = rows / blocks, ceil_div(panels, groups) * tile.panel
        rounds = ceil_div(batch * blocks * groups, threads)
        return rounds * (height + _PACKING_ROWS) * (width + _PACKING_ROWS)

    cuts = itertools.product(
        range(fewest_blocks, min(fewest_blocks + threads, ceil_div(rows, tile.rows) + 1)),
        range(fewest_groups, min(fewest_groups + threads, panels + 1)),
    )
    best = min(cuts, key=time)
    return best if batch * rows * columns > _LEAST_EFFICIENCY * threads * time(best) else None


def _strides(x: Spec) -> tuple[int, int]:
    """The steps along its rows and columns, one of which is 1."""
    found = leading_stride(x)
    assert found is not None
    transposed, step = found
    return (1, step) if transposed else (step, 1)


@of_numbers
def _row_blocks(rows: int, panels: int, work: int) -> int:
    """Into how many blocks to cut the rows, so that all threads finish together."""
    threads, fewest = task_count(thread_count(), work // 8), ceil_div(rows, _MOST_BLOCK_ROWS)

    def time(blocks: int) -> float:
        return ceil_div(panels * blocks, threads) * (rows / blocks + _PACKING_ROWS)

    return min(range(fewest, fewest + threads), key=time)
