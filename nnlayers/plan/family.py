"""Families: the plans of one graph at different shapes, which share their kernels.

The first shape is compiled as constants. For a later one, each kernel is compared with those that
the family has seen, and the numbers that differ become launch arguments. A kernel is always
written for the shape at hand, so a poor match costs only speed or a compilation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnlayers import forks
from nnlayers.graph.context import CONTEXT, Mode
from nnlayers.graph.memory import HOST
from nnlayers.ir.expression import Expr, Kind, number, substitute, walk
from nnlayers.ir.kernel import Access, KernelIR, Position
from nnlayers.ir.row_sum import RowSum
from nnlayers.ir.sizes import Size
from nnlayers.ir.stream import Stream
from nnlayers.ir.symbols import Symbol, fails_at_a_sample, of_numbers
from nnlayers.plan.trace import Trace

#: A shape gets constants of its own after this many runs, if they are a quarter of its family's.
_SETTLING_RUNS = 256
#: One pass through a network may make the same call this often.
_REPEATED_CALLS = 64
#: After so many shapes on NumPy, not even the first to be compiled gets constants.
_MANY_SHAPES = 3
_MOST_PATTERNS = _MOST_COUNTS = 256
_ALIGNED = 16


class _Varying(NamedTuple):
    divisor: int


#: A kernel's numbers, with `_Varying` for those that have had several values.
_Pattern = tuple[Hashable, ...]


class Family:
    def __init__(self) -> None:
        #: The shapes that are compiled as constants.
        self.fixed: set[Hashable] = set()
        #: Some of the shapes that have run on NumPy, before any was compiled.
        self.warmed_up: set[Hashable] = set()
        #: The shapes whose job has run more than once.
        self.recurring: set[Hashable] = set()
        self.runs = self.members = 0
        self._runs_of: dict[Hashable, int] = {}
        #: For each kind of kernel, its patterns and the shapes at which each was first seen.
        self.patterns: dict[Hashable, dict[_Pattern, Hashable]] = {}

    def count_run(self, shapes: Hashable) -> int:
        """Returns how often these shapes have run."""
        with _lock:
            self.runs += 1
            runs = self._runs_of[shapes] = self._runs_of.pop(shapes, 0) + 1
            if len(self._runs_of) > _MOST_COUNTS:
                del self._runs_of[next(iter(self._runs_of))]
        return runs

    def note_warm_up(self, shapes: Hashable) -> None:
        if len(self.warmed_up) < _MANY_SHAPES:
            self.warmed_up.add(shapes)


class Member:
    """One shape of a family."""

    def __init__(self, family: Family, shapes: Hashable) -> None:
        self._family, self._shapes = family, shapes
        if not family.fixed and len(family.warmed_up) < _MANY_SHAPES:
            family.fixed.add(shapes)
        self.shares_kernels = shapes not in family.fixed
        self.is_recurring = shapes in family.recurring
        self._owes_tuning = False
        family.members += 1

    def may_tune(self) -> bool:
        allowed = self.is_recurring and not self.shares_kernels
        self._owes_tuning |= not (allowed or self.shares_kernels)
        return allowed

    @property
    def is_outgrown(self) -> bool:
        """Whether its plan should be made again: with constants, or with tuning."""
        if self.shares_kernels:
            return self._shapes in self._family.fixed
        return self._owes_tuning and self._shapes in self._family.recurring

    @property
    def expects_runs(self) -> bool:
        """Whether its plan is likely to run again, and so is worth recording at once."""
        if self.shares_kernels:
            return self._family.runs > 2 * self._family.members
        return not self._owes_tuning

    def count_run(self, is_single_call: bool = False) -> None:
        if not (self.shares_kernels or self._owes_tuning):
            self._family.runs += 1
            return
        runs = self._family.count_run(self._shapes)
        if runs >= _SETTLING_RUNS and 4 * runs >= self._family.runs:
            self._family.fixed.add(self._shapes)
        if self._shapes in self._family.fixed and runs >= _REPEATED_CALLS * is_single_call:
            self._family.recurring.add(self._shapes)

    def pattern(self, kind: Hashable, values: _Pattern) -> _Pattern:
        """The narrowest pattern that covers `values`. A known one is preferred to a new one."""
        with _lock:
            known = self._family.patterns.setdefault(kind, {})
            best = values
            if self.shares_kernels and values not in known:
                # Two layers of one plan are not two shapes of one layer.
                others = [p for p, seen in known.items() if seen != self._shapes or _breadth(p)]
                ready = [pattern for pattern in others if all(map(_admits, pattern, values))]
                # Symbols have told already what varies.
                covered = ready or ([] if _breadth(values) else others)
                widened = (_covering(pattern, values) for pattern in covered)
                best = min(widened, key=_narrowness, default=values)
            if len(known) < _MOST_PATTERNS:
                known.setdefault(best, self._shapes)
            return best


MEMBER: Mode[Member | None] = Mode("member", None)
_lock = forks.lock()


def _covering(pattern: _Pattern, values: _Pattern) -> _Pattern:
    def cover(old: Hashable, new: Hashable) -> Hashable:
        if old == new:
            return old
        both = (x.divisor if isinstance(x, _Varying) else x for x in (old, new))
        return _Varying(math.gcd(_ALIGNED, *(n if isinstance(n, int) else 1 for n in both)))

    return tuple(map(cover, pattern, values))


def _breadth(pattern: _Pattern) -> int:
    return sum(isinstance(x, _Varying) for x in pattern)


def _admits(known: Hashable, value: Hashable) -> bool:
    return known == value or type(known) is _Varying


def _narrowness(pattern: _Pattern) -> tuple[int, int]:
    """Of two that vary in as many places, the less aligned serves more shapes."""
    return _breadth(pattern), sum(x.divisor for x in pattern if isinstance(x, _Varying))


def family_key(trace: Trace) -> Hashable:
    """Equal for one graph at any shapes. Functions count by name, since arguments hold sizes."""
    wired = zip(trace.nodes, trace.wires, strict=True)
    nodes = [(node.name, context, *sources) for node, (_, context, sources) in wired]
    return (trace.job.options, *nodes, *trace.update.names)


def shapes_key(trace: Trace) -> int:
    """The shapes of the graph, and not of the update, which depend on no batch."""
    return hash(tuple([x._data._shape for x in trace.variables]))


def shares_kernels() -> bool:
    """Whether the plan that is being made is for a further shape of a known graph."""
    member = MEMBER.get()
    return member is not None and member.shares_kernels


def takes_shortcut(applies: Callable[..., bool], *sizes: int) -> bool:
    """Whether to use a faster way that `applies` only to some sizes, such as even ones.

    Each such choice doubles a family's recordings. So a device takes the general way for all
    shapes, once one has needed it. The CPU cannot, since the two ways add in different orders.
    """
    if CONTEXT.get().memory is not HOST and fails_at_a_sample(applies, *sizes):
        return False
    return of_numbers(applies)(*sizes)


def varying(kind: Hashable, values: Sequence[Hashable]) -> list[int]:
    """For each number of a kernel of this `kind`, 0 if it stays a constant, or else a divisor."""
    member = MEMBER.get()
    pattern = tuple(_seen_varying(x) if isinstance(x, Symbol) else x for x in values)
    pattern = pattern if member is None else member.pattern((kind, len(values)), pattern)
    return [x.divisor if isinstance(x, _Varying) else 0 for x in pattern]


def _seen_varying(symbol: Symbol) -> _Varying:
    is_whole = isinstance(symbol, int)
    return _Varying(math.gcd(_ALIGNED, symbol.value, *symbol.others) if is_whole else 1)


def generalised(kernel: KernelIR) -> KernelIR:
    """`kernel` with a Size for each extent, stride or offset that varies in its family.

    A constant that varies, such as the count in a mean, becomes a number.
    """
    if MEMBER.get() is None:
        return kernel
    integers = _integers_of(functools.partial(_with_integers, kernel))
    constants = [e for e in kernel.nodes if e.op == "constant" and e.kind is not Kind.BOOL]
    kind = (kernel.axes, _layout(integers), tuple(e.op for e in kernel.nodes), len(kernel.loads))
    payloads = (e.payload if isinstance(e.payload, Symbol) else repr(e.payload) for e in constants)
    divisors = varying(kind, [*integers, *payloads])
    if not any(divisors):
        return kernel
    remaining = iter(divisors)
    kernel = _with_integers(kernel, lambda n: Size(n, d) if (d := next(remaining)) else n)
    passed: dict[Expr, Expr] = {e: number(e.payload, e.kind) for e in constants if next(remaining)}
    return replace(kernel, results=substitute(kernel.results, passed))


def generalised_stream(stream: Stream) -> Stream:
    """`stream` with a Size for each extent or offset that varies in its family."""
    integers = _integers_of(stream.with_sizes)
    kind = (_layout(integers), *(e.op for nest in stream.nests for e in walk(nest.values)))
    divisors = iter(varying(kind, integers))
    return stream.with_sizes(lambda n: Size(n, d) if (d := next(divisors)) else n)


def with_round_tiles(stream: Stream) -> Stream:
    """A stored state's `stream`, with one of a few lengths for each side that varies in its family.

    A side is a constant of the kernel. One that holds its whole axis still does.
    """
    kind = ("tiles", stream.time, *(e.op for nest in stream.nests for e in walk(nest.values)))
    sides, across = list(stream.sides), stream.across
    for axis, divisor in zip(across, varying(kind, [sides[a] for a in across]), strict=True):
        if divisor:
            sides[axis] = _round_side(sides[axis], is_whole=sides[axis] >= stream.shape[axis])
    return replace(stream, sides=tuple(sides))


def _round_side(side: int, is_whole: bool) -> int:
    """It stays between the same powers of two below 8, by which the CPU orders its additions."""
    if not is_whole:
        return 1 << side.bit_length() - 1
    return (1 << side.bit_length()) - 1 if side < 8 else 1 << (side - 1).bit_length()


def generalised_row_sum(total: RowSum) -> RowSum:
    """`total` with a Size for each extent, stride or offset that varies in its family."""
    integers = _integers_of(total.with_sizes)
    divisors = iter(varying((_layout(integers), total.column, total.value), integers))
    return total.with_sizes(lambda n: Size(n, d) if (d := next(divisors)) else n)


def _integers_of(with_integers: Callable[[Callable[[int], int]], object]) -> list[int]:
    integers: list[int] = []

    def note(n: int) -> int:
        integers.append(n)
        return n

    with_integers(note)
    return integers


def _layout(integers: Sequence[int]) -> tuple[int, ...]:
    """Schedules treat 0 and 1 apart, and those say how the operands lie."""
    return tuple(2 if n > 1 else -2 if n < -1 else int(n) for n in integers)


def _with_integers(kernel: KernelIR, change: Callable[[int], int]) -> KernelIR:
    def position(x: Position) -> Position:
        limit = None if x.limit is None else change(x.limit)
        return x._replace(
            strides=tuple(map(change, x.strides)), offset=change(x.offset), limit=limit
        )

    def access(x: Access) -> Access:
        strides, guards = tuple(map(change, x.strides)), tuple(map(position, x.guards))
        return x._replace(strides=strides, offset=change(x.offset), guards=guards)

    return replace(
        kernel,
        shape=tuple(map(change, kernel.shape)),
        loads=tuple(map(access, kernel.loads)),
        positions=tuple(map(position, kernel.positions)),
        stores=tuple(map(access, kernel.stores)),
    )
