"""Computes a value again inside the kernel that needs it, where that moves fewer bytes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnlayers.ir.expression import walk
from nnlayers.ir.symbols import estimate
from nnlayers.plan.domain import align
from nnlayers.plan.group import Group
from nnlayers.plan.ops import Phase
from nnlayers.plan.pattern import Pattern, remembered
from nnlayers.plan.stage import Buffer, Stage, write_counts

_MAX_DEPTH = 6
_ROUNDS = 2
_MOST_SHARES = 3


class _Window(NamedTuple):
    """A large share of a buffer, such as one half of a gated pair."""

    buffer: Buffer
    start: int
    nbytes: int


class _Recipe(NamedTuple):
    """One way to get a value: the buffers that it loads, and those that it computes again."""

    loads: frozenset[Buffer | _Window]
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
            buffer: group
            for group in groups
            if group and _is_cheap_map(group.pattern)
            for buffer in group.written
            if writes[buffer] == 1
        }
        self._stored_anyway = {
            ref.buffer
            for stage, group in zip(stages, groups, strict=True)
            if group is None or group.pattern.sealed
            for ref in stage.inputs
        }
        self._overwritten = {
            ref.buffer.slot: stage.phase for stage in stages for ref in stage.outputs
        }

    def improve(self, group: Group, live: Collection[Buffer]) -> Group:
        reads = set(group.read_whole).difference(group.written)
        if group.pattern.sealed or self._formulas.keys().isdisjoint(reads):
            return group
        for _ in range(_ROUNDS):
            before = group
            loads = [buffer for buffer, x in group.loads(live) or () if all(x.strides)]
            # A window of a larger buffer does not make its other windows free.
            available: set[Buffer | _Window] = set(group.written)
            available.update(buffer for buffer in loads if buffer.size <= group.pattern.size)
            for buffer in sorted(loads, key=self._is_stored_anyway):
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
        available: set[Buffer | _Window],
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
            parts = [
                self._recipe(group, x, available, known, depth - 1)
                if isinstance(x, Buffer)
                else _Recipe(frozenset({x} - available), frozenset())
                for x in _operands(formula)
            ]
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
        first, again = formula.stages[0], group.stages[0]
        if formula.pattern.size != group.pattern.size or formula.pattern.real != group.pattern.real:
            return False
        for buffer in formula.read_whole:
            if buffer.loaded:
                overwritten = self._overwritten.get(buffer.slot, len(Phase)) <= again.phase
                if overwritten or (self._split and first.phase is not again.phase):
                    return False
        return first.memory is again.memory

    def _inlined(self, group: Group, buffers: frozenset[Buffer]) -> Group:
        for buffer in sorted(buffers, key=lambda b: -self._formulas[b].orders[0]):
            if buffer in group.buffers:
                repeat = functools.partial(_repeating, group.buffers.index(buffer))
                group = group.joined(self._formulas[buffer], repeat) or group
        return group


def _operands(formula: Group) -> Iterator[Buffer | _Window]:
    """A small window counts as its whole buffer, which it would keep in memory."""
    size = formula.pattern.size
    for x in formula.pattern.reads:
        if all(x.strides):
            buffer, start = formula.buffers[x.array], formula.starts[x.array] + x.offset
            is_share = size < buffer.size and estimate(buffer.size) <= _MOST_SHARES * estimate(size)
            yield _Window(buffer, start, size * buffer.dtype.itemsize) if is_share else buffer


@remembered
def _is_cheap_map(pattern: Pattern) -> bool:
    """Drawing a random number takes longer than loading it."""
    draws = any(e.op == "philox" for member in pattern.members for e in walk(member.results))
    return not (draws or pattern.sealed or any(pattern.reduced))


@remembered
def _repeating(array: int, pattern: Pattern, formula: Pattern) -> Pattern | None:
    """`pattern` with `formula` in place of a load from `array`."""
    loads = (x for x in pattern.reads if x.array == array and x not in pattern.writes)
    load = next((x for x in loads if all(x.strides)), None)
    (store,) = (x for x in formula.writes if x.array == array)
    if load is None or load.offset != store.offset:
        return None
    if (mappings := align(pattern.shape, load.strides, formula.shape, store.strides)) is None:
        return None
    pattern, (member,) = pattern.mapped(mappings[0]), formula.mapped(mappings[1]).members
    return replace(pattern, members=(*pattern.members, member._replace(stores=False)))
