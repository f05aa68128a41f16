"""Computes a value again inside the kernel that needs it, where that moves fewer bytes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from nnlayers.plan.domain import align
from nnlayers.plan.group import Group, Use
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Buffer, Stage, write_counts

_MAX_DEPTH = 6
_ROUNDS = 2


class _Recipe(NamedTuple):
    """One way to get a value: the buffers that it loads, and those that it computes again."""

    loads: frozenset[Buffer]
    formulas: frozenset[Buffer]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.loads)


class Rematerializer:
    def __init__(
        self, stages: Sequence[Stage], groups: Sequence[Group | None], split: bool
    ) -> None:
        self._split = split
        writes = write_counts(stages)
        #: The map that fills each buffer.
        self._formulas = {
            use.buffer: group
            for group in groups
            if group and not (group.sealed or any(group.reduced))
            for use in group.writes
            if writes[use.buffer] == 1
        }
        self._stored_anyway = {
            ref.buffer
            for stage, group in zip(stages, groups, strict=True)
            if group is None or group.sealed
            for ref in stage.inputs
        }
        self._overwritten = {
            ref.buffer.slot: stage.phase for stage in stages for ref in stage.outputs
        }

    def improve(self, group: Group, live: Collection[Buffer]) -> Group:
        reads = {use.buffer for use in group.reads if all(use.strides)}
        reads.difference_update(use.buffer for use in group.writes)
        if group.sealed or self._formulas.keys().isdisjoint(reads):
            return group
        for _ in range(_ROUNDS):
            before = group
            operands, _ = group.resolve(live)
            loads = [x for x in operands if isinstance(x, Use) and all(x.strides)]
            # A window of a larger buffer does not make its other windows free.
            available = {use.buffer for use in loads if use.buffer.size <= group.size}
            available.update(use.buffer for use in group.writes)
            for buffer in sorted((use.buffer for use in loads), key=self._is_stored_anyway):
                recipe = self._recipe(group, buffer, available - {buffer}, {}, _MAX_DEPTH)
                if recipe.formulas:
                    group = self._inlined(group, recipe.formulas)
                    available |= recipe.loads
            if group is before:
                break
        return group

    def _is_stored_anyway(self, buffer: Buffer) -> bool:
        return buffer in self._stored_anyway or buffer.slot is not None

    def _recipe(
        self,
        group: Group,
        buffer: Buffer,
        available: set[Buffer],
        known: dict[Buffer, _Recipe],
        depth: int,
    ) -> _Recipe:
        """The cheaper of loading `buffer` and computing it."""
        if buffer in available:
            return _Recipe(frozenset(), frozenset())
        if buffer in known:
            return known[buffer]
        best = _Recipe(frozenset([buffer]), frozenset())
        formula = self._formulas.get(buffer)
        if depth and formula is not None and self._can_repeat(formula, group):
            operands = [use.buffer for use in formula.reads if all(use.strides)]
            parts = [self._recipe(group, x, available, known, depth - 1) for x in operands]
            computed = _Recipe(
                frozenset().union(*(part.loads for part in parts)),
                frozenset([buffer]).union(*(part.formulas for part in parts)),
            )
            # On a tie, computing spares a store, unless something else needs that store.
            if computed.nbytes < buffer.nbytes + (not self._is_stored_anyway(buffer)):
                best = computed
        known[buffer] = best
        return best

    def _can_repeat(self, formula: Group, group: Group) -> bool:
        (member,), stage = formula.members, group.stage
        if formula.size != group.size or formula.real != group.real:
            return False
        if member.stage.memory is not stage.memory:
            return False
        for use in member.reads:
            if use.buffer.loaded and all(use.strides):
                overwritten = self._overwritten.get(use.buffer.slot, len(Phase)) <= stage.phase
                if overwritten or (self._split and member.stage.phase is not stage.phase):
                    return False
        return True

    def _inlined(self, group: Group, buffers: frozenset[Buffer]) -> Group:
        for buffer in sorted(buffers, key=lambda b: -self._formulas[b].members[0].order):
            written = set(group.writes)
            uses = (u for u in group.reads if u.buffer is buffer)
            use = next((u for u in uses if u not in written and all(u.strides)), None)
            formula = self._formulas[buffer]
            (write,) = (w for w in formula.writes if w.buffer is buffer)
            if use is None or use.offset != write.offset:
                continue
            mappings = align(group.shape, use.strides, formula.shape, write.strides)
            if mappings is not None:
                group = group.mapped(mappings[0])
                repeated = formula.mapped(mappings[1]).members[0]._replace(stores=False)
                group = group.with_members([*group.members, repeated])
        return group
