"""Pattern: kernels over one domain, whatever buffers they are given.

A large graph repeats a few patterns many times, so all that is worked out for one is remembered.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from nnlayers.graph.spec import DType, Shape, order_of
from nnlayers.ir.expression import (
    Expr,
    Trees,
    applied,
    argument,
    arguments_of,
    convert,
    kind_of,
    narrowed,
    substitute,
    walk,
)
from nnlayers.ir.kernel import Access, Axis, KernelIR, Position
from nnlayers.ir.symbols import cache_by_sizes
from nnlayers.plan.domain import AxisMap, collapse

T = TypeVar("T")

remembered = cache_by_sizes(2048)
_made = remembered(operator.call)


def interned(cls: Callable[..., T], *fields: Hashable) -> T:
    """One object for equal fields, so that what is remembered for it is found again."""
    instance: T = _made(cls, *fields)
    return instance


class Member(NamedTuple):
    """One stage's kernel, whose arguments are `reads` and then `positions`."""

    results: Trees
    reads: tuple[Access, ...]
    positions: tuple[Position, ...]
    writes: tuple[Access, ...]
    #: False for a formula that is repeated here, and stored by another group if at all.
    stores: bool = True

    def mapped(self, mapping: AxisMap) -> Member:
        return self._replace(
            reads=tuple(map(mapping.access, self.reads)),
            positions=tuple(map(mapping.position, self.positions)),
            writes=tuple(map(mapping.access, self.writes)),
        )


@dataclass(eq=False)
class Pattern:
    """No axis has size 1, so a single element has shape ()."""

    shape: Shape
    axes: tuple[Axis, ...]
    real: DType
    members: tuple[Member, ...]
    #: Whether the reduce axes are short and innermost, so that a kernel can sweep them twice.
    rowwise: bool = False
    #: Whether it holds a contraction or a scan, whose schedules take nothing else into the sweep.
    sealed: bool = False

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        self.reduced = tuple(kind is not Axis.MAP for kind in self.axes)
        self.reads = [x for member in self.members for x in member.reads]
        self.writes = [x for member in self.members for x in member.writes]

    def mapped(self, mapping: AxisMap) -> Pattern:
        if mapping.sources == tuple((axis, 1) for axis in range(len(self.shape))):
            return self
        members = tuple(member.mapped(mapping) for member in self.members)
        return replace(self, shape=mapping.shape, axes=mapping.kinds(self.axes), members=members)


@remembered
def moved(pattern: Pattern, moves: tuple[tuple[int, int], ...]) -> Pattern:
    """`moves` gives each array's new number, and what is added to its offsets."""

    def move(x: Access) -> Access:
        return x._replace(array=moves[x.array][0], offset=x.offset + moves[x.array][1])

    members = (
        m._replace(reads=tuple(map(move, m.reads)), writes=tuple(map(move, m.writes)))
        for m in pattern.members
    )
    return replace(pattern, members=tuple(members))


@remembered
def resolve(
    pattern: Pattern, turns: Sequence[int], live: Sequence[bool], rounded: Sequence[bool] = ()
) -> tuple[dict[Access, Expr], dict[Position, Expr], dict[Access, Expr]]:
    """The arguments of the loads and positions that the `live` arrays need, and what those get.

    The members run in `turns`. An array that is `rounded` is read as if it had been stored.
    """
    values: dict[Access | Position, Expr] = {}
    outside: list[Access | Position] = []
    stored: dict[Access, Expr] = {}
    for member in map(pattern.members.__getitem__, turns):
        operands = member.reads + member.positions
        for x in operands:
            if x not in values:
                kind = x.kind if isinstance(x, Position) else kind_of(x.dtype)
                values[x] = argument(len(outside), kind)
                outside.append(x)
        results = applied(member.results, [values[x] for x in operands])
        for x, result in zip(member.writes, results, strict=True):
            values[x] = convert(result, kind_of(x.dtype))
            if member.stores and live[x.array]:
                stored[x] = values[x]
            if rounded and rounded[x.array] and x.dtype.itemsize < pattern.real.itemsize:
                values[x] = narrowed(values[x], x.dtype)
    used = {outside[e.payload]: e for e in arguments_of(stored.values())}
    loads = {x: e for x, e in used.items() if isinstance(x, Access)}
    return loads, {x: e for x, e in used.items() if isinstance(x, Position)}, stored


@remembered
def kernel_of(
    pattern: Pattern, turns: Sequence[int], live: Sequence[bool], rounded: Sequence[bool]
) -> tuple[KernelIR, list[tuple[Access, Shape]]]:
    """What `resolve` gives, as one kernel, and where each of its arrays lies, with its shape."""
    loads, positions, stores = resolve(pattern, turns, live, rounded)
    leaves = enumerate([*loads.values(), *positions.values()])
    results = substitute(list(stores.values()), {e: argument(i, e.kind) for i, e in leaves})
    # A reduction may be dead, and then leave a plain map.
    is_map = all(all(x.strides) for x in stores) and all(e.op != "reduce" for e in walk(results))
    axes = (Axis.MAP,) * len(pattern.shape) if is_map else pattern.axes

    # The order in which most bytes lie. Scattered stores cost more than scattered loads.
    votes: Counter[Sequence[int]] = Counter()
    for x, weight in (*((x, 1) for x in loads), *((x, 3) for x in stores)):
        if all(x.strides) and not pattern.sealed:
            votes[order_of(x.strides)] += weight * x.dtype.itemsize
    order = votes.most_common(1)[0][0] if votes else range(len(axes))
    mapping = collapse(pattern.shape, order, [*loads, *positions, *stores], axes)
    if not mapping.shape:
        mapping = AxisMap((1,), (None,))
    shape, axes = mapping.shape, mapping.kinds(axes)
    accesses = [mapping.access(x) for x in (*loads, *stores)]
    own = tuple(x._replace(array=i, offset=0) for i, x in enumerate(accesses))
    operands = own[: len(loads)], tuple(map(mapping.position, positions)), own[len(loads) :]
    # One flat map serves arrays of any length, as in the updates of many parameters.
    launch_axes = (0,) if axes == (Axis.MAP,) and not pattern.sealed else ()
    kernel = interned(KernelIR, shape, axes, pattern.real, *operands, Trees(results), launch_axes)
    return kernel, [
        (x, tuple(n if step else 1 for n, step in zip(shape, x.strides, strict=True)))
        for x in accesses
    ]
