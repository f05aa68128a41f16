"""Binding: a plan with its arena and one graph's storages, ready to run and to replay."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

from nnlayers.graph.extension import Task, load_extension
from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.spec import Array
from nnlayers.graph.storage import ClearedError, Storage, tick
from nnlayers.plan.job import Keep
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Stage, wants_addresses
from nnlayers.plan.trace import Trace
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.executable import Executable, StageCall
from nnlayers.runtime.interrupts import deferral
from nnlayers.runtime.lockstep import Lockstep
from nnlayers.runtime.plans import Plan

_NOT_KEPT = (
    "the values of this {} result were not kept, because of a clear flag, `recompute` or "
    "nn.compile: set `.persistent = True` on it before running"
)
_GRADIENT_NOT_KEPT = (
    "this gradient was not kept: set `.persistent = True` on an intermediate Variable, or pass "
    "keep_grads=True to nn.compile for a leaf's"
)
_FAILED = "the last run that should have computed this raised an error"
#: Called after each stage with its arrays, in place of replaying.
Inspector = Callable[[Stage, Callable[[], None], Sequence[Array]], None]


class Binding:
    """Holds no Variable, so that a root can own it. A split plan has two parts, others one."""

    def __init__(self, plan: Plan, trace: Trace, arena: Arena | None = None) -> None:
        self.plan = plan
        self.storages = [*trace.slots, *plan.constants]
        self.gradients = [x.grad._storage for x in trace.trained]
        options = trace.job.options
        arena = arena or Arena()
        dropped = [
            (storage, _NOT_KEPT.format(node.name))
            for storage, node in trace.computed.items()
            if storage not in trace.kept
        ]
        gradients = trace.dropped_grads + ([] if options.keep_grads else trace.trained)
        dropped_grads = [(x.grad._storage, _GRADIENT_NOT_KEPT) for x in gradients]
        loaded = map(self.storages.__getitem__, plan.forward_slots)
        #: The storages from which forward computes.
        self.inputs = trace.given_storages.intersection(loaded)
        detached = _detached(plan, trace) if trace.overlaps else {}
        if options.split:
            forward, backward = plan.executables
            self.parts = [
                Part(forward, self.storages, arena, detached, dropped, True),
                Part(backward, self.storages, arena, detached, dropped_grads, False),
            ]
        else:
            (whole,) = plan.executables
            freed = dropped if options.forward or options.backward is Keep.NONE else []
            dropped, stamps = freed + dropped_grads, bool(options.forward)
            self.parts = [Part(whole, self.storages, arena, detached, dropped, stamps)]
        self.recomputed = [] if options.forward else _recomputed_pairs(plan, trace)

    def check_recomputation(self) -> None:
        for pair in self.recomputed:
            check_unchanged(*pair)


def check_unchanged(name: str, source: Storage, result: Storage, strict: bool) -> None:
    """Raise unless `source` would give `result` again. If `strict`, views of it count too."""
    time = result.written
    if time and (source.may_differ_from(time) if strict else source.written > time):
        raise ClearedError(
            f"backward needs the cleared result of {name}, whose input may have changed since: "
            "call forward again, with no clear flag"
        )


def _recomputed_pairs(plan: Plan, trace: Trace) -> list[tuple[str, Storage, Storage, bool]]:
    pairs = []
    overwritten = {n._sources[i]._data._storage for n in trace.nodes for i in n._writes}
    for number, node in enumerate(trace.nodes):
        result = trace.results[node][0]
        storage = result._data._storage
        if number in plan.computed_nodes and storage in trace.computed and not storage.has_value:
            sources = (x._data._storage for x in node._sources)
            strict = not result._recompute
            pairs += [(node.name, s, storage, strict) for s in sources if s not in overwritten]
    return pairs


class _Detached:
    """A storage that a plan reads from a copy, since it writes that memory through another."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._copy = storage, Storage(0)

    def refresh(self) -> None:
        if not self._storage.current:
            self._storage.read(HOST)
        self._copy = self._storage.duplicate(self._copy)

    def read(self, memory: Memory) -> Array:
        return self._copy.read(memory)


