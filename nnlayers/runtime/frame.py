"""Frame: the stages of a family's recording apart from their sizes, and where their buffers lie."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nnlayers.graph.function import Function, Specs
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.stencil import Opaque
from nnlayers.ir.symbols import is_symbolic
from nnlayers.plan.allocate import Allocation, allocate, room_for, temporaries
from nnlayers.plan.job import Options
from nnlayers.plan.ops import Origin, Phase
from nnlayers.plan.stage import Buffer, Ref, Stage, wants_addresses
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.executable import Routes, routes_of
from nnlayers.runtime.prepare import Prepared, scratch_refs
from nnlayers.runtime.program import byte_offsets

#: Growing buffers try for these shares of what seems to fit in the arena, which is only a guess.
_SHARES = (0.98, 0.8)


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


class Placement(NamedTuple):
    """One allocation for many shapes."""

    #: What the routes take for granted of each setup's result.
    kinds: list[Hashable]
    #: For each temporary, and then each setup's scratch: its most elements so far, and its room.
    largest: list[int]
    capacities: list[int]
    #: Its own `offsets` are empty, and these are those of the stages' `temporaries` in turn.
    allocation: Allocation
    offsets: list[int]
    routes: Routes


def _kind(setup: Prepared) -> Hashable:
    function, extension, _, scratch = setup
    by_address = wants_addresses(function.forward)
    return type(function), function.waits, by_address, extension, *[x.dtype for x in scratch]


class Frame(Opaque):
    """`setups` numbers each stage's setup. A shape brings Sizes, and each setup's result."""

    def __init__(self, stages: Sequence[Stage], setups: list[int], options: Options) -> None:
        self.setups, self._options = setups, options
        numbers = {buffer: i for i, buffer in enumerate(_buffers_of(stages))}
        self._buffers = [_resized(buffer, 0) for buffer in numbers]
        self._temporaries = [i for buffer, i in numbers.items() if buffer.slot is None]
        self._varies = [is_symbolic(buffer.size) for buffer in numbers if buffer.slot is None]
        self._calls = []
        for stage, setup in zip(stages, setups, strict=True):
            own = [numbers[ref.buffer] for ref in stage.inputs + stage.outputs]
            place = stage.phase, stage.origins, stage.absorbed
            self._calls.append(_Call(setup, own, len(stage.inputs), *place))
        self._last: Placement | None = None

    def stages(
        self, sizes: Sizes, ready: Sequence[Prepared], functions: Sequence[Function]
    ) -> list[Stage]:
        stages, buffers = [], list(map(_resized, self._buffers, sizes.buffers))
        for call, windows, function in zip(self._calls, sizes.windows, functions, strict=True):
            _, extension, memory, scratch = ready[call.setup]
            refs = tuple([Ref(buffers[i], *x) for i, x in zip(call.buffers, windows, strict=True)])
            inputs = refs[: call.input_count]
            outputs = refs[call.input_count :] + scratch_refs(scratch, memory)
            place = call.phase, call.origins, call.absorbed, len(scratch)
            stages.append(Stage(function, extension, inputs, outputs, *place))
        return stages

    def specs(self, sizes: Sizes, ready: Sequence[Prepared], position: int) -> Specs:
        """Those of one stage's inputs and outputs."""
        call = self._calls[position]
        pairs = zip(call.buffers, sizes.windows[position], strict=True)
        own = [Spec(shape, self._buffers[i].dtype, strides) for i, (shape, strides, _) in pairs]
        return (*own, *ready[call.setup].scratch)

    def needs(self, sizes: Sizes, ready: Sequence[Prepared]) -> list[int]:
        """The elements of each temporary, and then of each setup's scratch."""
        needs = list(map(sizes.buffers.__getitem__, self._temporaries))
        return needs + [x.size for setup in ready for x in setup.scratch]

    def placement(self, sizes: Sizes, ready: Sequence[Prepared], arena: Arena | None) -> Placement:
        """Buffers keep the room that earlier shapes needed only while `arena` is that large."""
        old, needs, kinds = self._last, self.needs(sizes, ready), list(map(_kind, ready))
        if old and arena and old.kinds == kinds and arena.holds(old.allocation.sizes):
            if all(map(operator.le, needs, old.capacities)):
                return old
            needs = list(map(max, needs, old.largest))
            for capacities in self._with_headroom(needs, old, arena):
                new = self._placed(sizes, ready, needs, capacities)
                if arena.holds(new.allocation.sizes):
                    self._last = new
                    return new
        new = self._last = self._placed(sizes, ready, needs, needs)
        return new

    def _with_headroom(self, needs: list[int], old: Placement, arena: Arena) -> Iterator[list[int]]:
        """Capacities that use what `arena` has to spare, so that larger shapes will fit too."""
        spare = min(arena.blocks[memory].size / n for memory, n in old.allocation.sizes.items())
        varies = self._varies + [True] * (len(needs) - len(self._varies))  # Scratch may too.
        varying = sum(itertools.compress(needs, varies))
        for share in _SHARES:
            factor = (share * spare * sum(old.capacities) - (sum(needs) - varying)) / varying
            if factor > 1:
                yield [int(n * factor) if v else n for n, v in zip(needs, varies, strict=True)]

    def _placed(
        self, sizes: Sizes, ready: Sequence[Prepared], largest: list[int], capacities: list[int]
    ) -> Placement:
        stages = self.stages(sizes, ready, [ready[setup].function for setup in self.setups])
        buffers, remaining = list(temporaries(stages)), iter(capacities)
        scratch = [[ref.buffer for ref in s.outputs[len(s.outputs) - s.scratch :]] for s in stages]
        is_scratch = set().union(*scratch)
        capacity = {buffer: next(remaining) for buffer in buffers if buffer not in is_scratch}
        of_setups = [[next(remaining) for _ in setup.scratch] for setup in ready]
        for own, setup in zip(scratch, self.setups, strict=True):
            capacity.update(zip(own, of_setups[setup], strict=True))
        rooms = [room_for(_resized(buffer, capacity[buffer])) for buffer in buffers]
        allocation = allocate(stages, "reuse" not in self._options.skip, rooms)
        offsets = [allocation.offsets[buffer] for buffer in buffers]
        routes = routes_of(stages, allocation, self._options.split)
        kinds = list(map(_kind, ready))
        allocation = allocation._replace(offsets={})
        return Placement(kinds, largest, capacities, allocation, offsets, routes)


def _resized(buffer: Buffer, size: int) -> Buffer:
    return Buffer(size, buffer.dtype, buffer.memory, buffer.slot, buffer.loaded)
