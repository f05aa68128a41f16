"""Maps, row and column reductions and scans, as C that vectorises along the innermost axis.

That axis is cut into runs. If it is kept, each point of a run has its own state. If it is reduced,
each vector lane has one, and they are merged at the end.

A load that is contiguous along another axis is transposed in registers, a band at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.cpu.kernel import ceil_div, round_up
from nnlayers.cpu.machine import instruction_set
from nnlayers.cpu.schedules.base import ENOUGH_ITEMS, C, Schedule
from nnlayers.ir.emit import Emitter, Names
from nnlayers.ir.expression import Expr
from nnlayers.ir.kernel import KernelIR, Sweep
from nnlayers.ir.sizes import may_leave_rest, varies
from nnlayers.ir.symbols import least, most

_LONGEST_RUN, _LONGEST_COLUMN_RUN, _LONGEST_SCAN_RUN = 4096, 1024, 64
#: A loop that strides across cache lines reads this many side by side.
_STRIDED_RUN, _BANDED_RUN = 32, 128
#: Bands have a fixed cost, and are slow to compile.
_FEWEST_BANDED_LINES, _FEWEST_BANDED_POINTS = 4, 1 << 15
#: A longer chain of additions would lose digits.
_LONGEST_CHAIN = 4096
_MOST_PARTIAL_RESULTS = 1 << 18


class LoopSchedule(Schedule):
    # Without fused multiply-adds, a formula gives the same bits in every kernel that repeats it.
    flags = ("-ffp-contract=off",)

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self._inner = len(kernel.shape) - 1
        self._by_rows = self._inner in kernel.swept
        self.out = Emitter(kernel, C, by_columns=not self._by_rows)
        self._lanes = lanes = instruction_set().lanes(kernel.real)
        self._banded, self._transposed = _transposed_loads(kernel)

        longest, fastest = _LONGEST_RUN, self._banded
        strided = [x.strides for x in kernel.accesses if abs(x.strides[-1]) >= lanes]
        across = [strides.index(1) for strides in strided if 1 in strides]
        if kernel.reductions and not self._by_rows:
            longest = _LONGEST_SCAN_RUN if kernel.is_scan else _LONGEST_COLUMN_RUN
        elif self._banded is not None:
            longest = _BANDED_RUN
        elif across and not kernel.swept:
            longest, fastest = _STRIDED_RUN, across[0]
        self.kept = sorted(kernel.kept, key=lambda axis: axis == fastest)

        length = kernel.shape[-1]
        even = least(length, round_up(ceil_div(length, ceil_div(length, longest)), 2 * lanes))
        self._run = longest if self._inner in kernel.launch_axes else even
        #: A constant that is at least the run, for the lengths of arrays.
        self._room = longest if varies(self._run) else self._run
        self.sides = {self._inner: self._run}
        if self._banded is not None:
            self.sides[self._banded] = lanes
        # Two vectors of sums hide the latency of adding.
        folded = 2 * lanes if length >= 8 * lanes else min(lanes, 1 << length.bit_length() - 1)
        self._width = folded if self._by_rows else self._run
        if self._transposed:
            self.out.line('#include "vector.h"')

    def wanted_parts(self) -> int:
        kernel = self.kernel
        if len(kernel.sweeps) != 1 or not kernel.reductions or kernel.is_scan:
            return 1
        chain = kernel.count(kernel.swept) // (self._width if self._by_rows else 1)
        for_threads = least(ENOUGH_ITEMS, kernel.work >> 16) // self.passes(self.kept)
        affordable = _MOST_PARTIAL_RESULTS // kernel.count(kernel.kept)
        wanted = most(for_threads, chain // _LONGEST_CHAIN)
        return most(1, least(wanted, affordable, self.passes(kernel.swept)))

    def write_item(self) -> None:
        out, kernel = self.out, self.kernel
        if not self._by_rows:
            self._start_run()
        for sweep in kernel.sweeps:
            for e in sweep.reductions:
                room = self._width if self._by_rows else self._room
                self.declare_state(e, self._width, out.state(e), room)
            with self.own_steps(kernel.swept):
                if self._by_rows:
                    self._start_run()
                self._sweep_run(sweep)
            if self._by_rows:
                self._merge_lanes(sweep)
        if self._by_rows:
            out.assign(out.step(kernel.last, "0", out.storing), self._leaves(), out.known)
        elif self._banded is not None:
            self._band()
        elif kernel.last.stores:
            self._sweep_run(kernel.last)

    def _merge_lanes(self, sweep: Sweep) -> None:
        out = self.out
        for e in sweep.reductions:
            for level in range(1, self._width.bit_length()):
                half = self._width >> level
                out.merge(e, half, out.parts(e, "lane"), out.parts(e, f"lane + {half}"))

    def _start_run(self) -> None:
        length, run = self.out.count([self._inner]), self._run
        passed = self._inner in self.kernel.launch_axes
        uneven = passed or may_leave_rest(self.kernel.shape[-1], run)
        count = f"min({run}, {length} - start)" if uneven else run
        self.out.line(f"const long start = i{self._inner}, count = {count};")

    def _leaves(self, updated: Sequence[Expr] = ()) -> Names:
        """A row's finished state is in its first lane, but those being `updated` use all."""
        out, kernel = self.out, self.kernel
        leaves = out.operands() | out.states("0" if self._by_rows else "lane")
        for e in updated:
            leaves |= out.parts(e, "lane")
        for e in kernel.arguments:
            if e.payload in self._transposed:
                element = f"band{e.payload}[line][lane]"
                leaves[e] = out.read(element, kernel.loads[e.payload], e.kind)
        return leaves

    def _sweep_run(self, sweep: Sweep) -> None:
        out, width = self.out, self._width
        assignments, leaves = out.step(sweep, "lane", out.storing), self._leaves(sweep.reductions)
        moving = out.moving(self._inner, sweep.reductions)
        if not (self._by_rows and sweep.reductions):
            out.across("count", assignments, leaves, moving, self._index_from("start"))
            return
        known = out.hoist(assignments, leaves, moving)

        def lanes(start: str, count: str) -> None:
            with out.block(C.lanes.format(count)):
                out.line(*self._index_from(start))
                out.assign(assignments, leaves, known)

        with out.block(f"for (long block = 0; block < count / {width}; block++)"):
            lanes(f"start + block * {width}", str(width))
        if may_leave_rest(self.kernel.shape[-1], width):
            lanes(f"start + count / {width} * {width}", f"count % {width}")

    def _index_from(self, start: str) -> list[str]:
        return [f"const long i{self._inner} = {start} + lane;"]

    def _band(self) -> None:
        out, axis, pitch = self.out, self._banded, round_up(self._room, self._lanes)
        assert axis is not None
        out.line(f"const long top = i{axis}, height = LEFT({self.kernel.shape[axis]}, top, LANES);")
        for k in self._transposed:
            strides = self.kernel.loads[k].strides
            corner = f"x{k} + {out.index(strides)}"
            out.line(f"real band{k}[LANES][{pitch}];")
            out.line(f"turn(band{k}[0], {pitch}, {corner}, {strides[-1]}, count, height);")
        with out.block("for (long line = 0; line < height; line++)"):
            out.line(f"const long i{axis} = top + line;")
            self._sweep_run(self.kernel.last)


def _transposed_loads(kernel: KernelIR) -> tuple[int | None, list[int]]:
    """The axis that is taken in bands, and the loads that are contiguous along it."""
    if kernel.swept or kernel.size < _FEWEST_BANDED_POINTS:
        return None, []
    axes = {
        k: load.strides.index(1)
        for k, load in enumerate(kernel.loads)
        if load.dtype == kernel.real and abs(load.strides[-1]) > 1 and 1 in load.strides
    }
    banded = next(iter(axes.values()), None)
    if banded is None or min(kernel.shape[banded], kernel.shape[-1]) < _FEWEST_BANDED_LINES:
        return None, []
    return banded, [k for k, axis in axes.items() if axis == banded]
