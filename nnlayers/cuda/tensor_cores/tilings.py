"""The ways to cut a problem into tiles, ranked by a rough count of clock cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from nnlayers.cuda.kernel import WARP, ceil_div
from nnlayers.cuda.tensor_cores.problems import LINE_BYTES, Problem

#: Room for the barriers of Hopper's kernel.
BARRIER_BYTES = 256
#: Rows, columns, and the warps that run the tail. The widest instruction leaves registers for few.
_HOPPER_TILES = (
    *((128, 256, 3), (256, 128, 7), (128, 192, 7)),
    *((128, 128, 7), (256, 64, 7), (128, 96, 7), (128, 64, 7), (128, 128, 11), (256, 64, 11)),
)
_WARP_TILES = (128, 128, 8), (128, 64, 8), (128, 32, 8)
#: More warps have too few registers for a tail that moves more bytes for each element.
_ROOMY_WARPS, _LIGHT_BYTES = 8, 6
#: No tile has fewer rows.
SHORTEST_TILE = 128
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_FEWEST_SPLIT_STEPS, _MOST_WAVES = 8, 3
# What one processor of an H100 does in a cycle.
_PRODUCT_BYTES, _CACHE_BYTES, _MEMORY_BYTES = 4096, 58, 14
#: What a tail's first warp does in a cycle, beside the products. Further warps add less.
_WARP_OPERATIONS = 36
_TILE_CYCLES, _LAUNCH_CYCLES = 500, 8000
#: With the fewest stages, Hopper's kernel waits for its loads.
_SHALLOW = 1.15


class Machine(NamedTuple):
    processors: int
    shared_bytes: int
    #: Whether to use wgmma and the copy engine.
    hopper: bool


class Tiling(NamedTuple):
    hopper: bool
    m: int
    n: int
    stages: int
    tail_warps: int
    splits: int = 1

    @property
    def in_shares(self) -> bool:
        """Whether it runs no tail, and each split stores its share of the sums as float32."""
        return not self.tail_warps

    @property
    def resident_blocks(self) -> int:
        return 1 if self.hopper else 2

    def counts(self, problem: Problem) -> tuple[int, int]:
        """How many tiles there are down all batches and splits, and how many across."""
        down = self.splits * problem.batches * ceil_div(problem.m, self.m)
        return down, ceil_div(problem.n, self.n)

    def blocks(self, problem: Problem, processors: int, reduces: bool) -> int:
        """Each block takes several tiles in turn. To reduce, they must be in one column."""
        (down, across), resident = self.counts(problem), processors * self.resident_blocks
        if reduces:
            return across * max(1, min(down, resident // across))
        return min(down * across, resident)

    def stage_bytes(self, problem: Problem) -> int:
        n = self.n if problem.b.along_k else ceil_div(self.n, problem.depth) * problem.depth
        return (self.m + n) * LINE_BYTES

    def staged_bytes(self, problem: Problem) -> int:
        """Room for a tile's sums. Except on Hopper, they take the place of the stages."""
        sums = 0 if self.in_shares else self.m * (self.n + 8) * problem.dtype.itemsize
        return sums if self.hopper else max(sums, self.stages * self.stage_bytes(problem))

    def shared_bytes(self, problem: Problem) -> int:
        beside = self.stages * self.stage_bytes(problem) + BARRIER_BYTES if self.hopper else 0
        return self.staged_bytes(problem) + beside


class TailCost(NamedTuple):
    lanes: int
    windows: int
    reduces_all_rows: bool
    #: A tile must lie within one such stretch of rows, unless this is 0.
    stretch: int
    #: For each of its points.
    operations: int
    moved_bytes: int


def ranked(problem: Problem, machine: Machine, tail: TailCost) -> list[Tiling]:
    """The tilings that fit, with the likeliest first."""

    def cycles(tiling: Tiling) -> float:
        return _cycles(tiling, problem, machine, tail)

    tilings = []
    for m, n, warps in _HOPPER_TILES if machine.hopper else _WARP_TILES:
        whole = Tiling(machine.hopper, m, n, 0, warps)
        if not problem.is_transposed and _can_run(whole, tail, problem):
            tilings.append(whole)
        tilings += sorted(_in_shares(whole, problem, machine), key=cycles)[:1]
    deepest = (_deepest(tiling, problem, machine) for tiling in dict.fromkeys(tilings))
    return sorted(filter(None, deepest), key=cycles)


def _can_run(tiling: Tiling, tail: TailCost, problem: Problem) -> bool:
    crowded = tiling.tail_warps > _ROOMY_WARPS and tail.moved_bytes > _LIGHT_BYTES
    has_threads = tiling.n <= tiling.tail_warps * WARP * tail.lanes
    in_whole_boxes = tail.windows == 1 or tiling.n % (tail.windows * problem.depth) == 0
    return has_threads and in_whole_boxes and not (crowded or tail.stretch % tiling.m)


def _in_shares(whole: Tiling, problem: Problem, machine: Machine) -> Iterator[Tiling]:
    """Splits of k that fill the GPU once, or a few times."""
    tiles, resident = math.prod(whole.counts(problem)), machine.processors * whole.resident_blocks
    for waves in range(1, _MOST_WAVES + 1):
        splits = min(waves * resident // tiles, problem.steps // _FEWEST_SPLIT_STEPS)
        if problem.is_transposed or (splits > 1 and not problem.images):
            yield whole._replace(tail_warps=0, splits=max(splits, 1))


def _deepest(tiling: Tiling, problem: Problem, machine: Machine) -> Tiling | None:
    """`tiling` with as many stages as fit."""
    most = _MOST_STAGES if machine.hopper else _FEWEST_STAGES
    deep = (tiling._replace(stages=stages) for stages in range(most, _FEWEST_STAGES - 1, -1))
    return next((t for t in deep if t.shared_bytes(problem) <= machine.shared_bytes), None)


def _cycles(tiling: Tiling, problem: Problem, machine: Machine, tail: TailCost) -> float:
    area, (down, across) = tiling.m * tiling.n, tiling.counts(problem)
    step = max(area * LINE_BYTES / _PRODUCT_BYTES, tiling.stage_bytes(problem) / _CACHE_BYTES)
    step *= _SHALLOW if tiling.hopper and tiling.stages == _FEWEST_STAGES else 1
    cycles = step * ceil_div(problem.steps, tiling.splits) + _TILE_CYCLES
    blocks = tiling.blocks(
        problem, machine.processors, tail.reduces_all_rows and not tiling.in_shares
    )
    turns = ceil_div(down * across, blocks) * ceil_div(blocks, machine.processors)
    if tiling.in_shares:
        moved = problem.batches * problem.m * problem.n * (8 * tiling.splits + tail.moved_bytes)
        return turns * cycles + moved / _MEMORY_BYTES / machine.processors + _LAUNCH_CYCLES
    area //= tail.windows
    arithmetic = area * tail.operations / (_WARP_OPERATIONS * math.sqrt(tiling.tail_warps))
    finishing = max(arithmetic, area * tail.moved_bytes / _MEMORY_BYTES)
    return turns * max(cycles, finishing) + min(cycles, finishing)
