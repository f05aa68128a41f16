"""KernelIR: the one form of formulas, reductions, scans, nests and epilogues."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnlayers.ir.expression import Expr, Kind, argument, walk
from nnlayers.ir.symbols import least


class Axis(enum.Enum):
    MAP = enum.auto()
    REDUCE = enum.auto()
    SCAN = enum.auto()


class Position(NamedTuple):
    """An integer that needs no memory: `offset` plus the strided sum of a point's indices.

    With a `limit` it is a guard: the truth of `0 <= position < limit`.
    """

    strides: tuple[int, ...]
    offset: int = 0
    limit: int | None = None

    @property
    def kind(self) -> Kind:
        return Kind.INT if self.limit is None else Kind.BOOL


class Access(NamedTuple):
    """One element of an array at each point. Strides count elements, and may be 0 or negative."""

    array: int
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    offset: int = 0
    #: Where one of these fails, a load gives 0 and a store is left out.
    guards: tuple[Position, ...] = ()
    #: A power of two that divides the address of the element at `offset`.
    alignment: int = 1
    #: In a split reduction, the step from one part's results to the next one's.
    part_stride: int = 0


class Sweep(NamedTuple):
    """One pass over the reduce or scan axes."""

    reductions: list[Expr]
    stores: list[int]


@dataclass(frozen=True, eq=False)
class KernelIR:
    """`stores[k] = results[k]` at every point of `shape`, whose last axis is the innermost.

    `argument(i)` is `loads[i]`, and the arguments after those are `positions`. A store that does
    not move along the reduce axes is made once. Values that do move may use a reduction's result,
    as in softmax, unless the kernel is a contraction.

    A store may overwrite a load of the same strides, so read a point before writing it. Arrays
    overlap in no other way. No axis is empty.
    """

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    #: The type of the arithmetic.
    real: np.dtype[Any]
    loads: tuple[Access, ...]
    positions: tuple[Position, ...]
    stores: tuple[Access, ...]
    results: tuple[Expr, ...]
    #: The map axes whose extent is passed at launch, so that other sizes can share the code.
    launch_axes: tuple[int, ...] = ()
    #: How many parts share the reduce axes of a split reduction, or the rows of `tallies`.
    parts: int = 1

    def _identity(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @cached_property
    def kept(self) -> list[int]:
        return [axis for axis, kind in enumerate(self.axes) if kind is Axis.MAP]

    @cached_property
    def swept(self) -> list[int]:
        """The reduce or scan axes."""
        return [axis for axis, kind in enumerate(self.axes) if kind is not Axis.MAP]

    @property
    def is_scan(self) -> bool:
        return Axis.SCAN in self.axes

    def is_swept(self, strides: Sequence[int]) -> bool:
        return any(strides[axis] for axis in self.swept)

    def operand(self, leaf: Expr) -> Access | Position:
        """What an `argument` leaf stands for."""
        found: Access | Position = (self.loads + self.positions)[leaf.payload]
        return found

    @property
    def accesses(self) -> tuple[Access, ...]:
        return self.loads + self.stores

    @property
    def swept_loads(self) -> list[Access]:
        return [load for load in self.loads if self.is_swept(load.strides)]

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.results)

    @cached_property
    def arguments(self) -> list[Expr]:
        return [e for e in self.nodes if e.op == "argument"]

    @cached_property
    def reductions(self) -> list[Expr]:
        return [e for e in self.nodes if e.op == "reduce"]

    @cached_property
    def numbers(self) -> list[Expr]:
        """The leaves that are passed at launch."""
        return [e for e in self.nodes if e.op == "number"]

    @cached_property
    def guards(self) -> list[Position]:
        tests = [position for position in self.positions if position.limit is not None]
        return tests + [guard for access in self.accesses for guard in access.guards]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """The passes over the swept axes, in order. The last one makes every swept store."""
        stores = [k for k, store in enumerate(self.stores) if self.is_swept(store.strides)]
        if self.is_scan:
            return [Sweep(self.reductions, stores)]
        depth: dict[Expr, int] = {}
        for e in self.nodes:
            depth[e] = max((depth[arg] for arg in e.args), default=0) + (e.op == "reduce")
        ends = [depth[e] for e in self.reductions] + [depth[self.results[k]] + 1 for k in stores]
        count = max(ends, default=0)
        return [
            Sweep([e for e in self.reductions if depth[e] == i], stores if i == count else [])
            for i in range(1, count + 1)
        ]

    @cached_property
    def last(self) -> Sweep:
        """The stores that do not move along the swept axes, and so follow the sweeps."""
        return Sweep([], [k for k, x in enumerate(self.stores) if not self.is_swept(x.strides)])

    @cached_property
    def tallies(self) -> list[int]:
        """The stores that move along the reduce axes alone: each part's sum over its rows."""
        return [k for k, x in enumerate(self.stores) if x.part_stride and self.is_swept(x.strides)]

    @property
    def only_reduces(self) -> bool:
        """Whether it makes one sweep, which stores nothing."""
        return len(self.sweeps) == 1 and not self.sweeps[0].stores

    @cached_property
    def is_contraction(self) -> bool:
        """Whether it has guards, or reduces loads that many points share, and so gains by tiles."""
        shared = [2 * self._footprint(load.strides) <= self.size for load in self.swept_loads]
        return bool(self.guards or (shared and all(shared) and self.only_reduces))

    def _footprint(self, strides: Sequence[int]) -> int:
        return least(
            self.count(a for a, step in enumerate(strides) if step), self.reach(strides) + 1
        )

    def reach(self, strides: Sequence[int]) -> int:
        """The distance from the first element that `strides` lead to, to the last."""
        return sum((n - 1) * abs(step) for n, step in zip(self.shape, strides, strict=True))

    def with_unit_axis(self) -> KernelIR:
        """This kernel, which has no guards, with one more map axis of extent 1 as the innermost."""
        return replace(
            self,
            shape=(*self.shape, 1),
            axes=(*self.axes, Axis.MAP),
            loads=tuple(x._replace(strides=(*x.strides, 0)) for x in self.loads),
            positions=tuple(x._replace(strides=(*x.strides, 0)) for x in self.positions),
            stores=tuple(x._replace(strides=(*x.strides, 0)) for x in self.stores),
        )

    def permuted(self, order: Sequence[int]) -> KernelIR:
        """This kernel, which has no guards or launch axes, with its axes in `order`."""

        def moved(values: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(values[axis] for axis in order)

        return replace(
            self,
            shape=moved(self.shape),
            axes=moved(self.axes),
            loads=tuple(x._replace(strides=moved(x.strides)) for x in self.loads),
            positions=tuple(x._replace(strides=moved(x.strides)) for x in self.positions),
            stores=tuple(x._replace(strides=moved(x.strides)) for x in self.stores),
        )

    @property
    def work(self) -> int:
        """Roughly, the number of operations."""
        return self.size * (len(self.nodes) + len(self.stores))


def plain_store(shape: tuple[int, ...], dtype: np.dtype[Any], real: np.dtype[Any]) -> KernelIR:
    """The epilogue that changes nothing."""
    value = Access(0, dtype, (0,) * len(shape))
    return KernelIR(shape, (Axis.MAP,) * len(shape), real, (value,), (), (value,), (argument(0),))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
