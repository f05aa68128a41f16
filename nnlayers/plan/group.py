"""Group: kernels that share one iteration domain, and so can become one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
    renumbered,
    walk,
)
from nnlayers.ir.kernel import Access, Axis, KernelIR, Position
from nnlayers.plan.domain import AxisMap, collapse
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.stage import Buffer, Ref, Stage, flat


class Use(NamedTuple):
    """A buffer's element at each point of a group's domain."""

    buffer: Buffer
    strides: Shape
    offset: int
    guards: tuple[Position, ...] = ()

    def mapped(self, mapping: AxisMap) -> Use:
        guards = tuple(map(mapping.position, self.guards))
        return Use(self.buffer, mapping.strides(self.strides), self.offset, guards)


class Member(NamedTuple):
    """One stage's kernel, whose arguments are `reads` and then `positions`."""

    order: int
    stage: Stage
    results: tuple[Expr, ...]
    reads: tuple[Use, ...]
    positions: tuple[Position, ...]
    writes: tuple[Use, ...]
    #: False for a formula that is repeated here, and stored by another group if at all.
    stores: bool = True

    def mapped(self, mapping: AxisMap) -> Member:
        return self._replace(
            reads=tuple(use.mapped(mapping) for use in self.reads),
            positions=tuple(map(mapping.position, self.positions)),
            writes=tuple(use.mapped(mapping) for use in self.writes),
        )

    def moved_to(self, order: int, stage: Stage) -> Member:
        """The same kernel on the buffers of a stage that is like its own."""
        pairs = zip(
            self.stage.inputs + self.stage.outputs, stage.inputs + stage.outputs, strict=True
        )
        moves = {old.buffer: (new.buffer, new.offset - old.offset) for old, new in pairs}

        def moved(use: Use) -> Use:
            buffer, shift = moves[use.buffer]
            return Use(buffer, use.strides, use.offset + shift, use.guards)

        reads, writes = tuple(map(moved, self.reads)), tuple(map(moved, self.writes))
        return Member(order, stage, self.results, reads, self.positions, writes)


