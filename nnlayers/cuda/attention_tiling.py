"""The size of the tiles in which a GPU computes attention."""

from __future__ import annotations

from typing import NamedTuple

from nnlayers.cuda.device import Gpu
from nnlayers.cuda.kernel import ceil_div
from nnlayers.graph.spec import DType

#: A block owns this many queries or keys. Several small blocks beat one that shares its tiles.
ROWS, THREADS = 64, 128
#: A block makes up to this many of a result's features, which is what its registers hold.
SLICE = 128
#: A block lists its tiles in shared memory, so it sweeps over this many columns at most.
LONGEST_SWEEP = 1 << 16
_PANEL_BYTES = 128
#: A column's statistics and draws.
_NOTES_BYTES = 20
_REGISTERS_PER_LANE = 512
_MOST_RESIDENT = 4


class Tiling(NamedTuple):
    #: How many columns a block takes at a time.
    columns: int
    #: How many blocks should fit on one processor, which limits their registers.
    resident: int
    tile_bytes: int
    uses_wgmma: bool

    def shared_bytes(self, swept: int) -> int:
        """For a sweep over so many columns. It is rounded, so that most lengths share a kernel."""
        return self.tile_bytes + ceil_div(4 * (swept // self.columns + 3), 512) * 512

    @property
    def constants(self) -> dict[str, int]:
        fixed = {"ROWS": ROWS, "THREADS": THREADS, "SLICE": SLICE}
        grain = 64 if self.uses_wgmma else 16
        return fixed | {"COLUMNS": self.columns, "RESIDENT": self.resident, "GRAIN": grain}


def choose_tiling(
    gpu: Gpu, dtype: DType, features: tuple[int, int], results: list[int], is_gradient: bool
) -> Tiling | None:
    """`features` are those of q and v, and `results` those of what each row gathers."""
    deep, wide = (ceil_div(n * dtype.itemsize, _PANEL_BYTES) * _PANEL_BYTES for n in features)
    sums = sum(ceil_div(min(n, SLICE), 64) * 32 for n in results)
    for columns in (64, 32) if dtype.itemsize == 2 else (32,):
        rows = ROWS * (deep + wide * is_gradient)
        tile_bytes = rows + 2 * columns * (deep + wide + _NOTES_BYTES * is_gradient)
        # A thread has its share of the sums and of one or two tiles of scores, and some more.
        registers = sums + 32 * (1 + is_gradient) + 32
        resident = min(_REGISTERS_PER_LANE // registers, gpu.most_shared_bytes // tile_bytes)
        uses_wgmma = gpu.capability == 90 and columns == 64
        tiling = Tiling(columns, min(resident, _MOST_RESIDENT), tile_bytes, uses_wgmma)
        if tiling.shared_bytes(LONGEST_SWEEP) <= gpu.most_shared_bytes:
            return tiling
    return None
