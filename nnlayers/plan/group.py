"""Group: formulas and reductions that share one iteration domain, and so can be one loop."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nnlayers.graph.spec import DType, Shape, order_of
from nnlayers.kernels.expression import (
    Expr,
    argument,
    arguments_of,
    convert,
    kind_of,
    narrowed,
    substitute,
    walk,
)
from nnlayers.kernels.loop import Access, Loop, Position
from nnlayers.plan.domain import Mapping, collapse
from nnlayers.plan.fused_loop import FusedLoop
from nnlayers.plan.stage import Buffer, Ref, Stage


class Use(NamedTuple):
    """A buffer's element at each point of a group's domain."""

    buffer: Buffer
    strides: Shape
    offset: int

    def mapped(self, mapping: Mapping) -> Use:
        return Use(self.buffer, mapping.strides(self.strides), self.offset)


class Member(NamedTuple):
    position: int
    stage: Stage
    results: tuple[Expr, ...]
    reads: tuple[Use, ...]
    writes: tuple[Use, ...]
    #: False for a formula that is repeated here, and stored by another group if at all.
    stores: bool = True


@dataclass(eq=False)
class Group:
    """No axis has size 1, so a single element has shape ()."""

    shape: Shape
    reduced: tuple[bool, ...]
    real: DType
    members: list[Member] = field(default_factory=list)
    #: Whether the reduced axes are few and innermost, so that the loop can pass over them twice.
    rowwise: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reach(self, use: Use) -> int:
        return math.prod(n for n, step in zip(self.shape, use.strides, strict=True) if step)

    def mapped(self, mapping: Mapping) -> Group:
        unchanged = mapping.sources == tuple((axis, 1) for axis in range(len(self.shape)))
        members = [
            m._replace(
                reads=tuple(use.mapped(mapping) for use in m.reads),
                writes=tuple(use.mapped(mapping) for use in m.writes),
            )
            for m in ([] if unchanged else self.members)
        ]
        return replace(
            self,
            shape=mapping.shape,
            reduced=mapping.flags(self.reduced),
            members=list(self.members) if unchanged else members,
        )

    def resolve(
        self, live: Collection[Buffer], in_memory: Collection[Buffer] = ()
    ) -> tuple[dict[Use, Expr], dict[Use, Expr]]:
        """The uses that come from memory with their arguments, and the live stores' values.

        A value that any loop puts `in_memory` is rounded in all, so that it equals itself.
        """
        values: dict[Use, Expr] = {}
        sources: list[Use] = []
        stored: dict[Use, Expr] = {}
        for member in sorted(self.members, key=lambda m: m.position):
            for use in member.reads:
                if use not in values:
                    values[use] = argument(len(sources), kind_of(use.buffer.dtype))
                    sources.append(use)
            operands = {e: values[member.reads[e.payload]] for e in arguments_of(member.results)}
            results = substitute(member.results, operands)
            for use, result in zip(member.writes, results, strict=True):
                values[use] = convert(result, kind_of(use.buffer.dtype))
                if member.stores and (use.buffer in live or use.buffer.slot is not None):
                    stored[use] = values[use]
                if use.buffer in in_memory and use.buffer.dtype.itemsize < self.real.itemsize:
                    values[use] = narrowed(values[use], use.buffer.dtype)
        return {sources[e.payload]: e for e in arguments_of(stored.values())}, stored

    def as_stage(
        self, live: Collection[Buffer], in_memory: Collection[Buffer], counters: Collection[Buffer]
    ) -> Stage:
        """The loop that stores what is `live`. A buffer in `counters` holds its own indices."""
        read, stored = self.resolve(live, in_memory)
        reduced = self._reduced_in(stored)
        loads = [use for use in read if use.buffer not in counters]
        positions = [use for use in read if use.buffer in counters]
        renumbered = {
            read[use]: argument(i, read[use].kind) for i, use in enumerate(loads + positions)
        }
        order = self._best_order(loads, list(stored))
        accesses = [use.strides for use in (*read, *stored)]
        mapping = collapse(self.shape, order, accesses, reduced)
        if not mapping.shape:
            mapping = Mapping((1,), (None,))

        def ref(use: Use) -> Ref:
            strides = mapping.strides(use.strides)
            shape = tuple(n if step else 1 for n, step in zip(mapping.shape, strides, strict=True))
            return Ref(use.buffer, shape, strides, use.offset)

        inputs, outputs = tuple(map(ref, loads)), tuple(map(ref, stored))
        loop = Loop(
            mapping.shape,
            mapping.flags(reduced),
            self.real,
            tuple(Access(r.buffer.dtype, r.strides, r.alignment) for r in inputs),
            tuple(Position(mapping.strides(use.strides), use.offset) for use in positions),
            tuple(Access(r.buffer.dtype, r.strides, r.alignment) for r in outputs),
            substitute(list(stored.values()), renumbered),
        )
        own = [m.stage for m in sorted(self.members, key=lambda m: m.position) if m.stores]
        function = FusedLoop([loop])
        function.context = own[0].function.context
        origins = tuple(dict.fromkeys(origin for stage in own for origin in stage.origins))
        return Stage(function, own[0].extension, inputs, outputs, own[0].phase, origins)

    def _best_order(self, loads: list[Use], stores: list[Use]) -> tuple[int, ...]:
        """The order in which most bytes lie. Scattered stores cost more than scattered loads."""
        votes: Counter[tuple[int, ...]] = Counter()
        for uses, weight in ((loads, 1), (stores, 3)):
            for use in uses:
                if all(use.strides):
                    votes[order_of(use.strides)] += weight * use.buffer.dtype.itemsize
        return votes.most_common(1)[0][0] if votes else tuple(range(len(self.shape)))

    def _reduced_in(self, stored: dict[Use, Expr]) -> tuple[bool, ...]:
        """No axis is reduced if all that is left of the group covers the whole domain."""
        plain = not any(e.op == "reduce" for e in walk(stored.values()))
        if plain and all(all(use.strides) for use in stored):
            return (False,) * len(self.shape)
        return self.reduced