def _detached(plan: Plan, trace: Trace) -> dict[Storage, _Detached]:
    written = {ref.buffer.slot for stage in plan.stages for ref in stage.outputs}
    read = {ref.buffer.slot for stage in plan.stages for ref in stage.inputs if ref.buffer.loaded}
    return {
        other: _Detached(other)
        for storage, others in trace.overlaps.items()
        for other, _ in others
        # A span is read from a copy as it is.
        if trace.slots[storage] in written and trace.slots[other] in read and other.base is other
    }


class Part:
    """An executable on one graph's storages. It is recorded once it runs twice on the same arrays.

    With `stamps`, the storages that it drops count as computed by it.
    """

    def __init__(
        self,
        executable: Executable,
        storages: Sequence[Storage],
        arena: Arena,
        detached: Mapping[Storage, _Detached],
        dropped: Sequence[tuple[Storage, str]],
        stamps: bool,
    ) -> None:
        self.executable = executable
        self._arena, self._dropped, self._stamps = arena, dropped, stamps
        self._sources: list[Storage | _Detached] = [
            detached.get(storages[slot], storages[slot]) if buffer.loaded else storages[slot]
            for buffer, slot in executable.reads.items()
        ]
        self._targets = list(map(storages.__getitem__, executable.writes.values()))
        self._readers = list(map(operator.attrgetter("read"), self._sources))
        self._writers = list(map(operator.attrgetter("write"), self._targets))
        # The second part of a split plan goes on with the copies of the first.
        self._detached = list(detached.values()) if executable.starts_plan else []
        targets = zip(self._targets, executable.write_memories, strict=True)
        #: Shared memory that a device writes to a copy of.
        self._copied_back = [s for s, memory in targets if s.lent not in (None, memory)]
        self._lockstep = Lockstep.of(executable.collectives) if executable.collectives else None
        self.forget_arrays()

    def forget_arrays(self) -> None:
        #: The arrays of the last run: those of the sources, then those of the targets.
        self._arrays: list[Array] = [None] * (len(self._sources) + len(self._targets))
        self.vacate()

    def vacate(self) -> None:
        self._tasks: list[list[Task]] | None = None  # For each segment.
        self._replays: list[Callable[[], None]] | None = None

    def run(self, hot: bool = False, inspector: Inspector | None = None) -> int:
        """Returns the time with which everything that it computed is stamped."""
        executable = self.executable
        if executable.updates and not deferral.depth:
            with deferral:
                return self.run(hot, inspector)
        for detached in self._detached:
            detached.refresh()
        if self._tasks is None:
            self._reserve()
        # Every step pays for these two loops, so `map` runs them.
        arrays = list(map(operator.call, self._readers, executable.read_memories))
        time = tick()
        memories, dtypes = executable.write_memories, executable.write_dtypes
        times, spares = itertools.repeat(time), self._arrays[len(arrays) :]
        try:
            arrays += map(operator.call, self._writers, memories, dtypes, times, spares)
            self._launch(arrays, hot, inspector)
        except BaseException:
            self._undo_writes(arrays)
            raise
        for storage in self._copied_back:
            storage.read(storage.lent or HOST)
        for storage, reason in self._dropped:
            if storage.cleared is None:
                storage.clear(reason)
            if self._stamps:
                # Results are older than an update, so that no backward computes them again.
                storage.written = time - executable.updates
        return time

    def _reserve(self) -> None:
        """Allocate everything first, so that running out of memory changes no storage."""
        executable = self.executable
        spares = self._arrays[len(self._sources) :]
        targets = zip(
            self._targets, executable.write_memories, executable.write_dtypes, strict=True
        )
        try:
            for read, memory in zip(self._readers, executable.read_memories, strict=True):
                read(memory)
            for i, (storage, memory, dtype) in enumerate(targets):
                if spares[i] is None and (memory not in storage.copies or storage.dtype != dtype):
                    spares[i] = memory.allocate(storage.size, dtype)
            for memory in executable.arena_memories:
                self._arena.reserve(memory, executable.allocation.sizes[memory], self)
        except MemoryError as error:
            spares.clear()  # The traceback would hold them.
            raise MemoryError(self._needs(memory)) from error
        self._arrays[len(self._sources) :] = spares

    def _needs(self, memory: Memory) -> str:
        temporaries = self.executable.allocation.sizes.get(memory, 0)
        buffers = self.executable.reads | self.executable.writes
        stored = sum({b.slot: b.nbytes for b in buffers if b.memory is memory}.values())
        return (
            f"this step needs {(stored + temporaries) / 2**20:,.1f} MiB of {memory.name} memory, "
            f"{temporaries / 2**20:,.1f} MiB of it for temporaries, and that much is not free: use "
            "a smaller batch, accumulate=, a 16-bit type_config or nn.recompute()"
        )

    def _undo_writes(self, arrays: list[Array]) -> None:
        """After an error, what was updated in place stays, and other outputs hold nothing."""
        sources = zip(self._sources, self.executable.read_memories, arrays, strict=False)
        read = {storage: (memory, array) for storage, memory, array in sources}
        for storage in self._targets:
            if storage.lent:
                continue  # Its memory stays shared.
            if storage in read:
                memory, array = read[storage]
                if array is not storage.copies.get(memory):
                    storage.view = None
                storage.dtype, storage.current = array.dtype, (memory,)
                storage.copies = {memory: array}
            else:
                storage.clear(_FAILED)

    def _launch(self, arrays: list[Array], hot: bool, inspector: Inspector | None) -> None:
        repeated = self._tasks is not None and all(map(operator.is_, arrays, self._arrays))
        if not repeated:
            self._arrays, self._tasks, self._replays = arrays, None, None
        if self._lockstep and not self._lockstep.agree(repeated and inspector is None):
            repeated, hot, self._replays = False, False, None
        if inspector is not None:
            self._inspect(inspector)
            return
        segments, runs = self.executable.segments, self._replays
        if runs is None:
            if self._tasks is None:
                with collector_paused():
                    self._tasks = [self._tasks_of(segment.calls) for segment in segments]
            firsts = [segment.first for segment in segments]
            runs = list(map(_recorded if repeated or hot else _unrecorded, firsts, self._tasks))
            self._replays = runs if repeated or hot else None
        # Nothing can interrupt the launch of one CUDA graph.
        atomic = self._replays and len(runs) == 1 and not segments[0].on_host
        if atomic or not self.executable.updates:
            for run in runs:
                run()
            return
        for (first, _, on_host), run in zip(segments, runs, strict=True):
            # A device's stages are only queued, so waiting for all of them costs little.
            if first.phase is Phase.UPDATE or not on_host:
                deferral.begin()
            run()

    def _inspect(self, inspector: Inspector) -> None:
        calls = [call for segment in self.executable.segments for call in segment.calls]
        for call, task in zip(calls, self._tasks_of(calls), strict=True):
            stage = call.stage
            if stage.phase is Phase.UPDATE:
                deferral.begin()
            runner = _unrecorded if stage.is_collective else _recorded
            outputs = self._views(call)[len(stage.inputs) :]
            inspector(stage, runner(stage, [Task(task.run, ())]), outputs)

    def _tasks_of(self, calls: Sequence[StageCall]) -> list[Task]:
        tasks, addresses = [], functools.cache(self._address_of)
        for call in calls:
            stage, operands, after, compute_bound = call
            forward, count = stage.function.forward, len(stage.inputs)
            if wants_addresses(forward):
                arrays = tuple([addresses(base) + start for base, start in operands])
            else:
                arrays = self._views(call)
            run = functools.partial(forward, arrays[:count], arrays[count:])
            tasks.append(Task(run, after, compute_bound))
        return tasks

    def _array_at(self, base: Memory | int) -> tuple[Memory, Array]:
        if isinstance(base, int):
            return self.executable.memories[base], self._arrays[base]
        return base, self._arena.blocks[base]

    def _address_of(self, base: Memory | int) -> int:
        memory, flat = self._array_at(base)
        return memory.address(flat)

    def _views(self, call: StageCall) -> tuple[Array, ...]:
        views = []
        refs = call.stage.inputs + call.stage.outputs
        for ref, (base, start) in zip(refs, call.operands, strict=True):
            memory, flat = self._array_at(base)
            views.append(memory.view(flat, start, ref.spec))
        return tuple(views)


def _unrecorded(first: Stage, tasks: list[Task]) -> Callable[[], None]:
    return functools.partial(load_extension(first.extension).run, tasks, first.function.context)


def _recorded(first: Stage, tasks: list[Task]) -> Callable[[], None]:
    if first.function.waits:
        return _unrecorded(first, tasks)
    return load_extension(first.extension).record(tasks, first.function.context)
