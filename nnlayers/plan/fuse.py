"""Merges formulas, reductions and copies into loops.

A group stays open until another stage reads from it. Open groups have no successors, so merging
them makes no cycle. A closed group has a level above all that it waits for, and can still take
an op that waits only for lower levels.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nnlayers.graph.elementwise import Arange, Elementwise
from nnlayers.graph.extension import load_extension
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import DType, order_of
from nnlayers.graph.views import broadcast_strides
from nnlayers.kernels.expression import (
    Expr,
    Kind,
    apply,
    argument,
    arguments_of,
    kind_of,
    reduction,
    substitute,
    with_operator,
)
from nnlayers.plan.domain import align, collapse
from nnlayers.plan.group import Group, Member, Use
from nnlayers.plan.rematerialize import Rematerializer
from nnlayers.plan.stage import Buffer, Stage

_MAX_MEMBERS = 40
_MIN_SHARED_LOAD = 64
# A row that is passed over twice cannot be split, so rows must be short or many.
_LONGEST_SINGLE_ROW = 16384
_ENOUGH_ROWS = 128


@dataclass(eq=False)
class _Task:
    """A group, or a stage that is no loop."""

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
    """With `merge` off, each formula is still made a loop, of its own."""
    fuser = _Fuser(stages, merge)
    remat = Rematerializer(stages, fuser.formulas, fuser.counters, split)
    live: set[Buffer] = set()
    needed: list[Group | Stage] = []
    for task in reversed(fuser.ordered()):
        if task.group is None:
            if any(ref.buffer in live or ref.buffer.slot is not None for ref in task.stage.outputs):
                live.update(ref.buffer for ref in task.stage.inputs)
                needed.append(task.stage)
            continue
        group = remat.improve(task.group, live) if merge and rematerialize else task.group
        read, stored = group.resolve(live)
        if not stored:
            continue
        following = needed[-1] if needed and merge else None
        if isinstance(following, Group) and (both := fuser.side_by_side(group, following)):
            group, (read, stored) = both, both.resolve(live)
            needed.pop()
        live.update(use.buffer for use in read if use.buffer not in fuser.counters)
        needed.append(group)

    in_memory = live | {r.buffer for s in stages for r in s.outputs if r.buffer.slot is not None}
    return [
        item.as_stage(live, in_memory, fuser.counters) if isinstance(item, Group) else item
        for item in reversed(needed)
    ]


def _same_place(a: Stage, b: Stage) -> bool:
    return a.phase is b.phase and a.extension == b.extension and a.memory is b.memory


class _Fuser:
    def __init__(self, stages: Sequence[Stage], merge: bool) -> None:
        #: Buffers that hold 0, 1, 2, ..., and those that hold one known value.
        self.counters: set[Buffer] = set()
        self._constants: dict[Buffer, Expr] = {}
        #: The formula that fills each buffer, as a group of its own.
        self.formulas: dict[Buffer, Group] = {}
        counts = Counter(ref.buffer for stage in stages for ref in stage.outputs)
        self._read_counts = Counter(ref.buffer for stage in stages for ref in stage.inputs)
        self._pieced = {buffer for buffer, count in counts.items() if count > 1}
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
        for position, stage in enumerate(stages):
            self._add(_Task(position, stage, self._group_of(position, stage)), merge)

    def _group_of(self, position: int, stage: Stage) -> Group | None:
        function = stage.function
        if not load_extension(stage.extension).generates_loops:
            return None
        if not isinstance(function, (Elementwise, Reduce, Arange)):
            return None
        leading = stage.inputs[0] if isinstance(function, Reduce) else stage.outputs[0]
        shape = leading.shape
        reads, writes = (
            [
                Use(r.buffer, broadcast_strides(r.shape, r.strides, len(shape)), r.offset)
                for r in refs
            ]
            for refs in (stage.inputs, stage.outputs)
        )
        reduced = [False] * len(shape)
        real = function.context.wide_dtype
        if isinstance(function, Reduce):
            reduced = [axis in function.axes and n > 1 for axis, n in enumerate(shape)]
            value = argument(0, kind_of(writes[0].buffer.dtype))
            results: tuple[Expr, ...] = (reduction(function.op, value) if any(reduced) else value,)
        elif isinstance(function, Arange):
            counter = replace(writes[0].buffer, slot=None)
            self.counters.update((counter, writes[0].buffer))
            reads, results = (
                [writes[0]._replace(buffer=counter)],
                (argument(0, kind_of(counter.dtype)),),
            )
        else:
            results, real = function.values, function.real

        known = {
            e: self._constants[reads[e.payload].buffer]
            for e in arguments_of(results)
            if reads[e.payload].buffer in self._constants
        }
        results = substitute(results, known) if known else results
        results = self._repeatable(results, [use.buffer for use in writes], real)
        used = arguments_of(results)
        kept = sorted({e.payload for e in used})
        results = substitute(results, {e: argument(kept.index(e.payload), e.kind) for e in used})
        member = Member(position, stage, results, tuple(reads[i] for i in kept), tuple(writes))

        order = order_of(leading.strides) if all(leading.strides) else range(len(shape))
        mapping = collapse(shape, order, [use.strides for use in (*member.reads, *writes)], reduced)
        group = Group(shape, tuple(reduced), real, [member]).mapped(mapping)
        if any(group.reduced):
            row = math.prod(n for n, flag in zip(group.shape, group.reduced, strict=True) if flag)
            parallel = row <= _LONGEST_SINGLE_ROW or group.size // row >= _ENOUGH_ROWS
            group.rowwise = group.reduced[-1] and parallel
        elif writes[0].buffer not in self._pieced:
            for use, result in zip(writes, results, strict=True):
                self.formulas[use.buffer] = group
                if not kept and real == function.context.wide_dtype:
                    self._constants[use.buffer] = result
        return group

    def _repeatable(
        self, results: Sequence[Expr], buffers: Sequence[Buffer], real: DType
    ) -> tuple[Expr, ...]:
        """A formula's results, in a form that gives the same bits in whichever loop it lands."""
        if all(buffer.dtype.name == "bfloat16" for buffer in buffers) and real.itemsize == 4:
            results = with_operator(results, "tanh", "coarse_tanh")
        return tuple(
            apply("rounded_mul", *e.args)
            if e.op == "mul" and e.kind is Kind.FLOAT and self._read_counts[buffer] > 1
            else e
            for e, buffer in zip(results, buffers, strict=True)
        )

    def _add(self, task: _Task, merge: bool) -> None:
        stage, group = task.stage, task.group
        reads = [ref.buffer for ref in stage.inputs]
        if group is not None:
            reads = [
                use.buffer for use in group.members[0].reads if use.buffer not in self.counters
            ]
        writes = [ref.buffer for ref in stage.outputs]
        barriers = [w for b in writes if b in self._fills for w in self._writers.get(b, [])[:1]]
        for buffer in self._pieced.intersection(reads):
            # Many pieces come from few groups, and may have many readers.
            self._writers[buffer] = list(dict.fromkeys(w.current() for w in self._writers[buffer]))
            barriers += self._writers[buffer]
        producers = [w for b in reads if b not in self._pieced for w in self._writers.get(b, ())]
        if stage.function.collective:
            barriers += self._collectives[-1:]
            self._collectives.append(task)
        task.after.update(barriers, producers)
        for barrier in barriers:
            barrier.current().close()

        self._tasks.append(task)
        if group is not None and merge:
            places = [(use.buffer, use.offset) for use in group.members[0].reads]
            siblings = [self._readers[place] for place in places if place in self._readers]
            task = self._merge(task, producers, siblings, {b.current() for b in barriers})
            for use in group.members[0].reads:
                loaded = all(use.strides) and use.buffer not in self.counters
                if loaded and group.size >= _MIN_SHARED_LOAD:
                    self._readers[use.buffer, use.offset] = task
        for other in task.waits_for():
            other.close()
        if group is None:
            task.close()
        for buffer in writes:
            self._writers.setdefault(buffer, []).append(task)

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
        if not _same_place(earlier.stage, later.stage):
            return later
        group = self._joined(earlier.group, later.group)
        if group is None:
            return later
        earlier.group, earlier.first = group, min(earlier.first, later.first)
        earlier.after |= later.after
        later.merged_into, later.group = earlier, None
        return earlier

    def side_by_side(self, earlier: Group, later: Group) -> Group | None:
        """Two independent reductions as one loop, if rematerialising gave them a common load."""
        a, b = (next(m.stage for m in group.members if m.stores) for group in (earlier, later))
        if not (any(earlier.reduced) and any(later.reduced) and _same_place(a, b)):
            return None
        written = {use.buffer for member in earlier.members for use in member.writes}
        if any(use.buffer in written for m in later.members for use in m.reads + m.writes):
            return None
        return self._joined(earlier, later)

    def _needs_whole(self, group: Group, writer: Group) -> bool:
        """Whether `group` reads or fills a buffer of which `writer` writes a piece."""
        pieced = self._pieced.intersection(u.buffer for m in writer.members for u in m.writes)
        return any(
            any(use.buffer in pieced for use in member.reads)
            or any(self._fills.get(buffer) is member.stage for buffer in pieced)
            for member in group.members
        )

    def _joined(self, earlier: Group, later: Group) -> Group | None:
        if earlier.real != later.real or len(earlier.members) + len(later.members) > _MAX_MEMBERS:
            return None
        if self._needs_whole(earlier, later) or self._needs_whole(later, earlier):
            return None
        touched = {(u.buffer, u.offset): u for m in earlier.members for u in m.reads + m.writes}
        shared = [
            use
            for member in later.members
            for use in member.reads
            if (use.buffer, use.offset) in touched and use.buffer not in self.counters
        ]
        if not shared:
            return None
        produced = {use.buffer for member in earlier.members for use in member.writes}
        anchor = max(shared, key=lambda use: (later.reach(use), use.buffer in produced))
        before = touched[anchor.buffer, anchor.offset]
        sides = [(earlier.shape, before.strides), (later.shape, anchor.strides)]
        swapped = later.size > earlier.size
        mappings = align(*sides[swapped], *sides[not swapped])
        if mappings is None:
            return None
        first, second = earlier.mapped(mappings[swapped]), later.mapped(mappings[not swapped])
        large, small = (second, first) if swapped else (first, second)

        if earlier.size != later.size:
            repeated = tuple(source is None for source in mappings[1].sources)
            if any(small.reduced) or repeated != large.reduced:
                return None
        elif any(large.reduced) and any(small.reduced) and large.reduced != small.reduced:
            return None
        reducing = large if any(large.reduced) else small
        rowwise = first.rowwise or second.rowwise
        written = {use.buffer: use for member in first.members for use in member.writes}
        for member in second.members:
            whole = any(all(use.strides) for use in member.reads + member.writes)
            for use in member.reads:
                if use.buffer in written:
                    sweeps_again = whole and not all(use.strides)
                    if use != written[use.buffer] or (sweeps_again and not rowwise):
                        return None
        members = first.members + second.members
        return Group(first.shape, reducing.reduced, first.real, members, rowwise)

    def ordered(self) -> list[_Task]:
        """Each task after those it waits for, and otherwise in the order of the program."""
        tasks = [task for task in self._tasks if task.merged_into is None]
        waiting = {task: len(task.waits_for()) for task in tasks}
        followers: dict[_Task, list[_Task]] = {task: [] for task in tasks}
        for task in tasks:
            for other in task.waits_for():
                followers[other].append(task)
        ready = [(task.first, task) for task in tasks if not waiting[task]]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for task in followers[order[-1]]:
                waiting[task] -= 1
                if not waiting[task]:
                    heapq.heappush(ready, (task.first, task))
        assert len(order) == len(tasks)
        for task in self._tasks:
            task.after.clear()  # Merging made cycles, which would keep the users' Functions alive.
        return order
