"""The matrix product."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from nnlayers.cpu.epilogue import AppliesEpilogue
from nnlayers.cpu.kernel import FLOATS, CpuKernel, ceil_div, round_up, task_count
from nnlayers.cpu.machine import has_fast_bfloat16, instruction_set, thread_count
from nnlayers.cpu.tiles import choose_tile
from nnlayers.functions.linalg.products import MatMul, leading_stride
from nnlayers.graph.function import Specs
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.spec import Shape, Spec
from nnlayers.plan.layout import Layouts

_PANEL_BYTES = 256 << 10
#: The floats in a cache line.
_STRETCH = 16
#: Each block of rows packs its panel anew, which takes as long as multiplying this many.
_PACKING_ROWS = 16
_MOST_BLOCK_ROWS = 512
#: Columns further apart than this are packed.
_NEAR_BYTES = 512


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
    tile, work = choose_tile(rows, columns, y.dtype), 2 * y.size * depth
    panels, tiles = ceil_div(columns, tile.panel), ceil_div(rows, tile.rows)
    slabs = ceil_div(depth * tile.panel * y.dtype.itemsize, _PANEL_BYTES)
    slab = min(depth, round_up(ceil_div(depth, slabs), _STRETCH))
    blocks = min(tiles, _row_blocks(rows, batch * panels, work))
    packs_a = _strides(a)[1] * y.dtype.itemsize > _NEAR_BYTES and panels > 1

    phases = {"pack_a": task_count(batch * depth // 8, a.size)} if packs_a else {}
    phases["multiply"] = task_count(batch * panels * blocks, work // 8)
    blocking = {"SLAB": slab, "STRETCH": _STRETCH, "ROW_BLOCKS": blocks, "PACKS_A": packs_a}
    packed_a = Spec((packs_a * batch * tiles * tile.rows * depth,), y.dtype)
    packed_b = Spec((thread_count(), slab, tile.panel), y.dtype)
    return kernel("matmul.c", phases, **blocking, **tile.constants), (packed_b, packed_a)


def _strides(x: Spec) -> tuple[int, int]:
    """The steps along its rows and columns, one of which is 1."""
    found = leading_stride(x)
    assert found is not None
    transposed, step = found
    return (1, step) if transposed else (step, 1)


def _row_blocks(rows: int, panels: int, work: int) -> int:
    """Into how many blocks to cut the rows, so that all threads finish together."""
    threads, fewest = task_count(thread_count(), work // 8), ceil_div(rows, _MOST_BLOCK_ROWS)

    def time(blocks: int) -> float:
        return ceil_div(panels * blocks, threads) * (rows / blocks + _PACKING_ROWS)

    return min(range(fewest, fewest + threads), key=time)
