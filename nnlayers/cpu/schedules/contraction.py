"""A contraction as C. An item is a register tile, whose cells are vectors along one chosen axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from nnlayers.cpu.kernel import ceil_div
from nnlayers.cpu.machine import instruction_set
from nnlayers.cpu.schedules.base import ENOUGH_ITEMS, C, Schedule
from nnlayers.ir.emit import Emitter
from nnlayers.ir.kernel import Access, KernelIR
from nnlayers.ir.sizes import may_leave_rest
from nnlayers.ir.tile import Budget, Tile, choose_tile, decisive_guards, from_outermost

#: The fewest terms that are worth a part of their own.
LEAST_TERMS = 1 << 15
#: A longer chain of additions would lose digits.
_LONGEST_CHAIN = 1 << 14
_LONGEST_RUN = 256


def arithmetic_cost(kernel: KernelIR, lane: int) -> float:
    """The number of vector operations, if the vectors lie along the axis `lane`."""
    masks = sum(bool(guard.strides[lane]) for guard in kernel.guards)
    operations = sum(bool(e.args) for e in kernel.nodes)
    merging = 2 * instruction_set().lanes(kernel.real) * kernel.count(kernel.kept)
    cost = kernel.size * _vectors_per_point(kernel, lane) * (operations + 3 * masks)
    return cost + merging if lane in kernel.swept else cost


def access_cost(kernel: KernelIR, lane: int, access: Access) -> float:
    visits = kernel.size if kernel.is_swept(access.strides) else kernel.count(kernel.kept)
    step = abs(access.strides[lane])
    return visits * (_vectors_per_point(kernel, lane) * (1 + step) if step <= 2 else 2)


def _vectors_per_point(kernel: KernelIR, lane: int) -> float:
    return ceil_div(kernel.shape[lane], instruction_set().lanes(kernel.real)) / kernel.shape[lane]


class ContractionSchedule(Schedule):
    flags = ("-ffp-contract=fast",)
    qualifier = "restrict "

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.out = Emitter(kernel, C)
        machine = instruction_set()

        def cost(lane: int) -> float:
            accesses = sum(access_cost(kernel, lane, x) for x in kernel.accesses)
            return arithmetic_cost(kernel, lane) + accesses

        self._lane = lane = min(reversed(range(len(kernel.shape))), key=cost)
        tested = {axis for g in kernel.guards for axis, step in enumerate(g.strides) if step}
        budget = Budget(machine.registers // 4, machine.registers, operations=256)
        tile = choose_tile(kernel, tested | {lane}, budget)
        self._tile = Tile(self.out, tile)

        # One vector a cell stays in a register while the reduction runs.
        width = machine.lanes(kernel.real)
        short = lane in kernel.kept or len(kernel.swept) > 1 or max(tile) > 1
        longest = (width if short else 2 * width) if kernel.swept else _LONGEST_RUN
        self._run = min(longest, kernel.shape[lane])
        if kernel.swept:  # It is the length of the states.
            self._run = int(self._run)
        self.sides = dict(enumerate(tile)) | {lane: self._run}
        # The lanes' blocks change slowest, so that one block's data stays in the cache.
        self.kept = sorted(kernel.kept, key=lambda axis: (axis != lane) == bool(kernel.swept))

    def wanted_parts(self) -> int:
        kernel = self.kernel
        chain = kernel.count(kernel.swept) // (self._run if self._lane in kernel.swept else 1)
        for_threads = min(ENOUGH_ITEMS, kernel.size // LEAST_TERMS) // self.passes(self.kept)
        return max(1, min(max(for_threads, chain // _LONGEST_CHAIN), self.passes(kernel.swept)))

    def write_item(self) -> None:
        out, tile = self.out, self._tile
        for e, name in tile.states:
            self.declare_state(e, self._run, name)
        if tile.states:
            self._reduce()
        if self._lane in self.kernel.kept:
            self._over_lanes(lambda: tile.store("lane"))
            return
        for e, name in tile.states:
            with out.block(f"for (int other = 1; other < {self._run}; other++)"):
                out.merge(e, 1, out.parts(e, "0", name), out.parts(e, "other", name))
        tile.store("0")

    def _reduce(self) -> None:
        out, kernel, sides = self.out, self.kernel, self.sides
        order = sorted(from_outermost(kernel), key=lambda axis: axis == self._lane)
        # Parts share out the outer axes. They need many more passes than parts, to be even.
        enough = 8 * kernel.parts if kernel.parts > 1 else 0
        cut = next((n for n in range(len(order)) if self.passes(order[:n]) >= enough), len(order))
        # A guard that is the same for the whole tile and all lanes skips their work.
        uniform = [
            guard
            for guard in decisive_guards(kernel)
            if all(sides[axis] == 1 for axis, step in enumerate(guard.strides) if step)
        ]
        untested = list(uniform)

        def skip_unless_inside(inner: Sequence[int]) -> None:
            ready = [guard for guard in untested if not any(guard.strides[a] for a in inner)]
            untested[:] = [guard for guard in untested if guard not in ready]
            if ready:
                out.line(f"if (!({self._tile.test(ready)})) continue;")

        with ExitStack() as loops:
            loops.enter_context(self.own_steps(order[:cut]))
            skip_unless_inside(order[cut:])
            for depth, a in enumerate(order[cut:], cut + 1):
                head = f"for (long i{a} = 0; i{a} < {kernel.shape[a]}; i{a} += {sides[a]})"
                loops.enter_context(out.block(head))
                skip_unless_inside(order[depth:])
            self._over_lanes(lambda: self._tile.step("lane", uniform))

    def _over_lanes(self, write: Callable[[], None]) -> None:
        out, index = self.out, f"i{self._lane}"
        length = self.kernel.shape[self._lane]
        cases = {"": self._run}
        if may_leave_rest(length, self._run):
            rest = length % self._run
            cases = {f"if ({index} < {length - rest})": self._run, "else": rest}
        for case, count in cases.items():
            head = f"for (long lane = 0, first = {index}; lane < {count}; lane++)"
            with out.block(case), out.block(f"INDEPENDENT ROLLED {head}"):
                out.line(f"const long {index} = first + lane;")
                write()
