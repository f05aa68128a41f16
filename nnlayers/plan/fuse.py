"""Merges generated kernels whose domains agree.

A group stays open until another stage reads from it. Open groups have no successors, so merging
them makes no cycle. A closed group has a level above all that it waits for, and can still take
a kernel that waits only for lower levels.
"""

from __future__ import annotations

import graphlib
import heapq
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress

from nnlayers.ir.kernel import Axis, KernelIR
from nnlayers.plan.domain import align
from nnlayers.plan.group import Group
from nnlayers.plan.kernels import as_groups, stored_values
from nnlayers.plan.pattern import Pattern, remembered
from nnlayers.plan.rematerialize import Rematerializer
from nnlayers.plan.stage import Buffer, Stage, write_counts

_MAX_MEMBERS = 40
#: CUDA passes a kernel 4 KB of parameters, and half of that is left for numbers.
_MAX_ARRAYS = 256
_MIN_SHARED_LOAD = 64


@dataclass(eq=False)
class _Task:
    """A group, a stage that has a kernel of its own, or a join, which only waits for others."""

    #: Its place in the program. A join's is negative, so that it is done as soon as it can be.
    first: int
    stage: Stage
    group: Group | None
    after: set[_Task] = field(default_factory=set)
    level: int | None = None
    merged_into: _Task | None = None

    def current(self) -> _Task:
        task = self
        while task.merged_into is not None:
            task = task.merged_into
        return task

    def waits_for(self) -> set[_Task]:
        return {task.current() for task in self.after} - {self}

    def close(self) -> int:
        if self.level is None:
            same_phase = [t for t in self.waits_for() if t.stage.phase is self.stage.phase]
            self.level = 1 + max((task.level or 0 for task in same_phase), default=0)
        return self.level


def fuse(stages: Sequence[Stage], *, merge: bool, rematerialize: bool, split: bool) -> list[Stage]:
    """With `merge` off, each generated function still becomes a kernel, of its own."""
    groups = as_groups(stages)
    fuser = _Fuser(stages, groups, merge)
    remat = Rematerializer(stages, groups, split)
    live: set[Buffer] = set()
    needed: list[Group | Stage] = []
    for task in reversed(fuser.ordered()):
        if task.group is None:
            if any(ref.buffer in live or ref.buffer.slot is not None for ref in task.stage.outputs):
                live.update(ref.buffer for ref in task.stage.inputs)
                needed.append(task.stage)
            continue
        group = remat.improve(task.group, live) if merge and rematerialize else task.group
        if (loads := group.loads(live)) is None:
            continue
        following = needed[-1] if needed and merge else None
        if isinstance(following, Group) and (both := fuser.side_by_side(group, following)):
            group = both
            needed.pop()
        live.update(buffer for buffer, _ in loads)
        needed.append(group)

    in_memory = stored_values(stages, live)
    kernels: dict[Hashable, KernelIR] = {}
    return [
        x.as_stage(live, in_memory, kernels) if isinstance(x, Group) else x
        for x in reversed(needed)
    ]


def _same_place(a: Stage, b: Stage) -> bool:
    return a.phase is b.phase and a.extension == b.extension and a.memory is b.memory


