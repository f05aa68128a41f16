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
from nnlayers.plan.stage import Buffer, Stage, wants_addresses

_memory_of: Callable[[Buffer], Memory] = attrgetter("memory")


class StageCall(NamedTuple):
    position: int  # Among the plan's stages.
    #: Where its inputs and its outputs are among the executable's operands.
    inputs: slice
    outputs: slice
    takes_addresses: bool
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
        self.write_dtypes = [buffer.dtype for buffer in writes]
        self.dtypes = [buffer.dtype for buffer in reads] + self.write_dtypes
        temporaries = [buffer for buffer in read | written if buffer.slot is None]
        self.arena_memories = list(dict.fromkeys(map(_memory_of, temporaries)))
        #: Those of its arrays, which are its reads, its writes and then the arena's blocks.
        self.memories = self.read_memories + self.write_memories + self.arena_memories

        arrays = dict(zip(reads | writes, itertools.count()))
        blocks = dict(zip(self.arena_memories, itertools.count(len(arrays))))
        arrays.update({buffer: blocks[_memory_of(buffer)] for buffer in temporaries})
        buffers = [ref.buffer for stage in own for ref in stage.inputs + stage.outputs]
        #: For the operands of all stages in turn: the buffer's array, and its first byte there.
        self.bases = list(map(arrays.__getitem__, buffers))
        self.starts = list(map(allocation.offsets.get, buffers, itertools.repeat(0)))

        calls = _calls(stages, span, allocation)
        groups = itertools.groupby(calls, key=lambda call: _recorder(stages[call.position]))
        self.segments = [_segment(stages, list(group)) for _, group in groups]
        operands = (slice(c.inputs.start, c.outputs.stop) for c in calls if c.takes_addresses)
        #: The arrays whose addresses some stage takes.
        self.addressed = {base for each in operands for base in self.bases[each]}


def _calls(stages: Sequence[Stage], span: range, allocation: Allocation) -> list[StageCall]:
    calls, end = [], 0
    for i in span:
        stage = stages[i]
        inputs = slice(end, end + len(stage.inputs))
        outputs = slice(inputs.stop, end := inputs.stop + len(stage.outputs))
        by_address, after = wants_addresses(stage.function.forward), allocation.after[i]
        calls.append(StageCall(i, inputs, outputs, by_address, after, stage.is_compute_bound))
    return calls


def _segment(stages: Sequence[Stage], calls: list[StageCall]) -> Segment:
    start = calls[0].position
    if start:
        calls = [c._replace(after=tuple(j - start for j in c.after if j >= start)) for c in calls]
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
