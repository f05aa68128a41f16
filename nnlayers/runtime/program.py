"""Program: a plan's stages at one shape, in the form in which a run needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from nnlayers.graph.function import Function, Specs
from nnlayers.plan.allocate import Allocation
from nnlayers.plan.stage import Ref, Stage
from nnlayers.runtime.executable import Routes, routes_of


class Program(Protocol):
    """A family's further shapes make `stages` and `allocation` only if those are read."""

    routes: Routes
    #: For each stage, how many bytes into its buffer each of its inputs and outputs starts.
    offsets: Sequence[tuple[int, ...]]

    @property
    def stages(self) -> list[Stage]: ...

    @property
    def allocation(self) -> Allocation: ...

    def functions(self, in_turn: bool) -> Sequence[Function]:
        """Each stage's. Stages that run `in_turn` may share one, and with it its state."""

    def specs(self, position: int) -> Specs:
        """Those of a stage's inputs and outputs."""


def byte_offsets(refs: Sequence[Ref]) -> tuple[int, ...]:
    return tuple([ref.offset * ref.buffer.dtype.itemsize for ref in refs])


class PlannedProgram:
    """The Program of stages that the passes have made for this very shape."""

    def __init__(self, stages: list[Stage], allocation: Allocation, split: bool) -> None:
        self.stages, self.allocation = stages, allocation
        self.routes = routes_of(stages, allocation, split)
        self.offsets: Sequence[tuple[int, ...]] = [
            byte_offsets(stage.inputs + stage.outputs) for stage in stages
        ]
        self._functions = [stage.function for stage in stages]

    def functions(self, in_turn: bool) -> Sequence[Function]:
        return self._functions

    def specs(self, position: int) -> Specs:
        stage = self.stages[position]
        return tuple([ref.spec for ref in stage.inputs + stage.outputs])
