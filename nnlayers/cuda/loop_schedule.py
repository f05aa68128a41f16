"""How a loop's points are dealt to threads.

A block has `kept_threads` by `sweep_threads` threads, and each takes `lanes` neighbours along the
innermost axis. The threads of one kept point, in `splits` blocks, share the sweep over the
reduced axes. The side that holds the innermost axis varies fastest, so accesses coalesce.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nnlayers.cuda.kernel import VECTOR_BYTES, WARP, ceil_div, power_of_two_above
from nnlayers.kernels.loop import Access, Loop

_LINE_BYTES = 128
_LARGE_BYTES = 8 << 20
#: Steps of a sweep whose loads are issued together, and that stay in registers between sweeps.
_BATCH = 4
_THREADS_PER_PROCESSOR = 1024
# Below this a launch is all latency, and a second stage of reduction would only add to it.
_SMALL_LOOP = 1 << 15


@dataclass(frozen=True)
class Schedule:
    loop: Loop
    lanes: int
    kept_threads: int
    sweep_threads: int
    splits: int = 1

    @property
    def by_rows(self) -> bool:
        return self.loop.reduced[-1]

    @property
    def kept_count(self) -> int:
        kept = self.loop.size // self.loop.reduced_size
        return kept if self.by_rows else ceil_div(kept, self.lanes)

    @property
    def sweep_count(self) -> int:
        return self.loop.reduced_size // (self.lanes if self.by_rows else 1)

    @property
    def steps(self) -> int:
        return ceil_div(self.sweep_count, self.sweep_threads * self.splits)

    def is_streamed(self, load: Access) -> bool:
        """Whether a sweep fetches it ahead. What all rows share is in the cache already."""
        axes = zip(load.strides, self.loop.reduced, strict=True)
        shared = self.by_rows and self.kept_count > 1 and not any(s for s, r in axes if not r)
        return self.loop.is_swept(load.strides) and not shared

    def gives_up_cache(self, load: Access) -> bool:
        """Whether it is large, so that the cache should keep the result instead.

        Rows are left alone: a sum down the columns, as for a gain's gradient, reads them next.
        """
        loop = self.loop
        large = all(load.strides) and loop.size * load.dtype.itemsize >= _LARGE_BYTES
        once = len(loop.sweeps) < 2 and not self.by_rows
        whole = self.lanes * load.dtype.itemsize == VECTOR_BYTES
        return large and once and whole and any(all(store.strides) for store in loop.stores)

    @property
    def batch(self) -> int:
        swept = sum(self.is_streamed(load) and all(load.strides) for load in self.loop.loads)
        fits = self.steps <= _BATCH and (len(self.loop.sweeps) > 1 or swept <= 2)
        return self.steps if fits else min(self.steps, _BATCH if swept <= 2 else _BATCH // 2)

    @property
    def kept_blocks(self) -> int:
        return ceil_div(self.kept_count, self.kept_threads)

    @property
    def blocks(self) -> int:
        return self.kept_blocks * self.splits

    @property
    def reductions(self) -> int:
        return sum(len(sweep.reductions) for sweep in self.loop.sweeps)

    @property
    def scratch_words(self) -> int:
        """8-byte words for the blocks' partial results."""
        kept = self.loop.size // self.loop.reduced_size
        return self.reductions * self.splits * _even(kept) if self.splits > 1 else 0


def _even(n: int) -> int:
    return n + n % 2


def block_threads(loops: tuple[Loop, ...]) -> int:
    """Large blocks leave a long reduction fewer partial results; small jobs spread out."""
    size = sum(loop.size for loop in loops)
    reduces = any(any(loop.reduced) for loop in loops)
    rows_alone = len(loops) == 1 and loops[0].reduced[-1]
    return 256 if size > _SMALL_LOOP or (reduces and not rows_alone) else 128


def schedule(loop: Loop, threads: int, processors: int) -> Schedule:
    enough = processors * _THREADS_PER_PROCESSOR
    lanes = _lanes(loop, enough)
    if not any(loop.reduced):
        return _map(loop, lanes, threads, enough)
    plan = Schedule(loop, lanes, 1, threads)
    if plan.by_rows:
        sweep = power_of_two_above(ceil_div(plan.sweep_count, _BATCH))
        sweep = max(sweep, min(_line_threads(loop, lanes), power_of_two_above(plan.sweep_count)))
        while sweep < plan.sweep_count and sweep * plan.kept_count < enough // 4:
            sweep *= 2
        sweep = min(sweep, threads)
    else:
        line = _line_threads(loop, lanes) if loop.size > _SMALL_LOOP * 16 else 8 // min(lanes, 4)
        sweep = threads // min(line, power_of_two_above(plan.kept_count))
        while sweep > 1 and (sweep >= 2 * plan.sweep_count or sweep * plan.kept_count > 2 * enough):
            sweep //= 2
    plan = Schedule(loop, lanes, threads // sweep, sweep)
    if len(loop.sweeps) > 1 or plan.steps <= 2 * _BATCH:
        return plan
    # No more blocks than run at once, so that none waits for a second wave.
    resident = enough // threads // 2
    return replace(plan, splits=max(1, min(resident // plan.kept_blocks, plan.steps // _BATCH)))


def _map(loop: Loop, lanes: int, threads: int, enough: int) -> Schedule:
    """Operands that repeat down the outer axes stay in registers while a thread takes several."""
    repeated = [x.strides for x in loop.loads if x.strides[-1] and not all(x.strides)]
    outer = tuple(not any(strides[axis] for strides in repeated) for axis in range(len(loop.shape)))
    if not repeated or not any(outer) or loop.size < lanes * _BATCH * enough:
        return Schedule(loop, lanes, threads, 1)
    plan = Schedule(replace(loop, reduced=outer), lanes, threads, 1)
    kept = max(math.gcd(plan.kept_count, threads), min(WARP, power_of_two_above(plan.kept_count)))
    if plan.kept_count % _line_threads(loop, lanes) == 0:
        kept = math.gcd(plan.kept_count, threads)
    if threads // kept * _BATCH > plan.sweep_count:
        return Schedule(loop, lanes, threads, 1)
    splits = ceil_div(plan.sweep_count, threads // kept * _BATCH)
    return Schedule(plan.loop, lanes, kept, threads // kept, splits)


def _narrowest(loop: Loop) -> int:
    """Bytes in the narrowest element that the loop streams through, but not under two."""
    streamed = [x.dtype.itemsize for x in loop.loads + loop.stores if x.strides[-1] == 1]
    return max(2, min(streamed, default=VECTOR_BYTES))


def _line_threads(loop: Loop, lanes: int) -> int:
    return min(WARP, max(1, _LINE_BYTES // (lanes * min(_narrowest(loop), 8))))


def _lanes(loop: Loop, enough: int) -> int:
    lanes = VECTOR_BYTES // _narrowest(loop)
    while lanes > 1 and loop.size // lanes < enough // 8:
        lanes //= 2
    # A flat map finishes an uneven end one element at a time.
    return lanes if loop.reduced == (False,) else math.gcd(lanes, loop.shape[-1])
