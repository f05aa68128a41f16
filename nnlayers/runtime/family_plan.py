"""FamilyPlan: the stages of one job at any sizes, from one run of the passes on Symbols."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from nnlayers.graph.keys import Key
from nnlayers.graph.recordings import Numbers, Recordings
from nnlayers.graph.stencil import Opaque, Stencil
from nnlayers.graph.storage import Storage
from nnlayers.plan.allocate import Allocation, allocate, overwrites, room_for, temporaries
from nnlayers.plan.ops import Origin, Phase
from nnlayers.plan.pipeline import run_passes
from nnlayers.plan.stage import Ref, ReplaysSetup, SharesSetup, Stage
from nnlayers.plan.trace import Trace
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.prepare import Prepared, input_specs, prepared, scratch_refs
from nnlayers.runtime.recent import Recent
from nnlayers.runtime.skeleton import with_numbers

#: Numbers from here on replace a stage's Symbols in a key. No real size is this large.
_BLANK = 1 << 52


class _Setup(Opaque):
    """The setup of some equal stages. Its guards are its own, so that a miss repeats only it."""

    def __init__(self, stencil: Stencil[Stage], replays: bool) -> None:
        self._stencil, self._replays = stencil, replays or not stencil.symbols
        samples = zip(*(symbol.others for symbol in stencil.symbols), strict=True)
        self._recordings: Recordings[Prepared] = Recordings(dict.fromkeys(samples))

    def _run(self, numbers: Numbers) -> Prepared:
        stage = self._stencil.fill(numbers)
        return prepared(replace(stage, function=stage.function._copy()))

    def result(self, numbers: Numbers) -> Prepared:
        replayed = self._recordings.result(numbers, self._run) if self._replays else None
        return replayed or self._run(numbers)


class _Call(NamedTuple):
    """A stage without its function."""

    setup: int
    inputs: tuple[Ref, ...]
    outputs: tuple[Ref, ...]
    phase: Phase
    origins: tuple[Origin, ...]
    absorbed: int


class _Placement(Opaque):
    """One allocation for many shapes, in which each buffer has room for its largest size so far."""

    def __init__(self) -> None:
        self._last: tuple[list[int], list[int], list[int], Allocation] | None = None

    def allocation(self, stages: list[Stage], reuse: bool, arena: Arena | None) -> Allocation:
        """Buffers keep the room that earlier shapes needed only while `arena` is that large."""
        buffers, scratch = list(temporaries(stages)), [stage.scratch for stage in stages]
        rooms = list(map(room_for, buffers))
        if self._last is not None and arena is not None:
            old_scratch, old_rooms, offsets, old = self._last
            if scratch == old_scratch and arena.holds(old.sizes):
                rooms = list(map(max, rooms, old_rooms))
                if rooms == old_rooms:
                    return old._replace(offsets=dict(zip(buffers, offsets, strict=True)))
        new = allocate(stages, reuse, rooms)
        self._last = scratch, rooms, [new.offsets[b] for b in buffers], new._replace(offsets={})
        return new


class Replayed(NamedTuple):
    stages: list[Stage]
    allocation: Allocation
    constants: list[Storage]
    computed_nodes: frozenset[int]


class _Outline(NamedTuple):
    placement: _Placement
    setups: list[tuple[_Setup, Numbers]]
    calls: list[_Call]
    constants: list[Storage]
    computed_nodes: frozenset[int]


def _kind(stage: Stage) -> Key:
    """A key that is equal for stages that can share one setup."""
    return Key((stage.function, stage.extension, input_specs(stage), len(stage.outputs)))


class FamilyPlan:
    def __init__(self) -> None:
        self._outlines: Recordings[_Outline] = Recordings()
        self._setups: Recent[_Setup] = Recent(1024)

    def note(self, numbers: Numbers) -> None:
        self._outlines.note(numbers)

    @property
    def has_samples(self) -> bool:
        return self._outlines.samples > 0

    def replay(self, trace: Trace, numbers: Numbers, arena: Arena | None) -> Replayed | None:
        """The stages, set up and placed for `arena`, or None if no recording holds."""
        outline = self._outlines.result(numbers, functools.partial(self._outline, trace))
        if outline is None:
            return None
        ready = [setup.result(own) for setup, own in outline.setups]
        stages = []
        for call in outline.calls:
            function, extension, memory, scratch = ready[call.setup]
            if isinstance(function, SharesSetup):
                function = function.for_stage()
            outputs = call.outputs + scratch_refs(scratch, memory)
            place = call.phase, call.origins, call.absorbed, len(scratch)
            stages.append(Stage(function, extension, call.inputs, outputs, *place))
        reuse = "reuse" not in trace.job.options.skip
        allocation = outline.placement.allocation(stages, reuse, arena)
        return Replayed(stages, allocation, outline.constants, outline.computed_nodes)

    def _outline(self, trace: Trace, numbers: Numbers) -> _Outline:
        stages, constants, computed_nodes = run_passes(with_numbers(trace, numbers), native=True)
        overwrites(stages, temporaries(stages))  # Its guards keep the placement right.
        outline = _Outline(_Placement(), [], [], constants, computed_nodes)
        known: dict[Hashable, int] = {}
        for stage in stages:
            kind = _kind(stage) if isinstance(stage.function, SharesSetup) else stage
            if kind not in known:
                known[kind], stencil = len(known), Stencil(stage)
                outline.setups.append((self._setup(stage, stencil), tuple(stencil.symbols)))
            place = stage.inputs, stage.outputs, stage.phase, stage.origins, stage.absorbed
            outline.calls.append(_Call(known[kind], *place))
        return outline

    def _setup(self, stage: Stage, stencil: Stencil[Stage]) -> _Setup:
        """Reuses an earlier recording's setup, if the stages differ only in their Symbols."""
        if not isinstance(stage.function, ReplaysSetup):
            return _Setup(stencil, False)
        blanks = [type(x.value)(_BLANK + i) for i, x in enumerate(stencil.symbols)]
        steady = (x.value if set(x.others) == {x.value} else None for x in stencil.symbols)
        key = _kind(stencil.fill(blanks)), *steady
        return self._setups.get(key, lambda: _Setup(stencil, True))
