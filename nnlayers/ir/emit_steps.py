"""A Stream as C or CUDA. A backend's schedule says how one tile's points share its workers.

In the source, operand 0 is `x0`, the states follow the inputs, and output 0 is `y0`. Along axis 2,
a tile starts at `o2` and has `n2` points, and a state's element is at `p2`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from nnlayers.ir import scalar as s
from nnlayers.ir.affine import Affine, Guard, address
from nnlayers.ir.emit import C_TYPES, Assignment, Language, Names, Writer, literal
from nnlayers.ir.expression import Expr, Kind, argument, arguments_of, kind_of, node, substitute
from nnlayers.ir.kernel import row_major
from nnlayers.ir.nest import Nest, Read
from nnlayers.ir.recurrence import Recurrence
from nnlayers.ir.reducers import REDUCERS, Reducer
from nnlayers.ir.sizes import may_leave_rest
from nnlayers.ir.stream import Stream, ring_length


class Loop(NamedTuple):
    """`name` takes `length` values from `start`, and never more than `most`."""

    name: str
    start: str
    length: str
    most: int

    @staticmethod
    def whole(name: str, extent: int) -> Loop:
        return Loop(name, "0", str(extent), extent)

    @property
    def head(self) -> str:
        name, start, length, _ = self
        return f"for (Index {name} = {start}; {name} < {start} + {length}; {name}++)"


class Term(NamedTuple):
    """A typed nest's value, to be reduced over `loops`."""

    nest: Nest
    #: For each variable, the name of the loop that moves it, and its text.
    variables: Mapping[int, tuple[str, str]]
    loops: list[Loop]

    def text(self, form: Affine) -> str:
        terms = [f"{self.variables[v][1]}{f' * {c}' * (c != 1)}" for v, c in form.terms]
        return "(" + " + ".join(terms + [str(form.offset)] * bool(form.offset or not terms)) + ")"

    def moves(self, form: Affine, loop: Loop | None) -> bool:
        return loop is not None and any(self.variables[v][0] == loop.name for v in form.variables)

    def strided(self, loop: Loop) -> int:
        """How many of its reads jump about in memory along `loop`."""
        nest = self.nest
        places = (address(r.subscripts, row_major(nest.operands[r.operand])) for r in nest.reads)
        steps = (c for at in places for v, c in at.terms if self.variables[v][0] == loop.name)
        return sum(step != 1 for step in steps)


class Reduction(NamedTuple):
    """At each point of `loops`, all `terms` are reduced, and `store` gives a line that keeps it."""

    loops: list[Loop]
    terms: list[Term]
    reducer: Reducer
    kind: Kind
    store: Callable[[str], str]

    @property
    def identity(self) -> str:
        return literal(self.reducer.start([self.kind])[0].payload, self.kind)

    def merging(self, target: str, value: Expr) -> tuple[Assignment, Names]:
        """How `target` takes in `value`, and the name that this needs."""
        total = node("total", (), self.kind)
        (merged,) = self.reducer.merge((total,), (value,))
        return Assignment(f"{target} = {{}};", merged), {total: target}


