"""How the points of a map, or of a row or column reduction, are dealt to threads.

A block has `kept_threads` by `sweep_threads` threads, and each takes `lanes` neighbours along the
innermost axis. The threads of one kept point, in `splits` blocks, share the sweep over the
reduce axes. The side that holds the innermost axis varies fastest, so accesses coalesce.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnlayers.cuda.kernel import VECTOR_BYTES, WARP, ceil_div, power_of_two_above
from nnlayers.ir.kernel import Access, Axis, KernelIR
from nnlayers.ir.sizes import Size, common_divisor, varies
from nnlayers.ir.symbols import estimate, least, most

_LINE_BYTES = 128
_LARGE_BYTES = 8 << 20
#: Steps of a sweep whose loads are issued together, and that stay in registers between sweeps.
_BATCH = 4
_THREADS_PER_PROCESSOR = 1024
#: A split reduction has this many threads on each processor, and its registers must allow that.
SPLIT_THREADS = 512
# Below this a launch is all latency, and a second stage of reduction would only add to it.
_SMALL_KERNEL = 1 << 15


@dataclass(frozen=True)
class Threads:
    kernel: KernelIR
    lanes: int
    kept_threads: int
    sweep_threads: int
    splits: int = 1

    @property
    def by_rows(self) -> bool:
        return self.kernel.axes[-1] is Axis.REDUCE

    @property
    def kept_count(self) -> int:
        kept = self.kernel.count(self.kernel.kept)
        return kept if self.by_rows else ceil_div(kept, self.lanes)

    @property
    def sweep_count(self) -> int:
        return self.kernel.count(self.kernel.swept) // (self.lanes if self.by_rows else 1)

    @property
    def steps(self) -> int:
        return ceil_div(self.sweep_count, self.sweep_threads * self.splits)

    def is_streamed(self, load: Access) -> bool:
        """Whether a sweep fetches it ahead. What all rows share is in the cache already."""
        moves = any(load.strides[axis] for axis in self.kernel.kept)
        shared = self.by_rows and self.kept_count > 1 and not moves
        return self.kernel.is_swept(load.strides) and not shared

    def gives_up_cache(self, load: Access) -> bool:
        """Whether it is large, so that the cache should keep the result instead.

        Rows are left alone: a sum down the columns, as for a gain's gradient, reads them next.
        """
        kernel = self.kernel
        large = all(load.strides) and estimate(kernel.size) * load.dtype.itemsize >= _LARGE_BYTES
        once = len(kernel.sweeps) < 2 and not self.by_rows
        whole = self.lanes * load.dtype.itemsize == VECTOR_BYTES
        return large and once and whole and any(all(store.strides) for store in kernel.stores)

    @property
    def batch(self) -> int:
        swept = sum(self.is_streamed(load) and all(load.strides) for load in self.kernel.loads)
        steps = estimate(self.steps)
        if swept == 1 and self.splits > 1 and self.kernel.only_reduces and steps > 4 * _BATCH:
            return 2 * _BATCH  # So few threads need more loads in flight.
        fits = steps <= _BATCH and (len(self.kernel.sweeps) > 1 or swept <= 2)
        largest = _BATCH if fits or swept <= 2 else _BATCH // 2
        return largest if varies(self.sweep_count) else int(min(self.steps, largest))

    @property
    def kept_blocks(self) -> int:
        return ceil_div(self.kept_count, self.kept_threads)


def block_threads(kernels: Sequence[KernelIR]) -> int:
    """Large blocks leave a long reduction fewer partial results; small jobs spread out."""
    size = sum(estimate(kernel.size) for kernel in kernels)
    reduces = any(kernel.swept for kernel in kernels)
    rows_alone = len(kernels) == 1 and kernels[0].axes[-1] is Axis.REDUCE
    return 256 if size > _SMALL_KERNEL or (reduces and not rows_alone) else 128


def deal(kernel: KernelIR, threads: int, processors: int) -> Threads:
    enough = processors * _THREADS_PER_PROCESSOR
    lanes = _lanes(kernel, enough)
    if not kernel.swept:
        return _map(kernel, lanes, threads, enough)
    plan = Threads(kernel, lanes, 1, threads)
    kept_count, sweep_count = estimate(plan.kept_count), estimate(plan.sweep_count)
    if plan.by_rows:
        sweep = power_of_two_above(ceil_div(sweep_count, _BATCH))
        sweep = max(sweep, min(_line_threads(kernel, lanes), power_of_two_above(sweep_count)))
        while sweep < sweep_count and sweep * kept_count < enough // 4:
            sweep *= 2
        sweep = min(sweep, threads)
    else:
        large = estimate(kernel.size) > _SMALL_KERNEL * 16
        line = _line_threads(kernel, lanes) if large else 8 // min(lanes, 4)
        sweep = threads // min(line, power_of_two_above(kept_count))
        while sweep > 1 and (sweep >= 2 * sweep_count or sweep * kept_count > 2 * enough):
            sweep //= 2
    plan = Threads(kernel, lanes, threads // sweep, sweep)
    if len(kernel.sweeps) > 1 or estimate(plan.steps) <= 2 * _BATCH:
        return plan
    # No more blocks than run at once, so that none waits for a second wave.
    resident = processors * SPLIT_THREADS // threads
    splits = most(1, least(resident // plan.kept_blocks, plan.steps // _BATCH))
    if splits == 1:
        return plan
    return replace(plan, splits=Size(splits) if varies(*kernel.shape) else splits)


def _map(kernel: KernelIR, lanes: int, threads: int, enough: int) -> Threads:
    """Operands that repeat down the outer axes stay in registers while a thread takes several."""
    plain = Threads(kernel, lanes, threads, 1)
    repeated = [x.strides for x in kernel.loads if x.strides[-1] and not all(x.strides)]
    axes = tuple(Axis.MAP if any(steps) else Axis.REDUCE for steps in zip(*repeated, strict=True))
    if (
        Axis.REDUCE not in axes
        or kernel.launch_axes
        or estimate(kernel.size) < lanes * _BATCH * enough
    ):
        return plain
    plan = replace(plain, kernel=replace(kernel, axes=axes))
    kept_count = estimate(plan.kept_count)
    kept = max(math.gcd(kept_count, threads), min(WARP, power_of_two_above(kept_count)))
    if kept_count % _line_threads(kernel, lanes) == 0:
        kept = math.gcd(kept_count, threads)
    if threads // kept * _BATCH > estimate(plan.sweep_count):
        return plain
    splits = ceil_div(plan.sweep_count, threads // kept * _BATCH)
    return Threads(plan.kernel, lanes, kept, threads // kept, splits)


def _narrowest(kernel: KernelIR) -> int:
    """Bytes in the narrowest element that the kernel streams through, but not under two."""
    streamed = [x.dtype.itemsize for x in kernel.loads + kernel.stores if x.strides[-1] == 1]
    return max(2, min(streamed, default=VECTOR_BYTES))


def _line_threads(kernel: KernelIR, lanes: int) -> int:
    return min(WARP, max(1, _LINE_BYTES // (lanes * min(_narrowest(kernel), 8))))


def _lanes(kernel: KernelIR, enough: int) -> int:
    lanes = VECTOR_BYTES // _narrowest(kernel)
    while lanes > 1 and estimate(kernel.size) // lanes < enough // 8:
        lanes //= 2
    # A flat map finishes an uneven end one element at a time.
    return (
        lanes if kernel.axes == (Axis.MAP,) else math.gcd(lanes, common_divisor(kernel.shape[-1]))
    )
