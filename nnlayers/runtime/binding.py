"""Binding: a plan with its arena and one graph's storages, ready to run and to replay."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnlayers.graph.extension import Task, load_extension
from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.spec import Array
from nnlayers.graph.storage import ClearedError, Storage, tick
from nnlayers.plan.job import Keep
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Buffer, Ref, Stage
from nnlayers.plan.trace import Trace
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

    def __init__(self, plan: Plan, trace: Trace) -> None:
        self.plan = plan
        self.storages = [*trace.slots, *plan.constants]
        self.gradients = [x.grad._storage for x in trace.trained]
        options = trace.job.options
        arenas = _Arenas(plan)
        numbered = list(enumerate(plan.stages))
        dropped = [
            (storage, _NOT_KEPT.format(node.name))
            for storage, node in trace.computed.items()
            if storage not in trace.kept
        ]
        gradients = trace.dropped_grads + ([] if options.keep_grads else trace.trained)
        dropped_grads = [(x.grad._storage, _GRADIENT_NOT_KEPT) for x in gradients]
        loaded = {
            self.storages[ref.buffer.slot]
            for stage in plan.stages
            if stage.phase is Phase.FORWARD
            for ref in stage.inputs
            if ref.buffer.slot is not None
        }
        #: The storages from which forward computes.
        self.inputs = loaded & trace.given_storages
        detached = _detached(plan, trace) if trace.overlaps else {}
        if options.split:
            forward = [pair for pair in numbered if pair[1].phase is Phase.FORWARD]
            self.parts = [
                Part(self.storages, arenas, forward, dropped, True, detached),
                Part(
                    self.storages, arenas, numbered[len(forward) :], dropped_grads, False, detached
                ),
            ]
        else:
            freed = dropped if options.forward or options.backward is Keep.NONE else []
            stamps = bool(options.forward)
            dropped = freed + dropped_grads
            self.parts = [Part(self.storages, arenas, numbered, dropped, stamps, detached)]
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


class _Arenas:
    def __init__(self, plan: Plan) -> None:
        self.allocation = plan.allocation
        self._arrays: dict[Memory, Array] = {}

    def __getitem__(self, memory: Memory) -> Array:
        if memory not in self._arrays:
            size = self.allocation.sizes[memory]
            self._arrays[memory] = memory.allocate(size, np.dtype(np.uint8))
        return self._arrays[memory]


def _memory_of(buffer: Buffer) -> Memory:
    assert buffer.memory is not None
    return buffer.memory


class Part:
    """Stages that one call runs. They are recorded once they run twice on the same arrays."""

    def __init__(
        self,
        storages: Sequence[Storage],
        arenas: _Arenas,
        stages: Sequence[tuple[int, Stage]],
        dropped: Sequence[tuple[Storage, str]],
        stamps: bool,
        detached: Mapping[Storage, _Detached],
    ) -> None:
        self._arenas, self._stages, self._dropped, self._stamps = arenas, stages, dropped, stamps
        self._updates = bool(stages) and stages[-1][1].phase is Phase.UPDATE
        written = {r.buffer: None for _, s in stages for r in s.outputs}
        read = {r.buffer: None for _, s in stages for r in s.inputs if r.buffer not in written}
        self._reads: list[tuple[Storage | _Detached, Memory]] = [
            (detached.get(storage, storage) if b.loaded else storage, _memory_of(b))
            for b in read
            if b.slot is not None and (storage := storages[b.slot])
        ]
        # The second part of a split plan goes on with the copies of the first.
        self._detached = list(detached.values()) if not stages or stages[0][0] == 0 else []
        self._writes = [
            (storages[b.slot], _memory_of(b), b.dtype) for b in written if b.slot is not None
        ]
        #: Shared memory that a device writes to a copy of.
        self._copied_back = [s for s, memory, _ in self._writes if s.lent not in (None, memory)]
        self._buffers = [b for b in (*read, *written) if b.slot is not None]
        self._memories = {
            _memory_of(r.buffer) for _, s in stages for r in s.outputs if r.buffer.slot is None
        }
        collectives = [stage for _, stage in stages if stage.is_collective]
        self._lockstep = Lockstep.of(collectives) if collectives else None
        self._arrays: list[Array] = [None] * len(self._buffers)
        self._segments: list[tuple[Stage, list[Task]]] | None = None
        self._replays: list[Callable[[], None]] | None = None

    def run(self, hot: bool = False, inspector: Inspector | None = None) -> int:
        """Returns the time with which everything that it computed is stamped."""
        with deferral:
            return self._run(hot, inspector)

    def _run(self, hot: bool, inspector: Inspector | None) -> int:
        for detached in self._detached:
            detached.refresh()
        if self._segments is None:
            self._reserve()
        arrays = [storage.read(memory) for storage, memory in self._reads]
        time = tick()
        spares = self._arrays[len(arrays) :]
        try:
            for (storage, memory, dtype), spare in zip(self._writes, spares, strict=True):
                arrays.append(storage.write(memory, dtype, time, spare))
            self._launch(arrays, hot, inspector)
        except BaseException:
            self._undo_claims(arrays)
            raise
        for storage in self._copied_back:
            storage.read(storage.lent or HOST)
        for storage, reason in self._dropped:
            if storage.cleared is None:
                storage.clear(reason)
            if self._stamps:
                # Results are older than an update, so that no backward computes them again.
                storage.written = time - self._updates
        return time

    def _reserve(self) -> None:
        """Get all the memory before any storage changes, since this may fail."""
        spares = self._arrays[len(self._reads) :]
        try:
            for source, memory in self._reads:
                source.read(memory)
            for i, (storage, memory, dtype) in enumerate(self._writes):
                if spares[i] is None and (memory not in storage.copies or storage.dtype != dtype):
                    spares[i] = memory.allocate(storage.size, dtype)
            for memory in self._memories:
                self._arenas[memory]
        except MemoryError as error:
            spares.clear()  # The traceback would hold them.
            raise MemoryError(self._needs(memory)) from error
        self._arrays[len(self._reads) :] = spares

    def _needs(self, memory: Memory) -> str:
        temporaries = self._arenas.allocation.sizes.get(memory, 0)
        stored = sum({b.slot: b.nbytes for b in self._buffers if b.memory is memory}.values())
        return (
            f"this step needs {(stored + temporaries) / 2**20:,.1f} MiB of {memory.name} memory, "
            f"{temporaries / 2**20:,.1f} MiB of it for temporaries, and that much is not free: use "
            "a smaller batch, accumulate=, a 16-bit type_config or nn.recompute()"
        )

    def _undo_claims(self, arrays: list[Array]) -> None:
        """After an error, what was updated in place stays, and other outputs hold nothing."""
        read = {s: (m, a) for (s, m), a in zip(self._reads, arrays, strict=False)}
        for storage, _, _ in self._writes:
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
        repeated = self._segments is not None and all(map(operator.is_, arrays, self._arrays))
        if not repeated:
            self._arrays, self._segments, self._replays = arrays, None, None
        if self._lockstep and not self._lockstep.agree(repeated and inspector is None):
            repeated, hot, self._replays = False, False, None
        if inspector is not None:
            for _, stage in self._stages:
                if stage.phase is Phase.UPDATE:
                    deferral.begin()
                call = self._call(stage, dict(zip(self._buffers, arrays, strict=True)))
                runner = _unrecorded if stage.is_collective else _recorded
                inspector(stage, runner(stage, [Task(call, ())]), call.args[1])
            return
        if self._segments is None:
            self._segments = self._cut_into_segments()
        if self._replays is None and (repeated or hot):
            self._replays = [_recorded(stage, tasks) for stage, tasks in self._segments]
        runs = self._replays or [_unrecorded(stage, tasks) for stage, tasks in self._segments]
        if self._replays and len(runs) == 1 and self._segments[0][0].memory is not HOST:
            runs[0]()  # Nothing can interrupt the launch of one graph.
            return
        for (first, _), run in zip(self._segments, runs, strict=True):
            # A device's stages are only queued, so waiting for all of them costs little.
            if self._updates and (first.phase is Phase.UPDATE or first.memory is not HOST):
                deferral.begin()
            run()

    def _call(self, stage: Stage, stored: dict[Buffer, Array]) -> functools.partial[None]:
        def array(ref: Ref) -> Array:
            buffer, memory = ref.buffer, _memory_of(ref.buffer)
            start = ref.offset * buffer.dtype.itemsize
            if buffer.slot is not None:
                return memory.view(stored[buffer], start, ref.spec)
            start += self._arenas.allocation.offsets[buffer]
            return memory.view(self._arenas[memory], start, ref.spec)

        inputs, outputs = tuple(map(array, stage.inputs)), tuple(map(array, stage.outputs))
        return functools.partial(stage.function.forward, inputs, outputs)

    def _cut_into_segments(self) -> list[tuple[Stage, list[Task]]]:
        def recorder(pair: tuple[int, Stage]) -> object:
            stage = pair[1]
            if stage.function.waits:
                return stage
            # The host's update stands apart, since Ctrl-C must wait for it and for nothing else.
            on_host = (stage.extension, stage.phase is Phase.UPDATE)
            return on_host if stage.memory is HOST else stage.memory

        stored = dict(zip(self._buffers, self._arrays, strict=True))
        after = self._arenas.allocation.after
        segments = []
        for _, group in itertools.groupby(self._stages, key=recorder):
            stages = list(group)
            first = stages[0][0]
            tasks = [
                Task(
                    self._call(s, stored),
                    tuple(sorted(j - first for j in after[i] if j >= first)),
                    s.is_compute_bound,
                )
                for i, s in stages
            ]
            segments.append((stages[0][1], tasks))
        return segments


def _unrecorded(first: Stage, tasks: list[Task]) -> Callable[[], None]:
    return functools.partial(load_extension(first.extension).run, tasks, first.function.context)


def _recorded(first: Stage, tasks: list[Task]) -> Callable[[], None]:
    if first.function.waits:
        return _unrecorded(first, tasks)
    return load_extension(first.extension).record(tasks, first.function.context)
