"""Places temporaries in one arena for each memory, reusing the space of those that are dead."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nnlayers.graph.extension import load_extension
from nnlayers.graph.memory import Memory
from nnlayers.graph.spec import ALIGNMENT
from nnlayers.plan.overwrite import can_overwrite
from nnlayers.plan.stage import Buffer, Ref, Stage, hazards

# Reusing space makes a stage wait for the space's last users. Where stages can overlap, small
# buffers are not worth that, and large ones rest for a few stages first, unless the arena would
# have to grow by much.
_SMALL_BYTES = 4 << 20
_SMALL_ALLOWANCE = 32 << 20
_REST_STAGES = 2
_LONG_REST_STAGES = 8  # A compute-bound stage may run late, beside those that follow it.
_HUGE_BYTES = 40 << 20


class Allocation(NamedTuple):
    offsets: dict[Buffer, int]
    sizes: dict[Memory, int]
    #: For each stage, the earlier ones that must have finished.
    after: list[tuple[int, ...]]


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._free: list[tuple[int, int]] = []
        #: A heap of dead stretches: the stage at which each is freed, its start and its bytes.
        self.resting: list[tuple[int, int, int]] = []
        #: Who last held each stretch of bytes, by its start.
        self._starts: list[int] = [0]
        self._holders: list[Buffer | None] = [None]

    def take(self, nbytes: int, position: int) -> int:
        def fitting() -> list[tuple[int, int]]:
            sizes = (end - start for start, end in self._free)
            return [(size, i) for i, size in enumerate(sizes) if size >= nbytes]

        huge = nbytes >= _HUGE_BYTES
        while self.resting and (self.resting[0][0] <= position or (huge and not fitting())):
            self._release(*heapq.heappop(self.resting)[1:])
        fits = fitting()
        if fits:
            i = min(fits)[1]
            start, end = self._free[i]
            self._free[i : i + 1] = [(start + nbytes, end)] if start + nbytes < end else []
            return start
        start = self._free.pop()[0] if self._free and self._free[-1][1] == self.size else self.size
        self.size = start + nbytes
        return start

    def _release(self, start: int, nbytes: int) -> None:
        end, i = start + nbytes, bisect.bisect(self._free, (start,))
        if i < len(self._free) and self._free[i][0] == end:
            end = self._free.pop(i)[1]
        if i and self._free[i - 1][1] == start:
            i -= 1
            start = self._free.pop(i)[0]
        self._free.insert(i, (start, end))

    def hand_over(self, start: int, nbytes: int, holder: Buffer) -> set[Buffer]:
        """Record the new holder of a stretch, and return its previous ones."""
        end = start + nbytes
        first, last = (bisect.bisect(self._starts, at) - 1 for at in (start, end))
        previous = self._holders[first : last + (self._starts[last] < end)]
        keep = first + (self._starts[first] < start)
        self._holders[keep : last + 1] = [holder, self._holders[last]]
        self._starts[keep : last + 1] = [start, end]
        return {buffer for buffer in previous if buffer is not None}


def room_for(buffer: Buffer) -> int:
    return (-(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) or 1) * ALIGNMENT


_Region = tuple[Memory | None, bool]


def temporaries(stages: Sequence[Stage]) -> dict[Buffer, list[int]]:
    """The buffers in the arena, each with the positions of the stages that use it."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    for position, stage in enumerate(stages):
        for ref in stage.inputs + stage.outputs:
            if ref.buffer.slot is None:
                users[ref.buffer].append(position)
    return users


def overwrites(stages: Sequence[Stage], users: dict[Buffer, list[int]]) -> dict[Buffer, Buffer]:
    """The temporaries that can lie on top of one that their stage is the last to read."""
    found: dict[Buffer, Buffer] = {}
    taken: set[Buffer] = set()
    for position, stage in enumerate(stages):
        for ref in stage.outputs[: len(stage.outputs) - stage.scratch]:
            is_new = ref.buffer.slot is None and users[ref.buffer][0] == position
            if is_new and (dying := _dying_input(stage, position, ref, users, taken)):
                found[ref.buffer] = dying
                taken.add(dying)
    return found


def allocate(
    stages: Sequence[Stage], reuse: bool, rooms: Sequence[int] | None = None
) -> Allocation:
    """`rooms` may give each of the `temporaries` more bytes than it needs."""
    users = temporaries(stages)
    room = dict(zip(users, map(room_for, users) if rooms is None else rooms, strict=True))
    on_top_of = overwrites(stages, users) if reuse else {}
    for buffer, below in on_top_of.items():  # Their sizes are equal, but `rooms` may not be.
        room[buffer] = room[below]
    # Large buffers lie apart, since small ones that live long would split their holes.
    regions = {buffer: (buffer.memory, room[buffer] > _SMALL_BYTES) for buffer in users}
    # Whatever took over the space of a collective's operand would wait for the other ranks.
    exchanged = {r.buffer for s in stages if s.is_collective for r in s.inputs + s.outputs}

    arenas: dict[_Region, _Arena] = defaultdict(_Arena)
    offsets: dict[Buffer, int] = {}
    releases: dict[int, list[tuple[Buffer, int]]] = defaultdict(list)
    taken_over = set(on_top_of.values())
    allowance = _SMALL_ALLOWANCE
    after = hazards(stages)
    for position, stage in enumerate(stages):
        for buffer, rest in releases.pop(position, ()):
            if buffer not in taken_over:
                stretch = position + rest, offsets[buffer], room[buffer]
                heapq.heappush(arenas[regions[buffer]].resting, stretch)
        overlaps = load_extension(stage.extension).overlaps
        for ref in stage.outputs + stage.inputs:
            buffer = ref.buffer
            if buffer.slot is not None or buffer in offsets:
                continue
            arena = arenas[regions[buffer]]
            if buffer in on_top_of:
                offsets[buffer] = offsets[on_top_of[buffer]]
            else:
                offsets[buffer] = arena.take(room[buffer], position)
            for previous in arena.hand_over(offsets[buffer], room[buffer], buffer):
                after[position].update(user for user in users[previous] if user != position)
            if overlaps and room[buffer] <= min(_SMALL_BYTES, allowance):
                allowance -= room[buffer]
            elif reuse and not (overlaps and buffer in exchanged):
                late = any(stages[user].is_compute_bound for user in users[buffer])
                rest = _LONG_REST_STAGES if late else _REST_STAGES
                releases[users[buffer][-1] + 1].append((buffer, rest if overlaps else 0))
    small = {memory: arena.size for (memory, large), arena in arenas.items() if not large}
    sizes: dict[Memory, int] = defaultdict(int)
    for (memory, _), arena in arenas.items():
        if memory is not None:
            sizes[memory] += arena.size
    for buffer in offsets:
        memory, large = regions[buffer]
        if large:
            offsets[buffer] += small.get(memory, 0)
    return Allocation(offsets, dict(sizes), [tuple(sorted(x)) for x in after])


def _dying_input(
    stage: Stage, position: int, output: Ref, users: dict[Buffer, list[int]], taken: set[Buffer]
) -> Buffer | None:
    """An input that only this stage reads, once, and that `output` can overwrite."""
    for i, ref in enumerate(stage.inputs):
        buffer = ref.buffer
        if buffer.slot is None and buffer not in taken and users[buffer][1:] == [position]:
            whole = buffer.size == output.buffer.size == output.size
            if whole and can_overwrite(stage, i, output):
                return buffer
    return None
