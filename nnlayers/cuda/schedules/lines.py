"""Recurrences along independent lines, whose states stay in registers.

A chunk of time is unrolled, so its nests share what they have in common, such as an exponential.
Its inputs are staged in shared memory, and those of the next chunk are loaded while it computes.
Threads leave their parts of each sum in shared memory, and add them up when the chunk has ended.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnlayers.cuda.schedules.line_tiles import LineTiles, sources_of
from nnlayers.cuda.schedules.staging import Point, StagedInputs, along, moved, named, reordered
from nnlayers.ir import scalar as s
from nnlayers.ir.affine import Affine, Guard
from nnlayers.ir.emit import Names
from nnlayers.ir.emit_steps import flat_index
from nnlayers.ir.expression import Expr, Kind, apply, argument, arguments_of, node, substitute, walk
from nnlayers.ir.kernel import row_major
from nnlayers.ir.lines import lag_of
from nnlayers.ir.nest import Nest, Read
from nnlayers.ir.recurrence import Recurrence
from nnlayers.ir.reducers import State
from nnlayers.ir.sizes import may_leave_rest

#: Parts of sums are stored so many at a time, since no load from shared memory overtakes a store.
_HELD_PARTS = 16


class CudaLines(StagedInputs):
    # Or the compiler would save registers by making each step wait for the one before.
    resident_blocks = 1

    def __init__(self, tiles: LineTiles, inputs: Sequence[np.dtype[Any]], state: np.dtype[Any]):
        super().__init__(tiles, inputs, state)
        self._leaves: dict[tuple[str, Kind], Expr] = {}
        self._texts: Names = {}
        #: The names that hold in the present chunk, and the states' elements that it has so far.
        self._known: Names = {}
        self._elements: dict[tuple[int, Point], Expr] = {}

    @property
    def saved_size(self) -> int:
        stream = self.stream
        return stream.counts[self.time] * stream.points if len(stream.states) > 1 else 0

    def write_tile(self) -> None:
        self.locate_tile()
        self._declare()
        states, lines = self.stream.states, self.tiles.lines
        saved = [
            f"saved[({{}}) * {self.stream.points} + {i * self.threads} + threadIdx.x]"
            for i in range(len(self.lanes))
        ]
        if len(states) > 1:
            with self._staged_chunks(states[0], lines.states[0], []):
                for place, lane in zip(saved, self.lanes, strict=True):
                    self.line(f"{place.format('chunk')} = {self._carried(states[0], lane)};")
                self._advance_lines(0, [])
                self.barrier()
        with self._staged_chunks(states[-1], lines.nests, saved if len(states) > 1 else []):
            if len(states) > 1:
                self._advance_lines(0, [])
            self._advance_lines(len(states) - 1, lines.sums)
            self.barrier()
            for k, nest in enumerate(lines.sums):
                if self.time in nest.kept:
                    self._add_up(k)
        for k, nest in enumerate(lines.sums):
            if self.time not in nest.kept:
                for lane in self._kept_lanes(nest):
                    self.line(f"{self._part(k, lane)} = {named(f'total{k}', lane)};")
                self.barrier()
                self._add_up(k)

    def _declare(self) -> None:
        tiles = self.tiles
        self.declare_inputs()
        for state in self.stream.states:
            self.line(*(f"real {self._carried(state, lane)} = 0;" for lane in self.lanes))
        for k, nest in enumerate(tiles.lines.sums):
            _, summed, pitch = tiles.exchange(nest)
            self.line(f"__shared__ __align__(16) real parts{k}[{summed.size * pitch}];")
            if self.time not in nest.kept:
                self.line(*(f"real {named(f'total{k}', x)} = 0;" for x in self._kept_lanes(nest)))

    @contextmanager
    def _staged_chunks(
        self, state: Recurrence, nests: Sequence[Nest], saved: Sequence[str]
    ) -> Iterator[None]:
        """A loop over the chunks, which must reach a barrier after their last read of an input."""
        sources = [x for x in sources_of(nests, self.stream) if x in self.tiles.staged]
        count, first = self.stream.counts[self.time], self.stream.states[0]

        def fetch(chunk: str) -> None:
            self.fetch(sources, chunk)
            self.line(*(f"restart[{i}] = {place.format(chunk)};" for i, place in enumerate(saved)))

        if saved:
            self.line(f"real restart[{len(saved)}];")
        fetch(str(count - 1) if state.reverse else "0")
        with self.chunks(state):
            self.stage(sources)
            for i, lane in enumerate(self.lanes if saved else []):
                self.line(f"{self._carried(first, lane)} = restart[{i}];")
            # After the barrier, the compiler would move these loads down to the chunk's end.
            with self.block(f"if (turn + 1 < {count})"):
                fetch("chunk - 1" if state.reverse else "chunk + 1")
            self.barrier()
            self.line(f"const Index b{self.time} = o{self.time};")
            self._known, self._elements = {}, {}
            yield
            self._carry(state)

    def _advance_lines(self, number: int, sums: Sequence[Nest]) -> None:
        """One state's steps in this chunk, each with its terms of the `sums`."""
        state, nests = self.stream.states[number], self.tiles.lines.states[number]
        totals, parts = dict[str, Expr](), dict[str, Expr]()
        steps = range(self.tiles.steps)[:: -1 if state.reverse else 1]
        for step in steps:
            points = [self.at(lane, step) for lane in self.lanes]
            for point in points:
                terms: list[State] = [(self._value(nest, point),) for nest in nests]
                (value,) = functools.reduce(state.reducer.merge, terms)
                name = self._name(value if number else _uncontracted(value))
                self._elements[state.state, point] = self._leaf(name, Kind.FLOAT)
            for k, nest in enumerate(sums):
                self._add_terms(k, nest, points, parts if self.time in nest.kept else totals)
            if len(parts) >= _HELD_PARTS or step == steps[-1]:
                self.line(*(f"{place} = {self._name(value)};" for place, value in parts.items()))
                parts.clear()
        self.line(*(f"{total} += {self._name(value)};" for total, value in totals.items()))

    def _carry(self, state: Recurrence) -> None:
        last = 0 if state.reverse else self.tiles.steps - 1
        for lane in self.lanes:
            value = self._elements[state.state, self.at(lane, last)]
            self.line(f"{self._carried(state, lane)} = {self._name(value)};")

    def _add_terms(self, k: int, nest: Nest, points: list[Point], parts: dict[str, Expr]) -> None:
        """Add one step's terms to the thread's `parts` of a sum, which go by their places."""
        shape = self.stream.shape
        exists = [Guard(Affine.variable(a), shape[a]) for a in nest.reduced if self._is_ragged(a)]
        for point in points:
            lane = along(nest.kept, point)
            place = self._part(k, lane) if self.time in nest.kept else named(f"total{k}", lane)
            term = self._where(exists, point, self._value(nest, point), 0.0)
            total = parts[place] + term if place in parts else term
            parts[place] = self._leaf(self._name(total), Kind.FLOAT)

    def _part(self, k: int, point: Point) -> str:
        box, summed, pitch = self.tiles.exchange(self.tiles.lines.sums[k])
        rows = [f"t{a} / {self.tiles.lanes[a]}" for a in summed.axes]
        row = flat_index(rows, [n * pitch for n in row_major(summed.sides)])
        return f"parts{k}[{row} + {self.place(box, point)}]"

    def _add_up(self, k: int) -> None:
        stream, nest, on_axes = self.stream, self.stream.sums[k], self.tiles.lines.sums[k]
        (box, summed, pitch), variables = self.tiles.exchange(on_axes), stream.variables(nest)
        at = [f"o{a} / {stream.sides[a]}" for a in stream.cut(nest)]
        at += [f"p{variables.index(v)}" if v in variables else "0" for v in nest.kept]
        exists = [f"p{a} < {stream.shape[a]}" for a in on_axes.kept if self._is_ragged(a)]
        starts = {a: f"o{a}" if a in on_axes.kept else "0" for a in box.axes}
        # Neighbouring threads store neighbouring elements.
        order = {a: variables[a] if a in on_axes.kept else -1 for a in box.axes}
        with self.shared_out(reordered(box, order), starts):
            first = flat_index([f"q{a}" for a in box.axes], row_major(box.sides))
            self.line(f"real total = parts{k}[{first}];")
            with self.block(f"#pragma unroll\nfor (int row = 1; row < {summed.size}; row++)"):
                self.line(f"total += parts{k}[row * {pitch} + {first}];")
            place = flat_index(at, row_major(stream.partial_shape(nest)))
            self.line(f"if ({' && '.join(exists) or 'true'}) y{k}[{place}] = total;")

    def _value(self, nest: Nest, point: Point) -> Expr:
        operands = {}
        for e in arguments_of(nest.values):
            x = nest.leaves[e.payload]
            if isinstance(x, Affine):
                operands[e] = self._leaf(moved(x, point).text("b"), e.kind)
            elif x.operand < self.stream.states[0].state:
                operands[e] = self._leaf(self.input(x, e.kind, point), e.kind)
            else:
                guards = nest.checks(x.subscripts, self.stream.shape)
                operands[e] = self._where(
                    self._open(guards, point), point, self._state(x, point), x.padding
                )
        value = _uncontracted(substitute(nest.values, operands)[0])
        nothing = nest.reducer.start([value.kind])[0]
        return self._where(self._open(nest.guards, point), point, value, nothing)

    def _state(self, read: Read, point: Point) -> Expr:
        state = next(x for x in self.stream.states if x.state == read.operand)
        step = point[self.time] + (lag_of(read, state) or 0) * (1 if state.reverse else -1)
        if 0 <= step < self.tiles.steps:
            return self._elements[state.state, self.at(point, step)]
        return self._leaf(self._carried(state, self.at(point, 0)), Kind.FLOAT)

    def _open(self, guards: Sequence[Guard], point: Point) -> list[Guard]:
        """Those of `guards` that may fail where `point` exists, in some thread and chunk."""
        lanes = self.at(tuple(self.tiles.lanes), self.tiles.steps)
        extents = [
            int(n) - point[a] if self._is_ragged(a) else int(n) - lanes[a] + 1
            for a, n in enumerate(self.stream.shape)
        ]
        here = (Guard(moved(guard.value, point), guard.size) for guard in guards)
        return [g for g, at in zip(guards, here, strict=True) if not at.always_holds(extents)]

    def _where(
        self, guards: Sequence[Guard], point: Point, value: Expr, otherwise: Expr | float
    ) -> Expr:
        for form, size in guards:
            test = f"((Count){moved(form, point).text('b')} < {size})"
            value = s.where(self._leaf(test, Kind.BOOL), value, otherwise)
        return value

    def _is_ragged(self, axis: int) -> bool:
        return may_leave_rest(self.stream.shape[axis], self.stream.sides[axis])

    def _leaf(self, text: str, kind: Kind) -> Expr:
        e = self._leaves.setdefault((text, kind), argument(len(self._leaves), kind))
        self._texts[e] = text
        return e

    def _name(self, value: Expr) -> str:
        self.compute([value], self._texts, self._known)
        return self._known[value]

    def _kept_lanes(self, nest: Nest) -> list[Point]:
        return list(dict.fromkeys(along(nest.kept, lane) for lane in self.lanes))

    @staticmethod
    def _carried(state: Recurrence, lane: Point) -> str:
        """The variable that holds a line's last element before the chunk."""
        return named(f"last{state.state}", lane)


def _uncontracted(value: Expr) -> Expr:
    """`value` with no product that the compiler could fuse into an addition, or might not.

    A state that is computed again must have the same bits.
    """
    new: dict[Expr, Expr] = {}
    for e in walk([value]):
        args = [new[x] for x in e.args]
        if e.op in ("add", "sub") and e.kind is Kind.FLOAT:
            args = [apply("rounded_mul", *x.args) if x.op == "mul" else x for x in args]
        new[e] = node(e.op, tuple(args), e.kind, e.payload) if args else e
    return new[value]
