"""Nests that read their own output, one step after another along an axis of time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from nnlayers.ir import scalar as s
from nnlayers.ir.affine import Affine
from nnlayers.ir.expression import (
    Expr,
    Kind,
    apply,
    argument,
    arguments_of,
    constant,
    convert,
    substitute,
    walk,
)
from nnlayers.ir.gather import as_gather
from nnlayers.ir.nest import Nest, Read, Shape
from nnlayers.ir.reducers import Reducer

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Recurrence:
    """An array into which all `nests` reduce, and which they read as their operand `state`.

    They read it only at earlier positions along the axis `time`, or with `reverse` at later ones.
    """

    nests: tuple[Nest, ...]
    state: int
    time: int
    reverse: bool

    def _identity(self) -> tuple[Any, ...]:
        return (self.nests, self.state, self.time, self.reverse)

    @property
    def shape(self) -> Shape:
        return self.nests[0].shape

    @property
    def reducer(self) -> Reducer:
        return self.nests[0].reducer

    @property
    def work(self) -> int:
        """Roughly, the number of operations."""
        return sum(nest.size * len(walk(nest.values)) for nest in self.nests)

    @cached_property
    def _own_reads(self) -> list[tuple[Nest, Read]]:
        return [(nest, r) for nest in self.nests for r in nest.reads if r.operand == self.state]

    def _farthest(self, axis: int) -> int:
        """How far along `axis` a read of the state can lie from the element that it is for."""
        gaps = ((r.subscripts[axis] - n.target[axis]).span(n.extents) for n, r in self._own_reads)
        return max((abs(end) for gap in gaps for end in gap), default=0)

    @cached_property
    def lag(self) -> int:
        """How many steps back it looks."""
        return self._farthest(self.time)

    @property
    def across(self) -> list[int]:
        """The axes besides time."""
        return [axis for axis in range(len(self.shape)) if axis != self.time]

    @cached_property
    def coupled(self) -> list[int]:
        """The axes along which an element depends on its neighbours."""
        return [axis for axis in self.across if self._farthest(axis)]

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def kind(self, kinds: Sequence[Kind]) -> Kind:
        """The kind of its elements, given those of the operands before the state."""
        return max(Kind.INT, *(n.typed([*kinds, Kind.INT]).values[0].kind for n in self.nests))

    def gathers(self, kinds: Sequence[Kind]) -> list[Nest]:
        """Its nests, typed for operands of these kinds, and as gathers."""
        typed = (nest.typed(kinds) for nest in self.nests)
        kind = kinds[self.state]
        return [as_gather(replace(n, values=(convert(n.values[0], kind),))) for n in typed]

    def linear(self, kinds: Sequence[Kind]) -> Linear | None:
        """How each element follows from the one before it, if that is by a gain and an offset."""
        starts = {read.padding for _, read in self._own_reads}
        plain = self.lag == 1 and not self.coupled and self.nests[0].reduction == "sum"
        if not plain or len(starts) != 1 or kinds[self.state] is not Kind.FLOAT:
            return None
        rows = []
        for nest in self.gathers(kinds):
            own = [i for i, x in enumerate(nest.leaves) if _reads_operand(x, self.state)]
            parts = _linear_parts(nest.values[0], {argument(i) for i in own})
            if parts is None:
                return None
            rows.append([None if e is None else replace(nest, values=(e,)) for e in parts])
        columns = ([nest for nest in column if nest] for column in zip(*rows, strict=True))
        return Linear(next(columns), next(columns), next(columns), starts.pop())


class Linear(NamedTuple):
    """`gain * previous + offset`, each the sum of some gathers, from `start` on.

    Where `uses` sum to 0, a selection has dropped the previous value, even if it is NaN.
    """

    gains: list[Nest]
    offsets: list[Nest]
    uses: list[Nest]
    start: float


_Parts = tuple[Expr | None, Expr | None, Expr | None]


def _linear_parts(value: Expr, previous: set[Expr]) -> _Parts | None:
    """The gain, offset and use of `value`, or None in place of one that is always 0."""
    parts: dict[Expr, _Parts] = {}
    for e in walk([value]):
        gains, offsets, uses = zip(*(parts[x] for x in e.args), strict=True) if e.args else [()] * 3
        varying = [i for i, gain in enumerate(gains) if gain is not None]
        if e in previous:
            parts[e] = (constant(1.0), None, constant(1.0))
        elif not varying:
            parts[e] = (None, e, None)
        elif e.op in ("add", "sub"):
            parts[e] = (_sum(e.op, *gains), _sum(e.op, *offsets), _sum("add", *uses))
        elif e.op == "where" and 0 not in varying:
            gain, offset, use = (_selected(e.args[0], *x[1:]) for x in (gains, offsets, uses))
            parts[e] = (gain, offset, use)
        elif (e.op == "mul" and len(varying) == 1) or (e.op in ("div", "neg") and varying == [0]):
            (i,) = varying
            gain, offset = (
                None if x is None else apply(e.op, *e.args[:i], x, *e.args[i + 1 :])
                for x in (gains[i], offsets[i])
            )
            parts[e] = (gain, offset, uses[i])
        else:
            return None
    return parts[value]


def _sum(op: str, a: Expr | None, b: Expr | None) -> Expr | None:
    return a if b is None else apply(op, 0.0 if a is None else a, b)


def _selected(condition: Expr, a: Expr | None, b: Expr | None) -> Expr | None:
    if a is None and b is None:
        return None
    return s.where(condition, 0.0 if a is None else a, 0.0 if b is None else b)


def _reads_operand(leaf: Read | Affine, operand: int) -> bool:
    return isinstance(leaf, Read) and leaf.operand == operand


def copying(shape: Shape, reduction: str = "sum") -> Nest:
    """The nest whose output is its one operand."""
    at = tuple(map(Affine.variable, range(len(shape))))
    return Nest(shape, (shape,), (Read(0, at),), (argument(0, Kind.ANY),), shape, at, reduction)


def with_common_operands(
    calls: Iterable[tuple[Nest, Sequence[T]]], states: Sequence[T]
) -> tuple[list[Nest], list[T]]:
    """Nests, each given with its operands, over one list of operands and then the `states`."""
    pruned = [(*nest.pruned(), operands) for nest, operands in calls]
    shapes = {
        operands[k]: shape
        for nest, used, operands in pruned
        for k, shape in zip(used, nest.operands, strict=True)
    }
    last = dict.fromkeys(states)
    common = [x for x in shapes if x not in last]
    numbers = {x: number for number, x in enumerate([*common, *states])}
    nests = []
    for nest, used, operands in pruned:
        leaves = tuple(
            x._replace(operand=numbers[operands[used[x.operand]]]) if isinstance(x, Read) else x
            for x in nest.leaves
        )
        # Reads that have turned out to be equal become one, and so have one gradient.
        first = {
            e: argument(leaves.index(leaves[e.payload]), e.kind) for e in arguments_of(nest.values)
        }
        all_shapes, values = (
            tuple(shapes.get(x, ()) for x in numbers),
            substitute(nest.values, first),
        )
        nests.append(replace(nest, operands=all_shapes, leaves=leaves, values=values))
    return nests, common
