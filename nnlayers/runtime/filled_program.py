"""FilledProgram: the Program of a family's further shape, which is made without its stages."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from nnlayers.graph.function import Function, Specs
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.stencil import Opaque
from nnlayers.plan.allocate import Allocation, allocate, room_for, temporaries
from nnlayers.plan.ops import Origin, Phase
from nnlayers.plan.stage import Buffer, Ref, SharesSetup, Stage, wants_addresses
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.executable import Routes, routes_of
from nnlayers.runtime.prepare import Prepared, scratch_refs
from nnlayers.runtime.program import byte_offsets


class Sizes(NamedTuple):
    """All that varies with the shape in some stages, apart from their functions."""

    buffers: tuple[int, ...]
    #: For each stage: the window of each input and output, and its offset in bytes.
    windows: tuple[tuple[tuple[Shape, Shape, int], ...], ...]
    offsets: tuple[tuple[int, ...], ...]


def _buffers_of(stages: Sequence[Stage]) -> list[Buffer]:
    return list({ref.buffer: None for stage in stages for ref in stage.inputs + stage.outputs})


def sizes_of(stages: Sequence[Stage]) -> Sizes:
    refs = [stage.inputs + stage.outputs for stage in stages]
    return Sizes(
        tuple(buffer.size for buffer in _buffers_of(stages)),
        tuple(tuple(ref.window for ref in own) for own in refs),
        tuple(map(byte_offsets, refs)),
    )


class _Call(NamedTuple):
    """A stage without its function and its sizes."""

    setup: int
    buffers: list[int]
    input_count: int
    phase: Phase
    origins: tuple[Origin, ...]
    absorbed: int


class _Placement(NamedTuple):
    """One allocation for many shapes, in which each buffer has room for its largest size so far."""

    #: What the routes take for granted of each setup's result.
    kinds: list[Hashable]
    #: How many elements fit in each of the frame's temporaries, and then in each setup's scratch.
    capacities: list[int]
    #: Its own `offsets` are empty, and these are those of the `temporaries` in turn.
    allocation: Allocation
    offsets: list[int]
    routes: Routes


class Frame(Opaque):
    """Some stages apart from their functions and Sizes. `setups` numbers each one's setup."""

    def __init__(
        self, stages: Sequence[Stage], setups: list[int], split: bool, reuse: bool
    ) -> None:
        self.setups, self.split, self.reuse = setups, split, reuse
        numbers = {buffer: i for i, buffer in enumerate(_buffers_of(stages))}
        self.buffers = [Buffer(0, b.dtype, b.memory, b.slot, b.loaded) for b in numbers]
        self.temporaries = [i for buffer, i in numbers.items() if buffer.slot is None]
        self.calls = []
        for stage, setup in zip(stages, setups, strict=True):
            own = [numbers[ref.buffer] for ref in stage.inputs + stage.outputs]
            place = stage.phase, stage.origins, stage.absorbed
            self.calls.append(_Call(setup, own, len(stage.inputs), *place))
        #: That of the last shape.
        self.placement: _Placement | None = None

    def stages(
        self, sizes: Sizes, ready: Sequence[Prepared], functions: Sequence[Function]
    ) -> list[Stage]:
        buffers = [
            Buffer(size, b.dtype, b.memory, b.slot, b.loaded)
            for size, b in zip(sizes.buffers, self.buffers, strict=True)
        ]
        stages = []
        for call, windows, function in zip(self.calls, sizes.windows, functions, strict=True):
            _, extension, memory, scratch = ready[call.setup]
            refs = tuple([Ref(buffers[i], *x) for i, x in zip(call.buffers, windows, strict=True)])
            inputs = refs[: call.input_count]
            outputs = refs[call.input_count :] + scratch_refs(scratch, memory)
            place = call.phase, call.origins, call.absorbed, len(scratch)
            stages.append(Stage(function, extension, inputs, outputs, *place))
        return stages


def _own(function: Function) -> Function:
    return function.for_stage() if isinstance(function, SharesSetup) else function


def _kind(setup: Prepared) -> Hashable:
    function, extension, _, scratch = setup
    by_address = wants_addresses(function.forward)
    return type(function), function.waits, by_address, extension, *[x.dtype for x in scratch]


class FilledProgram:
    """`ready` has the result of each of the frame's setups."""

    def __init__(
        self, frame: Frame, sizes: Sizes, ready: Sequence[Prepared], arena: Arena | None
    ) -> None:
        self._frame, self._sizes, self._ready = frame, sizes, ready
        shared = [_own(setup.function) for setup in ready]
        self._shared = list(map(shared.__getitem__, frame.setups))
        zeros = [(0,) * len(setup.scratch) for setup in ready]
        of_scratch = map(zeros.__getitem__, frame.setups)
        self.offsets: Sequence[tuple[int, ...]] = list(map(operator.add, sizes.offsets, of_scratch))
        self._placement = self._placed(arena)
        self.routes = self._placement.routes

    def _placed(self, arena: Arena | None) -> _Placement:
        """Buffers keep the room that earlier shapes needed only while `arena` is that large."""
        frame, kinds = self._frame, list(map(_kind, self._ready))
        needs = list(map(self._sizes.buffers.__getitem__, frame.temporaries))
        needs += [x.size for setup in self._ready for x in setup.scratch]
        old = frame.placement
        if old and old.kinds == kinds and arena is not None and arena.holds(old.allocation.sizes):
            if all(map(operator.le, needs, old.capacities)):
                return old
            needs = list(map(max, needs, old.capacities))
        frame.placement = new = self._new_placement(kinds, needs)
        return new

    def _new_placement(self, kinds: list[Hashable], capacities: list[int]) -> _Placement:
        frame, remaining = self._frame, iter(capacities)
        stages = frame.stages(self._sizes, self._ready, self._shared)
        buffers = list(temporaries(stages))
        scratch = {stage: stage.outputs[len(stage.outputs) - stage.scratch :] for stage in stages}
        is_scratch = {ref.buffer for refs in scratch.values() for ref in refs}
        sizes = {buffer: next(remaining) for buffer in buffers if buffer not in is_scratch}
        of_setups = [[next(remaining) for _ in setup.scratch] for setup in self._ready]
        for refs, setup in zip(scratch.values(), frame.setups, strict=True):
            sizes.update(zip((ref.buffer for ref in refs), of_setups[setup], strict=True))
        rooms = [room_for(Buffer(sizes[b], b.dtype, b.memory)) for b in buffers]
        allocation = allocate(stages, frame.reuse, rooms)
        offsets = [allocation.offsets[buffer] for buffer in buffers]
        routes = routes_of(stages, allocation, frame.split)
        return _Placement(kinds, capacities, allocation._replace(offsets={}), offsets, routes)

    def functions(self, in_turn: bool) -> Sequence[Function]:
        return self._shared if in_turn else self._separate

    @functools.cached_property
    def _separate(self) -> list[Function]:
        return [_own(self._ready[setup].function) for setup in self._frame.setups]

    def specs(self, position: int) -> Specs:
        call, buffers = self._frame.calls[position], self._frame.buffers
        pairs = zip(call.buffers, self._sizes.windows[position], strict=True)
        own = [Spec(shape, buffers[i].dtype, strides) for i, (shape, strides, _) in pairs]
        return (*own, *self._ready[call.setup].scratch)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return self._frame.stages(self._sizes, self._ready, self._separate)

    @property
    def allocation(self) -> Allocation:
        offsets = zip(temporaries(self.stages), self._placement.offsets, strict=True)
        return self._placement.allocation._replace(offsets=dict(offsets))
