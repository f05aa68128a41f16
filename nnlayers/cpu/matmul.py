"""The matrix product."""

from __future__ import annotations

import math

from nnlayers.cpu.epilogue import AppliesEpilogue
from nnlayers.cpu.kernel import FLOATS, CpuKernel, ceil_div, round_up, task_count
from nnlayers.cpu.machine import thread_count
from nnlayers.cpu.tiles import choose_tile
from nnlayers.functions.linalg.products import MatMul, leading_stride
from nnlayers.graph.function import Specs
from nnlayers.graph.spec import Spec

_PANEL_BYTES = 256 << 10
#: The floats in a cache line.
_STRETCH = 16
#: Each block of rows packs its panel anew, which takes as long as multiplying this many.
_PACKING_ROWS = 16
_MOST_BLOCK_ROWS = 512
#: Columns further apart than this are packed.
_NEAR_BYTES = 512


class MatMulCpu(AppliesEpilogue, MatMul, extension="cpu", dtypes=FLOATS):
    def setup(self, inputs: Specs) -> Specs:
        (y,), (a, b) = super().setup(inputs), inputs
        batch, (rows, columns), depth = math.prod(y.shape[:-2]), y.shape[-2:], a.shape[-1]
        (a_row, a_depth), (b_depth, b_column) = _strides(a), _strides(b)
        tile, work = choose_tile(rows, columns, y.dtype), 2 * y.size * depth
        panels, tiles = ceil_div(columns, tile.panel), ceil_div(rows, tile.rows)
        slabs = ceil_div(depth * tile.panel * y.dtype.itemsize, _PANEL_BYTES)
        slab = min(depth, round_up(ceil_div(depth, slabs), _STRETCH))
        blocks = min(tiles, _row_blocks(rows, batch * panels, work))
        packs_a = a_depth * y.dtype.itemsize > _NEAR_BYTES and panels > 1

        phases = {"pack_a": task_count(batch * depth // 8, a.size)} if packs_a else {}
        phases["multiply"] = task_count(batch * panels * blocks, work // 8)
        self.kernel = CpuKernel(
            "matmul.c",
            phases,
            y.dtype,
            work,
            self._finish(2, y.shape, tuple(range(y.ndim))),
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
            SLAB=slab,
            STRETCH=_STRETCH,
            ROW_BLOCKS=blocks,
            PACKS_A=packs_a,
            **tile.constants,
        )
        packed_a = Spec((packs_a * batch * tiles * tile.rows * depth,), y.dtype)
        return y, Spec((thread_count(), slab, tile.panel), y.dtype), packed_a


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
