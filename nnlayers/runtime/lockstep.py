"""Lets the ranks record their collectives only together.

NCCL requires that all ranks run a collective outside a CUDA graph, or that all replay graphs which
they captured in the same call. No rank can know by itself that another has a new array or plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from nnlayers.graph.memory import HOST
from nnlayers.graph.storage import tick
from nnlayers.plan.stage import Stage


class Ranks(Protocol):
    """What a collective has as its `group`."""

    ranks: Sequence[int]

    def gather(self, value: Any) -> list[Any]: ...


class Lockstep:
    """Every rank calls `agree` once before each run of some stages."""

    def __init__(self, groups: Sequence[Ranks]) -> None:
        self._groups = groups
        #: For each group, a name for the call in which its ranks last started afresh.
        self._starts: list[object] = [None] * len(groups)
        # News from one group would not reach another's ranks, unless a group has them all.
        everyone = {rank for group in groups for rank in group.ranks}
        self._can_agree = any(everyone == set(group.ranks) for group in groups)

    @staticmethod
    def of(collectives: Iterable[Stage]) -> Lockstep | None:
        """None if none of them exchanges data between devices."""
        functions: list[Any] = [s.function for s in collectives if s.memory is not HOST]
        groups = dict.fromkeys(f.group for f in functions if len(f.group.ranks) > 1)
        return Lockstep(list(groups)) if groups else None

    def agree(self, repeats: bool) -> bool:
        """Whether all ranks repeat, on the same arrays, the stages that they last ran together."""
        agreed = repeats = repeats and self._can_agree
        for i, group in enumerate(self._groups):
            votes = group.gather((self._starts[i] if repeats else None, tick()))
            starts = {start for start, _ in votes}
            if None in starts or len(starts) > 1:
                self._starts[i], agreed = votes[0][1], False
        return agreed
