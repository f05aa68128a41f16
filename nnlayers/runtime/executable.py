"""Executable: what one call runs, worked out once for all the graphs that share its plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from nnlayers.graph.memory import HOST, Memory
from nnlayers.plan.allocate import Allocation
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Buffer, Ref, Stage

#: An array, and how many bytes into it. The array is the arena in a Memory, or the one at a
#: position among the executable's reads and then writes.
Location = tuple[Memory | int, int]


_memory_of: Callable[[Buffer], Memory] = attrgetter("memory")


class StageCall(NamedTuple):
    stage: Stage
    operands: list[Location]  # The inputs, then the outputs.
    after: tuple[int, ...]  # The calls of its segment that it must wait for.
    compute_bound: bool


class Segment(NamedTuple):
    """Calls that one extension runs, or records, together."""

    first: Stage
    calls: list[StageCall]
    on_host: bool


class Executable:
    def __init__(self, stages: Sequence[Stage], span: range, allocation: Allocation) -> None:
        self.allocation = allocation
        self.stages = own = stages[span.start : span.stop]
        self.starts_plan = span.start == 0
        self.updates = bool(own) and own[-1].phase is Phase.UPDATE
        self.collectives = [stage for stage in own if stage.is_collective]
        written = {ref.buffer: None for stage in own for ref in stage.outputs}
        read = {r.buffer: None for stage in own for r in stage.inputs if r.buffer not in written}
        #: The slots of the buffers that it only reads, and of those that it writes.
        self.reads = {buffer: buffer.slot for buffer in read if buffer.slot is not None}
        self.writes = {buffer: buffer.slot for buffer in written if buffer.slot is not None}
        temporaries = [buffer for buffer in read | written if buffer.slot is None]
        self._locations: dict[Buffer, Location] = {
            **{b: (_memory_of(b), allocation.offsets[b]) for b in temporaries},
            **{b: (position, 0) for position, b in enumerate(self.reads | self.writes)},
        }
        self.read_memories = list(map(_memory_of, self.reads))
        self.write_memories = list(map(_memory_of, self.writes))
        self.memories = self.read_memories + self.write_memories
        self.write_dtypes = [buffer.dtype for buffer in self.writes]
        self.arena_memories = set(map(_memory_of, temporaries))
        groups = itertools.groupby(span, key=lambda i: _recorder(stages[i]))
        self.segments = [self._segment(stages, list(group)) for _, group in groups]

    def _segment(self, stages: Sequence[Stage], positions: list[int]) -> Segment:
        first, calls, locations = positions[0], [], self._locations
        for i in positions:
            stage, after = stages[i], self.allocation.after[i]
            refs = stage.inputs + stage.outputs
            operands = [self._inside(r) if r.offset else locations[r.buffer] for r in refs]
            if first:
                after = tuple([j - first for j in after if j >= first])
            calls.append(StageCall(stage, operands, after, stage.is_compute_bound))
        return Segment(stages[first], calls, stages[first].memory is HOST)

    def _inside(self, ref: Ref) -> Location:
        base, start = self._locations[ref.buffer]
        return base, start + ref.offset * ref.buffer.dtype.itemsize


def executables(stages: Sequence[Stage], allocation: Allocation, split: bool) -> list[Executable]:
    """If `split`, one for forward and one for the rest."""
    middle = [sum(stage.phase is Phase.FORWARD for stage in stages)] if split else []
    ends = itertools.pairwise([0, *middle, len(stages)])
    return [Executable(stages, range(*span), allocation) for span in ends]


def _recorder(stage: Stage) -> object:
    """Neighbouring stages with the same recorder share a segment."""
    if stage.function.waits:
        return stage
    # The host's update stands apart, since Ctrl-C must wait for it and for nothing else.
    return (stage.extension, stage.phase is Phase.UPDATE) if stage.memory is HOST else stage.memory
