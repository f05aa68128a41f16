"""Tile sizes for `tiled_product.cuh`, on which small products and every convolution run."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nnlayers.cuda.kernel import ceil_div, family_sizes, power_of_two_above
from nnlayers.graph.spec import DType, Spec
from nnlayers.ir.symbols import divisor, estimate, most

THREADS = 256
#: One block cannot hide the latency of its loads, so each processor should have several.
_BLOCKS_PER_PROCESSOR = 4
_STEPS_PER_SLICE = 8
_SMALLEST_TILE = 64
_SHARED_BYTES = 40 << 10


class Tiling(NamedTuple):
    """`batches` products of (m, k) by (k, n). `splits` blocks share each tile's k."""

    m: int
    n: int
    k: int
    batches: int
    tile_m: int
    tile_n: int
    tile_k: int
    splits: int = 1

    @property
    def blocks(self) -> int:
        tiles = ceil_div(self.m, self.tile_m) * ceil_div(self.n, self.tile_n)
        return tiles * self.batches * self.splits

    def constants(self, kernel: str, **sizes: Any) -> dict[str, Any]:
        """`sizes` are the kernel's others that may be passed at launch."""
        own = {name.upper(): n for name, n in self._asdict().items()}
        tile = {name: own.pop(name) for name in ("TILE_M", "TILE_N", "TILE_K")}
        return {"THREADS": THREADS, **tile, **family_sizes(kernel, **own, **sizes)}

    def split(self, processors: int) -> Tiling:
        """Split over k until the GPU is full."""
        wanted = most(1, 2 * processors // self.blocks)
        steps = ceil_div(self.k, self.tile_k)
        return self._replace(splits=ceil_div(steps, ceil_div(steps, wanted)))


def fetch_lanes(x: Spec, *lengths: int) -> int:
    """How many neighbours one access takes, if `lengths` are multiples of every run and step."""
    return math.gcd(x.alignment // x.dtype.itemsize, *(divisor(n, 4) for n in lengths), 4)


def tiling(
    m: int, n: int, k: int, batches: int, real: DType, processors: int, can_split: bool = False
) -> Tiling:
    """A thread owns 4 by 4 results. A small tile leaves threads over, which take slices of k."""
    sizes, (m, n, k, batches) = (m, n, k, batches), map(estimate, (m, n, k, batches))
    tile_n = min(64, max(8, power_of_two_above(n)))
    tile_m = min(4096 // tile_n, 128, max(16, power_of_two_above(m)))
    plan = Tiling(m, n, k, batches, tile_m, tile_n, 0)
    wanted = 0 if can_split else processors * _BLOCKS_PER_PROCESSOR
    while plan.blocks < wanted and plan.tile_m * plan.tile_n > _SMALLEST_TILE:
        if plan.tile_m * plan.tile_n * k <= 8 * 16 * THREADS:  # A thread has little enough to do.
            break
        shrinks_m = plan.tile_m >= plan.tile_n
        plan = plan._replace(
            tile_m=plan.tile_m // (1 + shrinks_m), tile_n=plan.tile_n // (2 - shrinks_m)
        )
    slices = THREADS * 16 // (plan.tile_m * plan.tile_n)
    tile_k = max(8, slices, min(_STEPS_PER_SLICE * slices, power_of_two_above(k)))
    while (
        tile_k * (plan.tile_m + plan.tile_n + 8) * real.itemsize > _SHARED_BYTES or tile_k > THREADS
    ):
        tile_k //= 2
    return Tiling(*sizes, plan.tile_m, plan.tile_n, tile_k)
