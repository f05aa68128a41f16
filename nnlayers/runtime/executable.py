"""Executable: what one call reads, writes and runs, worked out once for all that share it.

It holds no size, so it also serves a family's further shapes while the buffers keep their places.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from nnlayers.graph.context import Context
from nnlayers.graph.memory import HOST, Memory
from nnlayers.plan.allocate import Allocation
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Buffer, Stage

#: The arena in a Memory, or the array at a position among an executable's reads and then writes.
Base = Memory | int

_memory_of: Callable[[Buffer], Memory] = attrgetter("memory")


class StageCall(NamedTuple):
    position: int  # Among the plan's stages.
    #: For each input and then each output: its buffer's array, and how many bytes into that it is.
    bases: tuple[Base, ...]
    starts: tuple[int, ...]
    input_count: int
    after: tuple[int, ...]  # The calls of its segment that it must wait for.
    compute_bound: bool


class Segment(NamedTuple):
    """Calls that one extension runs, or records, together."""

    calls: list[StageCall]
    extension: str
    context: Context
    phase: Phase
    on_host: bool
    waits: bool


class Executable:
    def __init__(self, stages: Sequence[Stage], span: range, allocation: Allocation) -> None:
        self.span, self.arena_bytes = span, allocation.sizes
        own = stages[span.start : span.stop]
        self.updates = bool(own) and own[-1].phase is Phase.UPDATE
        #: The positions of the stages that exchange data with other ranks.
        self.collectives = [i for i in span if stages[i].is_collective]
        written = {ref.buffer: None for stage in own for ref in stage.outputs}
        read = {r.buffer: None for stage in own for r in stage.inputs if r.buffer not in written}
        reads = {buffer: buffer.slot for buffer in read if buffer.slot is not None}
        writes = {buffer: buffer.slot for buffer in written if buffer.slot is not None}
        #: The slots that it only reads, and those that it writes.
        self.reads, self.writes = list(reads.values()), list(writes.values())
        #: For each of `reads`, whether it is read as it was before the plan.
        self.loaded = [buffer.loaded for buffer in reads]
        self.read_memories = list(map(_memory_of, reads))
        self.write_memories = list(map(_memory_of, writes))
        self.memories = self.read_memories + self.write_memories
        self.write_dtypes = [buffer.dtype for buffer in writes]
        self.dtypes = [buffer.dtype for buffer in reads] + self.write_dtypes
        temporaries = [buffer for buffer in read | written if buffer.slot is None]
        self.arena_memories = set(map(_memory_of, temporaries))
        bases: dict[Buffer, Base] = {buffer: _memory_of(buffer) for buffer in temporaries}
        bases.update(zip(reads | writes, itertools.count()))
        groups = itertools.groupby(span, key=lambda i: _recorder(stages[i]))
        self.segments = [_segment(stages, list(group), bases, allocation) for _, group in groups]


def _segment(
    stages: Sequence[Stage], positions: list[int], bases: dict[Buffer, Base], allocation: Allocation
) -> Segment:
    start, calls = positions[0], []
    for i in positions:
        stage, after = stages[i], allocation.after[i]
        buffers = [ref.buffer for ref in stage.inputs + stage.outputs]
        own = tuple(map(bases.__getitem__, buffers))
        starts = tuple(map(allocation.offsets.get, buffers, itertools.repeat(0)))
        if start:
            after = tuple([j - start for j in after if j >= start])
        calls.append(StageCall(i, own, starts, len(stage.inputs), after, stage.is_compute_bound))
    first, function = stages[start], stages[start].function
    on_host = first.memory is HOST
    return Segment(calls, first.extension, function.context, first.phase, on_host, function.waits)


class Routes(NamedTuple):
    """All that follows from the order of a plan's stages and the places of its buffers."""

    #: For a split plan, one for forward and one for the rest.
    executables: list[Executable]
    #: The slots that its forward stages read.
    forward_slots: set[int]


def routes_of(stages: Sequence[Stage], allocation: Allocation, split: bool) -> Routes:
    forward = [stage for stage in stages if stage.phase is Phase.FORWARD]
    ends = itertools.pairwise([0, *([len(forward)] if split else []), len(stages)])
    executables = [Executable(stages, range(*span), allocation) for span in ends]
    read = {ref.buffer.slot for stage in forward for ref in stage.inputs}
    return Routes(executables, {slot for slot in read if slot is not None})


def _recorder(stage: Stage) -> object:
    """Neighbouring stages with the same recorder share a segment."""
    if stage.function.waits:
        return stage
    # The host's update stands apart, since Ctrl-C must wait for it and for nothing else.
    return (stage.extension, stage.phase is Phase.UPDATE) if stage.memory is HOST else stage.memory