@dataclass(eq=False, slots=True)
class Group:
    """Kernels over one domain. No axis has size 1, so a single element has shape ()."""

    shape: Shape
    axes: tuple[Axis, ...]
    real: DType
    members: tuple[Member, ...]
    #: Whether the reduce axes are short and innermost, so that a kernel can sweep them twice.
    rowwise: bool = False
    #: Whether it holds a contraction or a scan, whose schedules take nothing else into the sweep.
    sealed: bool = False
    reads: list[Use] = field(init=False)
    writes: list[Use] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = [use for member in self.members for use in member.reads]
        self.writes = [use for member in self.members for use in member.writes]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reduced(self) -> tuple[bool, ...]:
        return tuple(kind is not Axis.MAP for kind in self.axes)

    @property
    def stage(self) -> Stage:
        """A member's stage, which tells where and when the group runs."""
        return next(member.stage for member in self.members if member.stores)

    def elements(self, use: Use) -> int:
        """How many different elements `use` reaches."""
        return math.prod(n for n, step in zip(self.shape, use.strides, strict=True) if step)

    def with_members(self, members: Iterable[Member]) -> Group:
        return Group(self.shape, self.axes, self.real, tuple(members), self.rowwise, self.sealed)

    def mapped(self, mapping: AxisMap) -> Group:
        if mapping.sources == tuple((axis, 1) for axis in range(len(self.shape))):
            return self
        members = tuple(member.mapped(mapping) for member in self.members)
        return replace(self, shape=mapping.shape, axes=mapping.kinds(self.axes), members=members)

    def collapsed(self, order: Sequence[int]) -> Group:
        """With its axes in `order`, and as few as its members allow."""
        operands = [x for m in self.members for x in m.reads + m.positions + m.writes]
        return self.mapped(collapse(self.shape, order, _all_strides(operands), self.axes))

    def resolve(
        self, live: Collection[Buffer], in_memory: Collection[Buffer] = ()
    ) -> tuple[dict[Use | Position, Expr], dict[Use, Expr]]:
        """The operands that come from outside, with their arguments, and the live stores' values.

        A value that any kernel puts `in_memory` is rounded in all, so that it equals itself.
        """
        values: dict[Use | Position, Expr] = {}
        outside: list[Use | Position] = []
        stored: dict[Use, Expr] = {}
        for member in sorted(self.members, key=lambda m: m.order):
            operands = member.reads + member.positions
            for x in operands:
                if x not in values:
                    kind = x.kind if isinstance(x, Position) else kind_of(x.buffer.dtype)
                    values[x] = argument(len(outside), kind)
                    outside.append(x)
            results = applied(member.results, [values[x] for x in operands])
            for use, result in zip(member.writes, results, strict=True):
                values[use] = convert(result, kind_of(use.buffer.dtype))
                if member.stores and (use.buffer in live or use.buffer.slot is not None):
                    stored[use] = values[use]
                if use.buffer in in_memory and use.buffer.dtype.itemsize < self.real.itemsize:
                    values[use] = narrowed(values[use], use.buffer.dtype)
        return {outside[e.payload]: e for e in arguments_of(stored.values())}, stored

    def as_stage(
        self,
        live: Collection[Buffer],
        in_memory: Collection[Buffer],
        kernels: dict[Hashable, KernelIR],
    ) -> Stage:
        """The kernel that stores what is `live`. An equal one in `kernels` is reused."""
        read, stored = self.resolve(live, in_memory)
        loads = [x for x in read if isinstance(x, Use)]
        positions = [x for x in read if isinstance(x, Position)]
        leaves = [read[use] for use in loads] + [read[position] for position in positions]
        results = renumbered(Trees(stored.values()), Trees(leaves))
        # A reduction may be dead, and then leave a plain map.
        is_map = not any(self.reduced) or (
            all(all(use.strides) for use in stored) and all(e.op != "reduce" for e in walk(results))
        )
        axes = (Axis.MAP,) * len(self.shape) if is_map else self.axes
        order = self._best_order(loads, list(stored))
        mapping = collapse(self.shape, order, _all_strides([*read, *stored]), axes)
        if not mapping.shape:
            mapping = AxisMap((1,), (None,))

        uses = [use.mapped(mapping) for use in (*loads, *stored)]
        placed = (_placed(use, i, mapping.shape) for i, use in enumerate(uses))
        refs, accesses = zip(*placed, strict=True)
        fields = (
            mapping.shape,
            mapping.kinds(axes),
            self.real,
            accesses[: len(loads)],
            tuple(map(mapping.position, positions)),
            accesses[len(loads) :],
            Trees(results),
            # One flat map serves arrays of any length, as in the updates of many parameters.
            (0,) if mapping.kinds(axes) == (Axis.MAP,) and not self.sealed else (),
        )
        kernel = kernels.get(fields) or kernels.setdefault(fields, KernelIR(*fields))
        own = [m.stage for m in sorted(self.members, key=lambda m: m.order) if m.stores]
        function = KernelCall([kernel], own[0].function.context)
        origins = tuple(dict.fromkeys(origin for stage in own for origin in stage.origins))
        operands = refs[: len(loads)], refs[len(loads) :]
        return Stage(function, own[0].extension, *operands, own[0].phase, origins)

    def _best_order(self, loads: list[Use], stores: list[Use]) -> tuple[int, ...]:
        """The order in which most bytes lie. Scattered stores cost more than scattered loads."""
        votes: Counter[tuple[int, ...]] = Counter()
        for uses, weight in ((loads, 1), (stores, 3)):
            for use in uses:
                if all(use.strides) and not self.sealed:
                    votes[order_of(use.strides)] += weight * use.buffer.dtype.itemsize
        return votes.most_common(1)[0][0] if votes else tuple(range(len(self.shape)))


def _all_strides(operands: Sequence[Use | Position]) -> list[Shape]:
    guards = (guard for x in operands if isinstance(x, Use) for guard in x.guards)
    return [x.strides for x in (*operands, *guards)]


def _placed(use: Use, array: int, domain: Shape) -> tuple[Ref, Access]:
    """What a kernel is handed, and how it reads that. A guarded use may pass its buffer's ends."""
    dtype = use.buffer.dtype
    if use.guards:
        return flat(use.buffer), Access(array, dtype, use.strides, use.offset, use.guards)
    shape = tuple(n if step else 1 for n, step in zip(domain, use.strides, strict=True))
    ref = Ref(use.buffer, shape, use.strides, use.offset)
    return ref, Access(array, dtype, use.strides, alignment=ref.alignment)
