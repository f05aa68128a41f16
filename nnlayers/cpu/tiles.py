"""The shape of the block of sums that a product keeps in registers."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from nnlayers.cpu.kernel import ceil_div
from nnlayers.cpu.machine import instruction_set
from nnlayers.graph.spec import DType
from nnlayers.ir.symbols import estimate

#: Each row needs a general register for its pointer.
_MOST_ROWS = 12
_MOST_VECTORS = 8
#: Two multiply-add units with a latency of four need this many independent sums.
_SUMS_IN_FLIGHT = 8


class Tile(NamedTuple):
    rows: int
    vectors: int
    #: Its width in elements. A strip of that many columns is a panel.
    panel: int

    @property
    def constants(self) -> dict[str, Any]:
        return {"TILE_ROWS": self.rows, "TILE_VECTORS": self.vectors}


def choose_tile(rows: int, columns: int, real: DType, most_vectors: int = _MOST_VECTORS) -> Tile:
    """The tile that covers a result of `rows` by `columns` in the fewest issue slots."""
    machine = instruction_set()
    rows, columns = estimate(rows), estimate(columns)
    return _best_tile(rows, columns, most_vectors, machine.registers, machine.lanes(real))


@functools.lru_cache(1024)
def _best_tile(rows: int, columns: int, most_vectors: int, registers: int, lanes: int) -> Tile:
    def slots(tile: Tile) -> float:
        # A vector of the panel comes from further away than a row's scalar does.
        loads = tile.rows + 2 * tile.vectors
        step = max(tile.rows * tile.vectors, loads, _SUMS_IN_FLIGHT) + loads / 8
        return ceil_div(rows, tile.rows) * ceil_div(columns, tile.panel) * step

    tiles = (
        Tile(height, vectors, vectors * lanes)
        for vectors in range(1, most_vectors + 1)
        for height in range(1, _MOST_ROWS + 1)
        if (height + 1) * vectors < registers
    )
    return min(tiles, key=slots)