class _Fuser:
    def __init__(
        self, stages: Sequence[Stage], groups: Sequence[Group | None], merge: bool
    ) -> None:
        #: The buffers that several stages write, a piece each.
        self._pieced = {buffer for buffer, count in write_counts(stages).items() if count > 1}
        #: For a buffer made of pieces, the stage that first fills all of it, if one does.
        self._fills = {
            ref.buffer: stage
            for stage in stages
            for ref in stage.outputs
            if ref.buffer in self._pieced and ref.size == ref.buffer.size
        }
        self._writers: dict[Buffer, list[_Task]] = {}
        self._readers: dict[tuple[Buffer, int], _Task] = {}
        self._tasks: list[_Task] = []
        self._collectives: list[_Task] = []
        for order, (stage, group) in enumerate(zip(stages, groups, strict=True)):
            self._add(_Task(order, stage, group), merge)

    def _add(self, task: _Task, merge: bool) -> None:
        stage, group = task.stage, task.group
        reads = [ref.buffer for ref in stage.inputs] if group is None else group.read
        writes = [ref.buffer for ref in stage.outputs]
        barriers = [w for b in writes if b in self._fills for w in self._writers.get(b, [])[:1]]
        for buffer in self._pieced.intersection(reads):
            barriers.append(self._join(self._writers[buffer]))
        producers = [w for b in reads if b not in self._pieced for w in self._writers.get(b, ())]
        if stage.is_collective:
            barriers += self._collectives[-1:]
            self._collectives.append(task)
        task.after.update(barriers, producers)
        for barrier in barriers:
            barrier.current().close()

        self._tasks.append(task)
        if group is not None and merge:
            accesses = group.pattern.reads
            places = [(group.buffers[x.array], group.starts[x.array] + x.offset) for x in accesses]
            siblings = [self._readers[place] for place in places if place in self._readers]
            task = self._merge(task, producers, siblings, {b.current() for b in barriers})
            for x, place in zip(accesses, places, strict=True):
                if all(x.strides) and group.pattern.size >= _MIN_SHARED_LOAD:
                    self._readers[place] = task
        for other in task.waits_for():
            other.close()
        if group is None:
            task.close()
        for buffer in writes:
            self._writers.setdefault(buffer, []).append(task)

    def _join(self, writers: list[_Task]) -> _Task:
        """Puts one task in place of a buffer's `writers`, so that each reader waits only once."""
        if len(writers) > 1:
            last = writers[-1]
            levels = {task.current(): task.current().close() for task in writers}
            level = max(n for task, n in levels.items() if task.stage.phase is last.stage.phase)
            writers[:] = [_Task(-len(self._tasks), last.stage, None, set(writers), level)]
            self._tasks += writers
        return writers[0]

    def _merge(
        self, task: _Task, producers: list[_Task], siblings: list[_Task], barriers: set[_Task]
    ) -> _Task:
        for other in producers + siblings:
            if other.current().level is None:
                task = self._try_merging(other.current(), task)
        waited = [t for t in task.waits_for() if t.stage.phase is task.stage.phase]
        levels = sorted((other.close() for other in waited), reverse=True)
        if levels and levels[0] not in levels[1:]:
            latest = next(other for other in waited if other.level == levels[0])
            if latest not in barriers:
                task = self._try_merging(latest, task)
        return task

    def _try_merging(self, earlier: _Task, later: _Task) -> _Task:
        if earlier is later or earlier.group is None or later.group is None:
            return later
        group = self._joined(earlier.group, later.group)
        if group is None:
            return later
        earlier.group, earlier.first = group, min(earlier.first, later.first)
        earlier.after |= later.after
        later.merged_into, later.group = earlier, None
        return earlier

    def side_by_side(self, earlier: Group, later: Group) -> Group | None:
        """Two independent reductions as one kernel, if rematerialising gave them a common load."""
        if Axis.REDUCE not in earlier.pattern.axes or Axis.REDUCE not in later.pattern.axes:
            return None
        independent = set(earlier.written).isdisjoint(later.read + later.written)
        return self._joined(earlier, later) if independent else None

    def _needs_whole(self, group: Group, writer: Group) -> bool:
        """Whether `group` reads or fills a buffer of which `writer` writes a piece."""
        pieced = self._pieced.intersection(group.buffers).intersection(writer.written)
        return any(b in group.read or self._fills.get(b) in group.stages for b in pieced)

    def _joined(self, earlier: Group, later: Group) -> Group | None:
        if not _same_place(earlier.stages[0], later.stages[0]):
            return None
        if self._needs_whole(earlier, later) or self._needs_whole(later, earlier):
            return None
        return earlier.joined(later, _combined)

    def ordered(self) -> list[_Task]:
        """Each task after those it waits for, and otherwise in the order of the program."""
        tasks = [task for task in self._tasks if task.merged_into is None]
        sorter = graphlib.TopologicalSorter({task: task.waits_for() for task in tasks})
        sorter.prepare()
        ready: list[tuple[int, _Task]] = []
        order = []
        while sorter.is_active():
            for task in sorter.get_ready():
                heapq.heappush(ready, (task.first, task))
            order.append(heapq.heappop(ready)[1])
            sorter.done(order[-1])
        for task in self._tasks:
            task.after.clear()  # Merging made cycles, which would keep the users' Functions alive.
        return [task for task in order if task.first >= 0]


@remembered
def _combined(earlier: Pattern, later: Pattern) -> Pattern | None:
    """The members of both, if one kernel can hold them."""
    arrays = len(earlier.reads + earlier.writes + later.reads + later.writes)
    if len(earlier.members + later.members) > _MAX_MEMBERS or arrays > _MAX_ARRAYS:
        return None
    if earlier.real != later.real or (aligned := _on_one_domain(earlier, later)) is None:
        return None
    first, second, axes = aligned
    rowwise = first.rowwise or second.rowwise
    written = {x.array: x for x in first.writes}
    for member in second.members:
        whole = any(all(x.strides) for x in member.reads + member.writes)
        for x in member.reads:
            if x.array in written:
                sweeps_again = whole and not all(x.strides)
                if x != written[x.array] or x.guards or (sweeps_again and not rowwise):
                    return None
    members, sealed = first.members + second.members, first.sealed or second.sealed
    return Pattern(first.shape, axes, first.real, members, rowwise, sealed)


def _on_one_domain(
    earlier: Pattern, later: Pattern
) -> tuple[Pattern, Pattern, tuple[Axis, ...]] | None:
    """Both over the same axes, and those axes' kinds, if their domains agree.

    Reshapes split and join axes, so their axes are matched through a buffer that both touch.
    """
    touched = {(x.array, x.offset): x for m in earlier.members for x in m.reads + m.writes}
    shared = [x for x in later.reads if (x.array, x.offset) in touched]
    if not shared or Axis.SCAN in earlier.axes + later.axes:
        return None
    produced = {x.array for x in earlier.writes}

    anchor = max(
        shared, key=lambda x: (math.prod(compress(later.shape, x.strides)), x.array in produced)
    )
    strides = {earlier: touched[anchor.array, anchor.offset].strides, later: anchor.strides}
    large, small = (later, earlier) if later.size > earlier.size else (earlier, later)
    if (mappings := align(large.shape, strides[large], small.shape, strides[small])) is None:
        return None
    mapped = {large: large.mapped(mappings[0]), small: small.mapped(mappings[1])}

    axes, others = mapped[large].axes, mapped[small].axes
    if large.size != small.size:  # The small one runs once for each row of the large one.
        repeated = tuple(source is None for source in mappings[1].sources)
        fits = Axis.REDUCE not in others and repeated == mapped[large].reduced and not small.sealed
    elif large.sealed or small.sealed:
        fits = Axis.REDUCE not in axes + others
    else:
        axes = axes if Axis.REDUCE in axes else others
        fits = Axis.REDUCE not in others or others == axes
    return (mapped[earlier], mapped[later], axes) if fits else None
