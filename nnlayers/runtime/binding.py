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
from nnlayers.plan.stage import Stage
from nnlayers.plan.trace import Trace
from nnlayers.runtime.arena import Arena
from nnlayers.runtime.collector import collector_paused
from nnlayers.runtime.executable import Executable, Segment
from nnlayers.runtime.interrupts import deferral
from nnlayers.runtime.lockstep import Lockstep
from nnlayers.runtime.plans import Plan
from nnlayers.runtime.program import Program
from nnlayers.runtime.tasks import Operands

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
        loaded = map(self.storages.__getitem__, plan.program.routes.forward_slots)
        #: The storages from which forward computes.
        self.inputs = trace.given_storages.intersection(loaded)
        detached = _detached(plan, trace) if trace.overlaps else {}
        part = functools.partial(Part, plan.program, self.storages, arena, detached)
        if options.split:
            forward, backward = plan.program.routes.executables
            self.parts = [part(forward, dropped, True), part(backward, dropped_grads, False)]
        else:
            (whole,) = plan.program.routes.executables
            freed = dropped if options.forward or options.backward is Keep.NONE else []
            dropped, stamps = freed + dropped_grads, bool(options.forward)
            self.parts = [part(whole, dropped, stamps)]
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
        program: Program,
        storages: Sequence[Storage],
        arena: Arena,
        detached: Mapping[Storage, _Detached],
        executable: Executable,
        dropped: Sequence[tuple[Storage, str]],
        stamps: bool,
    ) -> None:
        self.program, self.executable = program, executable
        self._arena, self._dropped, self._stamps = arena, dropped, stamps
        sources = map(storages.__getitem__, executable.reads)
        self._sources: list[Storage | _Detached] = list(sources)
        for i, slot in enumerate(executable.reads) if detached else ():
            if executable.loaded[i]:
                self._sources[i] = detached.get(storages[slot], storages[slot])
        self._storages = storages
        self._targets = list(map(storages.__getitem__, executable.writes))
        self._readers = list(map(operator.attrgetter("read"), self._sources))
        self._writers = list(map(operator.attrgetter("write"), self._targets))
        # The second part of a split plan goes on with the copies of the first.
        self._detached = list(detached.values()) if executable.span.start == 0 else []
        targets = zip(self._targets, executable.write_memories, strict=True)
        #: Shared memory that a device writes to a copy of.
        self._copied_back = [s for s, memory in targets if s.lent not in (None, memory)]
        self._lockstep = Lockstep.of(program.stages[i] for i in executable.collectives)
        self.forget_arrays()

    def forget_arrays(self) -> None:
        #: The arrays of the last run: those of the sources, then those of the targets.
        self._arrays: list[Array] = [None] * (len(self._sources) + len(self._targets))
        self.vacate()

    def vacate(self) -> None:
        #: Whether its stages have run on these arrays, in the arena as it is.
        self._is_settled = False
        self._replays: list[Callable[[], None]] | None = None  # For each segment.

    def run(self, hot: bool = False, inspector: Inspector | None = None) -> int:
        """Returns the time with which everything that it computed is stamped."""
        executable = self.executable
        if executable.updates and not deferral.depth:
            with deferral:
                return self.run(hot, inspector)
        for detached in self._detached:
            detached.refresh()
        if not self._is_settled:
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
                self._arena.reserve(memory, executable.arena_bytes[memory], self)
        except MemoryError as error:
            spares.clear()  # The traceback would hold them.
            raise MemoryError(self._needs(memory)) from error
        self._arrays[len(self._sources) :] = spares

    def _needs(self, memory: Memory) -> str:
        executable = self.executable
        temporaries = executable.arena_bytes.get(memory, 0)
        slots = executable.reads + executable.writes
        arrays = zip(slots, executable.dtypes, executable.memories, strict=False)
        sizes = {i: self._storages[i].size * t.itemsize for i, t, m in arrays if m is memory}
        stored = sum(sizes.values())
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
        repeated = self._is_settled and all(map(operator.is_, arrays, self._arrays))
        if not repeated:
            self._arrays, self._is_settled, self._replays = arrays, False, None
        if self._lockstep and not self._lockstep.agree(repeated and inspector is None):
            repeated, hot, self._replays = False, False, None
        if inspector is not None:
            self._inspect(inspector)
            return
        segments, runs = self.executable.segments, self._replays
        if runs is None:
            runs, self._is_settled = self._runs_of(records=repeated or hot), True
            self._replays = runs if repeated or hot else None
        # Nothing can interrupt the launch of one CUDA graph.
        atomic = self._replays and len(runs) == 1 and not segments[0].on_host
        if atomic or not self.executable.updates:
            for run in runs:
                run()
            return
        for segment, run in zip(segments, runs, strict=True):
            # A device's stages are only queued, so waiting for all of them costs little.
            if segment.phase is Phase.UPDATE or not segment.on_host:
                deferral.begin()
            run()

    def _runs_of(self, records: bool) -> list[Callable[[], None]]:
        runner, segments = _recorded if records else _unrecorded, self.executable.segments
        with collector_paused():
            operands = self._operands()
            tasks = [operands.tasks(segment.calls, in_turn=not records) for segment in segments]
        return list(map(runner, segments, tasks))

    def _operands(self) -> Operands:
        return Operands(self.program, self.executable, self._arrays, self._arena)

    def _inspect(self, inspector: Inspector) -> None:
        operands = self._operands()
        for segment in self.executable.segments:
            tasks = operands.tasks(segment.calls, in_turn=True)
            for call, task in zip(segment.calls, tasks, strict=True):
                stage = self.program.stages[call.position]
                if stage.phase is Phase.UPDATE:
                    deferral.begin()
                runner = _unrecorded if stage.is_collective else _recorded
                alone = segment._replace(extension=stage.extension, context=stage.function.context)
                _, outputs = operands.views(call)
                inspector(stage, runner(alone, [Task(task.run, ())]), outputs)


def _unrecorded(segment: Segment, tasks: list[Task]) -> Callable[[], None]:
    return functools.partial(load_extension(segment.extension).run, tasks, segment.context)


def _recorded(segment: Segment, tasks: list[Task]) -> Callable[[], None]:
    if segment.waits:
        return _unrecorded(segment, tasks)
    return load_extension(segment.extension).record(tasks, segment.context)
