"""FilledProgram: the Program of a family's further shape, which is made without its stages."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nnlayers.graph.function import Function, Specs
from nnlayers.plan.allocate import Allocation, temporaries
from nnlayers.plan.stage import SharesSetup, Stage
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.frame import Frame, Sizes
from nnlayers.runtime.prepare import Prepared


def _with_own_state(function: Function) -> Function:
    return function.for_stage() if isinstance(function, SharesSetup) else function


class FilledProgram:
    """`ready` has the result of each of the frame's setups."""

    def __init__(
        self, frame: Frame, sizes: Sizes, ready: Sequence[Prepared], arena: Arena | None
    ) -> None:
        self._frame, self._sizes, self._ready = frame, sizes, ready
        self._placement = frame.placement(sizes, ready, arena)
        self.routes = self._placement.routes
        zeros = [(0,) * len(setup.scratch) for setup in ready]
        of_scratch = map(zeros.__getitem__, frame.setups)
        self.offsets: Sequence[tuple[int, ...]] = list(map(operator.add, sizes.offsets, of_scratch))

    def within(self, arena: Arena | None) -> FilledProgram:
        """This program, placed anew if `arena` would have to grow for room that it does not use."""
        if self._is_tight or (arena and arena.holds(self._placement.allocation.sizes)):
            return self
        return FilledProgram(self._frame, self._sizes, self._ready, arena)

    @functools.cached_property
    def _is_tight(self) -> bool:
        return self._placement.capacities == self._frame.needs(self._sizes, self._ready)

    def functions(self, in_turn: bool) -> Sequence[Function]:
        return self._shared if in_turn else self._separate

    @functools.cached_property
    def _shared(self) -> list[Function]:
        functions = [_with_own_state(setup.function) for setup in self._ready]
        return list(map(functions.__getitem__, self._frame.setups))

    @functools.cached_property
    def _separate(self) -> list[Function]:
        return [_with_own_state(self._ready[setup].function) for setup in self._frame.setups]

    def specs(self, position: int) -> Specs:
        return self._frame.specs(self._sizes, self._ready, position)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return self._frame.stages(self._sizes, self._ready, self._separate)

    @property
    def allocation(self) -> Allocation:
        offsets = zip(temporaries(self.stages), self._placement.offsets, strict=True)
        return self._placement.allocation._replace(offsets=dict(offsets))