class StepWriter(Writer):
    """Writes the work of the tile numbered `tile`, after the operands' pointers.

    With two states, the first runs once to save its steps before each chunk in `saved`, and
    again, a chunk at a time, beside the second.
    """

    language: Language
    #: What precedes the declaration of an array that a tile's workers share.
    shared = ""

    def __init__(self, stream: Stream, inputs: Sequence[np.dtype[Any]], state: np.dtype[Any]):
        super().__init__()
        self.stream = stream
        self.dtypes = [*inputs, *[state] * len(stream.states)]
        self.kinds = [kind_of(dtype) for dtype in self.dtypes]
        self._rings = [x.state for x in stream.states if stream.sums]
        self._ring = ring_length(stream.states)
        sides = self.padded([stream.sides[axis] for axis in stream.across])
        self._pitches = dict(zip(stream.across, row_major(sides), strict=True))
        self._slice = math.prod(sides)

    def padded(self, sides: list[int]) -> list[int]:
        """The shape in which a ring holds one step of a tile."""
        return sides

    def reduce(self, reduction: Reduction) -> None:
        raise NotImplementedError

    def each(self, count: int) -> AbstractContextManager[None]:
        """A loop in which the workers share the values of `at` below `count`."""
        raise NotImplementedError

    def barrier(self) -> None:
        """Makes each worker wait for what the others have written."""

    @property
    def saved_size(self) -> int:
        """How many elements of `saved` one tile needs."""
        stream = self.stream
        steps = stream.counts[stream.time] * stream.states[0].lag
        return steps * self._slice if len(stream.states) > 1 else 0

    def pointers(self) -> list[tuple[str, str]]:
        """The type and the name of each input and output."""
        inputs, state = self.dtypes[: self.stream.states[0].state], self.dtypes[-1]
        element = self.language.element_type
        outputs = [f"y{k}" for k in range(len(self.stream.sums))] or [f"x{len(inputs)}"]
        return [(f"const {element(dtype)} *", f"x{k}") for k, dtype in enumerate(inputs)] + [
            (f"{element(state)} *", name) for name in outputs
        ]

    def write_tile(self) -> None:
        stream = self.stream
        self.locate_tile()
        if not stream.sums:
            self._locate(stream.time, "0")
            self._advance(stream.states[0])
            return
        for k in self._rings:
            self.line(f"{self.shared}real x{k}[{self._ring * self._slice}];")
        first, last = stream.states[0], stream.states[-1]
        if last is not first:
            with self.chunks(first):
                self._copy_steps(first, "{saved} = {ring};")
                self._advance(first)
        with self.chunks(last):
            if last is not first:
                self._copy_steps(first, "{ring} = {saved};")
            for state in stream.states:
                self._advance(state)
            for k, nest in enumerate(stream.sums):
                self._sum(k, nest)
            self.barrier()

    def locate_tile(self) -> None:
        stream = self.stream
        strides = row_major([stream.counts[axis] for axis in stream.across])
        for axis, stride in zip(stream.across, strides, strict=True):
            self._locate(axis, f"tile / {stride} % {stream.counts[axis]}")

    def _locate(self, axis: int, number: str) -> None:
        n, side = self.stream.shape[axis], self.stream.sides[axis]
        count = (
            f"o{axis} + {side} < {n} ? {side} : {n} - o{axis}" if may_leave_rest(n, side) else side
        )
        self.line(f"const Index o{axis} = ({number}) * {side}, n{axis} = {count};")

    def along(self, axis: int, name: str) -> Loop:
        """A loop over the tile's part of an axis."""
        n, side = self.stream.shape[axis], self.stream.sides[axis]
        return Loop(name, f"o{axis}", f"n{axis}" if may_leave_rest(n, side) else str(side), side)

    @contextmanager
    def chunks(self, state: Recurrence) -> Iterator[None]:
        count = self.stream.counts[state.time]
        with self.block(Loop.whole("turn", count).head):
            self.line(f"const Index chunk = {f'{count - 1} - ' * state.reverse}turn;")
            self._locate(state.time, "chunk")
            yield

    def _copy_steps(self, state: Recurrence, assignment: str) -> None:
        """Copy the steps that precede the chunk, between the ring and `saved`."""
        t, size = state.time, self._slice
        step = f"o{t} + n{t} + at / {size}" if state.reverse else f"o{t} - 1 - at / {size}"
        ring = f"x{state.state}[(({step}) & {self._ring - 1}) * {size} + at % {size}]"
        with self.each(state.lag * size):
            self.line(assignment.format(ring=ring, saved=f"saved[chunk * {state.lag * size} + at]"))
        self.barrier()

    def terms(self, gathers: Sequence[Nest]) -> list[Term]:
        """What a state's nests give for its element at `p0`, `p1` and so on."""
        terms = []
        for nest in gathers:
            variables = {v: (f"r{v}", f"r{v}") for v in nest.reduced}
            for axis, subscript in enumerate(nest.target):
                for v, c in subscript.terms:
                    whole = len(subscript.terms) == 1
                    text = f"p{axis}" if whole else f"(p{axis} / {c} % {nest.extents[v]})"
                    variables[v] = (f"p{axis}", text)
            loops = [Loop.whole(f"r{v}", nest.extents[v]) for v in nest.reduced]
            terms.append(Term(nest, variables, loops))
        return terms

    def storing(self, state: Recurrence) -> Callable[[str], str]:
        at = [f"p{axis}" for axis in range(len(state.shape))]
        return f"{self._element(state.state, at, state.shape)} = {{}};".format

    def step_of(self, state: Recurrence) -> Reduction:
        loops = [self.along(axis, f"p{axis}") for axis in state.across]
        terms, kind = self.terms(state.gathers(self.kinds)), self.kinds[state.state]
        return Reduction(loops, terms, state.reducer, kind, self.storing(state))

    def _advance(self, state: Recurrence) -> None:
        t = state.time
        steps = self.along(t, "step")._replace(start="0")
        with self.block(steps.head):
            self.line(f"const Index p{t} = o{t} + {f'n{t} - 1 - ' * state.reverse}step;")
            self.reduce(self.step_of(state))
            if state.coupled:
                self.barrier()
        if self._rings:
            self.barrier()

    def _sum(self, k: int, nest: Nest) -> None:
        stream, variables = self.stream, self.stream.variables(nest)
        loops = {v: Loop.whole(f"i{v}", n) for v, n in enumerate(nest.extents)}
        loops |= {v: self.along(axis, f"i{v}") for axis, v in enumerate(variables)}
        at = [f"o{a} / {stream.sides[a]}" for a in stream.cut(nest)] + [f"i{v}" for v in nest.kept]
        place = f"y{k}[{flat_index(at, row_major(stream.partial_shape(nest)))}]"
        earlier = "" if variables[stream.time] in nest.kept else f"(turn ? {place} : 0) + "
        typed, names = nest.typed(self.kinds), {v: (x.name, x.name) for v, x in loops.items()}
        terms = [Term(typed, names, [loops[v] for v in nest.reduced])]
        kept, store = [loops[v] for v in nest.kept], f"{place} = {earlier}{{}};".format
        self.reduce(Reduction(kept, terms, REDUCERS["sum"], Kind.FLOAT, store))

    def _element(self, operand: int, at: Sequence[str], shape: Sequence[int]) -> str:
        if operand not in self._rings:
            return f"x{operand}[{flat_index(at, row_major(shape))}]"
        step = f"({at[self.stream.time]} & {self._ring - 1})"
        inside = [f"({at[axis]} - o{axis})" for axis in self._pitches]
        return f"x{operand}[{flat_index([step, *inside], [self._slice, *self._pitches.values()])}]"

    def value(self, term: Term, lane: Loop | None = None) -> tuple[Expr, Names, list[Expr]]:
        """A term, the text of its leaves, and those of them that move along `lane`.

        A subscript that may fall outside its array is clamped, so that no load waits behind a
        branch. Along the lanes the load is masked instead, so that it stays contiguous.
        """
        nest, leaves, moving = term.nest, dict[Expr, str](), list[Expr]()

        def leaf(text: str, kind: Kind, forms: Sequence[Affine]) -> Expr:
            e = argument(len(leaves), kind)
            leaves[e] = text
            moving.extend([e] * any(term.moves(form, lane) for form in forms))
            return e

        def test(guard: Guard) -> str:
            return f"((Count){term.text(guard.value)} < {guard.size})"

        def inside(guards: Sequence[Guard], value: Expr, otherwise: Expr | float) -> Expr:
            tests = [leaf(test(guard), Kind.BOOL, [guard.value]) for guard in guards]
            return (
                s.where(functools.reduce(Expr.__and__, tests), value, otherwise) if tests else value
            )

        def load(read: Read, kind: Kind) -> Expr:
            shape = nest.operands[read.operand]
            guards = nest.checks(read.subscripts, shape)
            masks = [guard for guard in guards if term.moves(guard.value, lane)]
            at = list(map(term.text, read.subscripts))
            for axis, guard in enumerate(map(Guard, read.subscripts, shape)):
                wraps = read.operand in self._rings and axis == self.stream.time
                if guard in guards and guard not in masks and not wraps:
                    at[axis] = f"({test(guard)} ? {at[axis]} : 0)"
            reading = self.language.reads.get(self.dtypes[read.operand].name, "{}")
            text = f"({C_TYPES[kind]}){reading.format(self._element(read.operand, at, shape))}"
            text = f"{' & '.join(map(test, masks))} ? {text} : 0" if masks else text
            return inside(guards, leaf(text, kind, read.subscripts), read.padding)

        operands = {}
        for e in arguments_of(nest.values):
            x = nest.leaves[e.payload]
            operands[e] = (
                load(x, e.kind) if isinstance(x, Read) else leaf(term.text(x), e.kind, [x])
            )
        (value,) = substitute(nest.values, operands)
        return inside(nest.guards, value, nest.reducer.start([value.kind])[0]), leaves, moving

    @contextmanager
    def inside(self, loops: Sequence[Loop]) -> Iterator[None]:
        with ExitStack() as blocks:
            for head in [loop.head for loop in loops] or [""]:
                blocks.enter_context(self.block(head))
            yield


def flat_index(subscripts: Sequence[str], strides: Sequence[int]) -> str:
    pairs = zip(subscripts, strides, strict=True)
    return " + ".join(at if stride == 1 else f"{at} * {stride}" for at, stride in pairs) or "0"
