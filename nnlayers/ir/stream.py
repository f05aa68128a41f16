"""Sums over the states of recurrences, made tile by tile so that no state is stored whole.

A tile's states live in rings of a few steps, and a chunk of time is summed before the next begins.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nnlayers.ir.affine import Affine
from nnlayers.ir.nest import Nest, Shape
from nnlayers.ir.recurrence import Recurrence, copying

_SHORTEST_RING = 16


def plain_variables(at: Sequence[Affine], nest: Nest, shape: Shape, time: int) -> list[int] | None:
    """The variable that runs over each axis of `shape`, if `at` is that, but for a lag in time."""
    variables = list(dict.fromkeys(v for subscript in at for v in subscript.variables))
    unmoved = tuple(x + -x.offset if axis == time else x for axis, x in enumerate(at))
    plain = unmoved == tuple(map(Affine.variable, variables))
    return variables if plain and tuple(nest.extents[v] for v in variables) == shape else None


def state_variables(nest: Nest, states: Sequence[Recurrence]) -> list[int] | None:
    """The variable that runs over each axis of the states, from a plain read of one."""
    shape, time = states[0].shape, states[0].time
    reads = (read for read in nest.reads if any(read.operand == x.state for x in states))
    found = (plain_variables(read.subscripts, nest, shape, time) for read in reads)
    return next(filter(None, found), None)


def ring_length(states: Sequence[Recurrence]) -> int:
    """A power of two, of which a chunk and the steps that it reads on both sides fit."""
    return max(_SHORTEST_RING, 1 << (4 * max(state.lag for state in states) - 1).bit_length())


@dataclass(frozen=True, eq=False)
class Stream:
    """The outputs of `sums`, which read `states`. One kernel works on tiles with these `sides`.

    A second state runs the other way, and may read the first, as its gradient does. Without
    `sums`, the one state is the output, and a tile holds all of time.
    """

    states: tuple[Recurrence, ...]
    sums: tuple[Nest, ...]
    sides: Shape

    def _identity(self) -> tuple[Any, ...]:
        return (self.states, self.sums, self.sides)

    @staticmethod
    def tiled(states: Sequence[Recurrence], sums: Sequence[Nest], points: int) -> Stream:
        """With tiles of at most `points` in each step, unless coupled axes have more."""
        first = states[0]
        sides = [1] * len(first.shape)
        for axis in (axis for state in states for axis in state.coupled):
            sides[axis] = first.shape[axis]
        places = [(nest, state_variables(nest, states) or ()) for nest in sums]
        summed = {a for nest, at in places for a, v in enumerate(at) if v not in nest.kept}
        # The axes that are summed over share the room first, since each tile leaves a partial sum.
        for axes, longest in ((summed, math.isqrt(points)), (first.across, points)):
            for axis in sorted(set(axes) - {first.time}, reverse=True):
                room = points // (math.prod(sides) // sides[axis])
                sides[axis] = max(sides[axis], min(first.shape[axis], room, longest))
        chunk = ring_length(states) - 2 * max(state.lag for state in states)
        sides[first.time] = chunk if sums else first.shape[first.time]
        return Stream(tuple(states), tuple(sums), tuple(sides))

    def with_sizes(self, change: Callable[[int], int]) -> Stream:
        """As `Nest.with_sizes`. A tile's sides stay, since they are the lengths of arrays."""
        states = (
            replace(x, nests=tuple(n.with_sizes(change) for n in x.nests)) for x in self.states
        )
        sides = (
            change(n) if a == self.time and not self.sums else n for a, n in enumerate(self.sides)
        )
        return Stream(tuple(states), tuple(n.with_sizes(change) for n in self.sums), tuple(sides))

    @property
    def nests(self) -> list[Nest]:
        return [*(nest for state in self.states for nest in state.nests), *self.sums]

    @property
    def shape(self) -> Shape:
        return self.states[0].shape

    @property
    def time(self) -> int:
        return self.states[0].time

    @property
    def across(self) -> list[int]:
        return self.states[0].across

    @cached_property
    def counts(self) -> Shape:
        """How many tiles, or chunks of time, lie along each axis."""
        return tuple(-(-n // side) for n, side in zip(self.shape, self.sides, strict=True))

    @property
    def tiles(self) -> int:
        return math.prod(self.counts[axis] for axis in self.across)

    @property
    def points(self) -> int:
        """How many elements a tile has in each step."""
        return math.prod(self.sides[axis] for axis in self.across)

    @property
    def work(self) -> int:
        return sum(state.work for state in self.states) + sum(nest.size for nest in self.sums)

    def variables(self, nest: Nest) -> list[int]:
        found = state_variables(nest, self.states)
        assert found is not None
        return found

    def cut(self, nest: Nest) -> list[int]:
        """The axes that one of `sums` reduces, and along which there are several tiles."""
        variables = self.variables(nest)
        return [a for a in self.across if self.counts[a] > 1 and variables[a] not in nest.kept]

    def partial_shape(self, nest: Nest) -> Shape:
        """What the kernel stores for one of `sums`: for each tile, a value for each kept point."""
        return (*(self.counts[a] for a in self.cut(nest)), *(nest.extents[v] for v in nest.kept))

    def finishing(self, nest: Nest) -> Nest:
        """The nest that adds up those values into the output."""
        shape, first = self.partial_shape(nest), len(self.cut(nest))
        moved = {v: Affine.variable(first + i) for i, v in enumerate(nest.kept)}
        target = tuple(subscript.substitute(moved) for subscript in nest.target)
        return replace(copying(shape), shape=nest.shape, target=target)
