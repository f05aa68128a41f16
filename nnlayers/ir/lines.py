"""Streams in which each element follows from the one before it in time, and from no neighbour.

Such a line of elements can stay in one thread's registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnlayers.ir.affine import Affine
from nnlayers.ir.expression import Kind
from nnlayers.ir.nest import Nest, Read, Shape
from nnlayers.ir.recurrence import Recurrence
from nnlayers.ir.stream import state_variables


class Lines(NamedTuple):
    """A stream's nests, typed, and with one variable for each axis of the states."""

    states: list[list[Nest]]
    sums: list[Nest]

    @property
    def nests(self) -> list[Nest]:
        return [*(nest for nests in self.states for nest in nests), *self.sums]


def as_lines(
    states: Sequence[Recurrence], sums: Sequence[Nest], kinds: Sequence[Kind]
) -> Lines | None:
    """None if a nest has a loop of its own, or reads a state elsewhere than here or a step back."""
    shape = states[0].shape
    gathers = [[_gather_on_axes(nest, shape) for nest in x.gathers(kinds)] for x in states]
    totals = [_on_axes(n.typed(kinds), state_variables(n, states) or [], shape) for n in sums]
    lines = Lines([list(filter(None, nests)) for nests in gathers], list(filter(None, totals)))
    if len(lines.nests) < sum(map(len, gathers)) + len(totals):
        return None
    for state, own in zip(states, lines.states, strict=True):
        for nest in lines.nests:
            lags = {lag_of(read, state) for read in nest.reads if read.operand == state.state}
            if not lags <= ({1} if nest in own else {0, 1}):
                return None
    return lines


def lag_of(read: Read, state: Recurrence) -> int | None:
    """How many steps back `read` lies on the line that reads it, or None if it lies on another."""
    gaps = [(at - Affine.variable(a)).span(state.shape) for a, at in enumerate(read.subscripts)]
    low, high = gaps.pop(state.time)
    if low != high or any(gap != (0, 0) for gap in gaps):
        return None
    return int(low if state.reverse else -low)


def _gather_on_axes(nest: Nest, shape: Shape) -> Nest | None:
    if any(len(at.terms) > 1 for at in nest.target):
        return None
    return _on_axes(nest, [at.variables[0] if at.terms else None for at in nest.target], shape)


def _on_axes(nest: Nest, variables: Sequence[int | None], shape: Shape) -> Nest | None:
    others = [v for v in range(len(nest.extents)) if v not in variables]
    if not variables or nest.count(others) > 1:
        return None
    moved = {v: Affine.variable(axis) for axis, v in enumerate(variables) if v is not None}
    return nest.in_terms_of(shape, moved | dict.fromkeys(others, Affine()))


def axes_of(subscripts: Iterable[Affine]) -> list[int]:
    return sorted({axis for at in subscripts for axis in at.variables})


def sharing_sides(limits: Shape, points: int, arrays: Sequence[Sequence[int]]) -> list[int]:
    """Powers of two, of which each is under twice its limit and the product is at most `points`.

    Each of `arrays` lists the axes along which it moves. The sides are those of the tile whose
    points touch the fewest of their elements.
    """
    sides = [1] * len(limits)

    def touched(doubled: int) -> int:
        return sum(math.prod(sides[a] << (a == doubled) for a in axes) for axes in arrays)

    while 2 * math.prod(sides) <= points:
        growing = [axis for axis in reversed(range(len(sides))) if sides[axis] < limits[axis]]
        if not growing:
            break
        sides[min(growing, key=touched)] *= 2
    return sides
