"""Iteration domains: splitting two so that they agree, and merging axes again afterwards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnlayers.graph.spec import Shape
from nnlayers.ir.kernel import Access, Axis, Position
from nnlayers.ir.symbols import cache_by_sizes


class AxisMap(NamedTuple):
    """For each new axis, the old axis that it is part of and its step there, or None."""

    shape: Shape
    sources: tuple[tuple[int, int] | None, ...]

    def strides(self, old: Shape) -> Shape:
        return tuple(0 if s is None else old[s[0]] * s[1] for s in self.sources)

    def position(self, old: Position) -> Position:
        return old._replace(strides=self.strides(old.strides))

    def access(self, old: Access) -> Access:
        guards = tuple(map(self.position, old.guards))
        return Access(old.array, old.dtype, self.strides(old.strides), old.offset, guards)

    def kinds(self, old: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(Axis.MAP if s is None else old[s[0]] for s in self.sources)


_Part = tuple[int, tuple[int, int], tuple[int, int] | None]


@cache_by_sizes(1024)
def align(a: Shape, a_strides: Shape, b: Shape, b_strides: Shape) -> tuple[AxisMap, AxisMap] | None:
    """One domain, in `a`'s order, on which two dense accesses to a buffer are the same access.

    Where `a` repeats the buffer's elements, `b` must repeat them equally often or not at all.
    Accesses with gaps agree only if they are equal.
    """
    moving_a, moving_b = _dense_axes(a, a_strides), _dense_axes(b, b_strides)
    if moving_a is None or moving_b is None:
        same = AxisMap(a, tuple((axis, 1) for axis in range(len(a))))
        return (same, same) if (a, a_strides) == (b, b_strides) else None
    still_a, still_b = (
        [axis for axis in reversed(range(len(strides))) if not strides[axis]]
        for strides in (a_strides, b_strides)
    )
    parts = _refine(a, moving_a, b, moving_b)
    repeats: list[_Part] | None = [(a[axis], (axis, 1), None) for axis in still_a]
    if still_b:
        repeats = _refine(a, still_a, b, still_b)
    if parts is None or repeats is None:
        return None
    parts = sorted(parts + repeats, key=lambda part: (part[1][0], -part[1][1]))
    shape = tuple(part[0] for part in parts)
    return AxisMap(shape, tuple(p[1] for p in parts)), AxisMap(shape, tuple(p[2] for p in parts))


def _dense_axes(shape: Shape, strides: Shape) -> list[int] | None:
    """The axes that move, innermost first, if together they cover a range with no gaps."""
    axes = sorted((axis for axis, step in enumerate(strides) if step), key=strides.__getitem__)
    covered = 1
    for axis in axes:
        if strides[axis] != covered:
            return None
        covered *= shape[axis]
    return axes


def _refine(a: Shape, a_axes: list[int], b: Shape, b_axes: list[int]) -> list[_Part] | None:
    if math.prod(a[axis] for axis in a_axes) != math.prod(b[axis] for axis in b_axes):
        return None
    parts: list[_Part] = []
    i = j = 0
    a_step = b_step = 1
    while i < len(a_axes):
        a_left, b_left = a[a_axes[i]] // a_step, b[b_axes[j]] // b_step
        size = min(a_left, b_left)
        if max(a_left, b_left) % size:
            return None
        parts.append((size, (a_axes[i], a_step), (b_axes[j], b_step)))
        i, a_step = (i + 1, 1) if size == a_left else (i, a_step * size)
        j, b_step = (j + 1, 1) if size == b_left else (j, b_step * size)
    return parts


def collapse(
    shape: Shape, order: Iterable[int], operands: Sequence[Access | Position], kinds: Sequence[Axis]
) -> AxisMap:
    """The axes in `order`, without those of size 1, and merged where no access tells them apart."""
    guards = (guard for x in operands if isinstance(x, Access) for guard in x.guards)
    accesses = [x.strides for x in (*operands, *guards)]
    runs: list[tuple[int, int]] = []
    for axis in order:
        if shape[axis] == 1:
            continue
        size = shape[axis]
        if runs:
            outer_size, outer = runs[-1]
            seamless = all(strides[outer] == strides[axis] * size for strides in accesses)
            if seamless and kinds[outer] is kinds[axis]:
                runs.pop()
                size *= outer_size
        runs.append((size, axis))
    return AxisMap(tuple(size for size, _ in runs), tuple((axis, 1) for _, axis in runs))
