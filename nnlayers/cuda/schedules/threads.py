"""Threads: which points of a map, or of a row or column reduction, each thread takes.

A block has `kept_threads` by `sweep_threads` threads, and each takes `lanes` neighbours along the
innermost axis. The threads of one kept point, in `splits` blocks, share the sweep over the
reduce axes. The side that holds the innermost axis varies fastest, so accesses coalesce.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnlayers.cuda.kernel import VECTOR_BYTES, ceil_div
from nnlayers.ir.kernel import Access, Axis, KernelIR
from nnlayers.ir.sizes import common_divisor, varies
from nnlayers.ir.symbols import estimate

_LARGE_BYTES = 8 << 20
#: Steps of a sweep whose loads are issued together.
BATCH = 4
#: So many of a thread's loads can stay in registers from one sweep to the next.
HELD_LOADS = 8
#: An operand whose elements are each used this often stays in the cache.
_MANY_USES = 32


def is_packed(access: Access, lanes: int) -> bool:
    """Whether so many neighbours along the innermost axis can move as aligned words."""
    needed = min(VECTOR_BYTES, lanes * access.dtype.itemsize)
    outer = (*access.strides[:-1], access.part_stride)
    steps = (common_divisor(n) * access.dtype.itemsize for n in outer)
    return access.strides[-1] == 1 and math.gcd(access.alignment, *steps) % needed == 0


@dataclass(frozen=True)
class Threads:
    kernel: KernelIR
    lanes: int
    kept_threads: int
    sweep_threads: int
    splits: int = 1
    #: Whether neighbouring threads take neighbouring rows, along which an operand lies.
    crosses_rows: bool = False
    #: If not 0, a thread prefetches its part of the row so many kept points further on.
    points_ahead: int = 0

    @property
    def by_rows(self) -> bool:
        return self.kernel.axes[-1] is Axis.REDUCE

    @property
    def sweep_first(self) -> bool:
        """Whether the threads of one kept point are neighbours."""
        return self.by_rows and not self.crosses_rows

    @property
    def is_ragged(self) -> bool:
        """Whether a map's `kept_threads` leave the last threads of a block idle."""
        return self.kept_threads.bit_count() > 1

    @property
    def has_short_vector(self) -> bool:
        """Whether each line ends with fewer than `lanes` elements."""
        width = self.kernel.shape[-1]
        return len(self.kernel.shape) > 1 and not varies(width) and width % self.lanes != 0

    @property
    def kept_count(self) -> int:
        return self._vectors(self.kernel.kept, in_lanes=not self.by_rows)

    @property
    def sweep_count(self) -> int:
        return self._vectors(self.kernel.swept, in_lanes=self.by_rows)

    def _vectors(self, axes: Sequence[int], in_lanes: bool) -> int:
        count, width = self.kernel.count(axes), self.kernel.shape[-1]
        if in_lanes and self.has_short_vector:
            return count // width * ceil_div(width, self.lanes)
        return ceil_div(count, self.lanes) if in_lanes else count

    @property
    def steps(self) -> int:
        return ceil_div(self.sweep_count, self.sweep_threads * self.splits)

    @property
    def kept_blocks(self) -> int:
        return ceil_div(self.kept_count, self.kept_threads)

    @property
    def blocks(self) -> int:
        return self.kernel.parts if self.kernel.tallies else self.kept_blocks * self.splits

    def is_streamed(self, load: Access) -> bool:
        """Whether a sweep fetches it ahead. What many points share is in the cache already."""
        kernel = self.kernel
        moves = any(load.strides[axis] for axis in kernel.kept)
        shared = self.by_rows and self.kept_count > 1 and not moves
        uses = kernel.count(axis for axis in kernel.swept if not load.strides[axis])
        return kernel.is_swept(load.strides) and not shared and estimate(uses) < _MANY_USES

    def gives_up_cache(self, load: Access) -> bool:
        """Whether it is large, so that the cache should keep the result instead.

        Rows are left alone: a sum down the columns may read them next.
        """
        kernel = self.kernel
        large = all(load.strides) and estimate(kernel.size) * load.dtype.itemsize >= _LARGE_BYTES
        once = len(kernel.sweeps) < 2 and not self.by_rows
        whole = self.lanes * load.dtype.itemsize == VECTOR_BYTES
        return large and once and whole and any(all(store.strides) for store in kernel.stores)

    @property
    def batch(self) -> int:
        """If it covers all `steps`, their loads stay in registers through all sweeps."""
        kernel, steps = self.kernel, estimate(self.steps)
        if kernel.tallies:
            return int(self.steps)
        swept = max(sum(self.is_streamed(x) and all(x.strides) for x in kernel.loads), 1)
        held = max(BATCH, HELD_LOADS // swept)
        if len(kernel.sweeps) > 1 and steps <= held:
            most = BATCH if steps <= BATCH else held
        elif swept == 1 and self.splits > 1 and kernel.only_reduces and steps > 4 * BATCH:
            most = 2 * BATCH  # So few threads need more loads in flight.
        else:
            most = BATCH if swept <= 2 else BATCH // 2
        return most if varies(self.sweep_count) else int(min(self.steps, most))
