"""A contraction as CUDA. Each thread, or each warp, owns a register tile of the output."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnlayers.cuda.kernel import WARP, ceil_div, launch_size
from nnlayers.cuda.schedules.base import CUDA, Body, declare_types, define_state
from nnlayers.ir.emit import Emitter
from nnlayers.ir.expression import Expr
from nnlayers.ir.kernel import KernelIR, row_major
from nnlayers.ir.tile import Budget, Tile, choose_tile, from_outermost

#: How many threads keep one multiprocessor busy.
THREADS_PER_PROCESSOR = 512
#: The fewest terms that are worth a thread of their own.
LEAST_TERMS = 32
_BUDGET = Budget(cells=32, registers=88, operations=1024)
_MOST_THREADS = 128  # Small blocks share out long work more evenly.
_LINE_ELEMENTS = 32


class ContractionSchedule:
    def __init__(self, kernel: KernelIR, processors: int) -> None:
        self._wanted = min(processors * THREADS_PER_PROCESSOR, kernel.size // LEAST_TERMS)
        self._order = from_outermost(kernel)
        self._lanes = _lanes(kernel, self._order)
        # With outputs to spare, tiles use those up. Without, parts make up for the lost threads.
        plenty = kernel.count(kernel.kept) * self._lanes // max(self._wanted, 1)
        cells = plenty if plenty >= 8 else kernel.size // max(self._wanted * LEAST_TERMS, 1)
        budget = _BUDGET._replace(cells=max(1, min(cells, _BUDGET.cells)))
        frozen = _across_warp(kernel, self._order if self._lanes > 1 else kernel.kept)
        self._tile = choose_tile(kernel, frozen, budget)
        self._owners, self._passes = (
            kernel.count(axes) // math.prod(self._tile[axis] for axis in axes)
            for axes in (kernel.kept, kernel.swept)
        )

    def wanted_parts(self) -> int:
        threads = self._owners * self._lanes
        parts = min(2 * self._wanted // threads, self._passes // self._lanes // 4)
        return max(parts, 1) if 2 * threads <= self._wanted else 1

    def body(self, kernel: KernelIR, numbers: Sequence[Expr]) -> Body:
        """`kernel` is the one that was scheduled, or the first half of its split."""
        out, lanes, sides = Emitter(kernel, CUDA), self._lanes, dict(enumerate(self._tile))
        tile, count = Tile(out, self._tile), self._owners * kernel.parts * lanes
        threads = min(launch_size(count)[1], _MOST_THREADS)
        share = ceil_div(self._passes, kernel.parts * lanes) * lanes
        declare_types(out, count)
        out.line(
            f"const Count thread = Count(block) * {threads} + threadIdx.x;",
            f"if (thread >= {count}) return;",
            f"const Count part = thread / {lanes * self._owners};",
            f"const Count owner = thread / {lanes} - part * {self._owners};",
        )
        out.declare_numbers(numbers)
        out.declare_arrays("__restrict__ ")
        out.unravel("owner", kernel.kept, sides)
        types = {e: define_state(out, e, 1) for e in kernel.reductions}
        for e, name in tile.states:
            out.line(f"{types[e]} {name};")
            out.reset(e, 1, name)
        if tile.states:
            first, end = f"thread % {lanes}", str(self._passes)
            if kernel.parts > 1:
                first, end = f"part * {share} + {first}", f"min((part + 1) * {share}, Count({end}))"
            rolled = "#pragma unroll 1\n" * (math.prod(self._tile) >= 16)
            with out.block(f"{rolled}for (Count pass = {first}; pass < {end}; pass += {lanes})"):
                out.unravel("pass", self._order, sides)
                tile.step("0")
        if lanes > 1:
            for _, name in tile.states:
                out.line(f"reduce_threads<1, {lanes}>({name}, shared, true);")
            out.line(f"if (thread % {lanes}) return;")
        tile.store("0")
        return Body("\n".join(out.lines), ceil_div(count, threads), threads)


def _across_warp(kernel: KernelIR, axes: Sequence[int]) -> list[int]:
    """The last of `axes`, along which neighbouring threads must stay neighbours."""
    found: list[int] = []
    for axis in reversed(axes):
        if kernel.count(found) < WARP // 2:
            found.append(axis)
    return found


def _lanes(kernel: KernelIR, order: list[int]) -> int:
    """How many threads share a tile: a warp, if its loads then touch fewer lines of memory."""
    if kernel.count(order) < 2 * WARP:
        return 1

    def lines(axes: list[int]) -> float:
        lanes = min(WARP, kernel.count(axes))
        steps = list(zip(axes, row_major([kernel.shape[axis] for axis in axes]), strict=True))
        places = [
            {
                (x.offset + sum(lane // n % kernel.shape[a] * x.strides[a] for a, n in steps))
                // _LINE_ELEMENTS
                for lane in range(lanes)
            }
            for x in kernel.swept_loads
        ]
        return (1 + sum(map(len, places))) / lanes

    return WARP if lines(order) < lines(kernel.kept) else 1
