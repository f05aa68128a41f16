"""Template: a private copy of a graph, which stays bound and runs for each graph that is like it.

A replay needs the same arrays every time, and a rebuilt graph has new ones. So a template lies on
the user's storages only where those stay, as parameters do, and has its own for the rest.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence

from nnlayers.graph.deferred import LOCK
from nnlayers.graph.memory import HOST
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.prepared import GeneralCall
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job
from nnlayers.runtime.outline import Outline
from nnlayers.runtime.runner import Runner


class Output:
    """Values that wait in a template. They are copied out only if they are used, or outlive it."""

    __slots__ = ("_owner", "storage")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._owner: weakref.ref[Storage] | None = None

    def give_to(self, owner: Storage) -> None:
        owner.prepare_change()
        own = self.storage
        if owner.copies or owner.snapshots:
            memory = own.current[0]
            memory.copy_into(owner.write(memory, own.dtype, own.written), own.copies[memory])
        else:
            owner.expect(self, own.dtype, own.written)
            self._owner = weakref.ref(owner)

    def vacate(self) -> None:
        if self._owner is not None and (owner := self._owner()) is not None:
            self.settle(owner)

    def settle(self, storage: Storage) -> None:
        with LOCK:
            if storage.awaited is self:
                memory = self.storage.current[0] if self.storage.current else HOST
                storage.copies = {memory: memory.duplicate(self.storage.read(memory))}
                storage.current, storage.awaited = (memory,), None

    def cancel(self, storage: Storage) -> None:
        storage.awaited = None


def _copy(source: Storage, target: Storage) -> None:
    source.settle()
    if source.current == (HOST,):
        target.assign(source.copies[HOST], source.dtype)
    elif source.current:
        memory = next(memory for memory in source.current if memory is not HOST)
        memory.copy_into(target.write(memory, source.dtype, tick()), source.copies[memory])
    elif source.cleared is not None:
        target.clear(source.cleared)
    else:
        assert source.pending is not None
        if target.dtype != source.dtype:
            target.copies, target.dtype = {}, source.dtype
        target.fill(source.pending)


class Template:
    def __init__(
        self, outline: Outline, sources: Sequence[Storage], shared: Collection[int], runner: Runner
    ) -> None:
        """It lies on those of `sources` whose slots are `shared`."""
        self._storages = [
            source if slot in shared else _own_storage(source)
            for slot, source in enumerate(sources)
        ]
        self._shared = {slot: sources[slot] for slot in shared}
        self.copied = [slot for slot in outline.inputs if slot not in shared]
        self.outputs = {
            slot: Output(own) for slot, own in enumerate(self._storages) if slot not in shared
        }
        self._variables: dict[int, Variable] = {}
        #: The numbers that vary, which its nodes take as inputs.
        self._numbers: list[Storage] = []
        self._job, self._runner = self._copy_job(outline), runner

    def _copy_job(self, outline: Outline) -> Job:
        job, variables = outline.job, self._variables

        def on_own(array: NdArray) -> NdArray:
            return NdArray._on(self._storages[outline.slots[array._storage]], array.shape)

        for x in outline.given + outline.results:
            copy = variables[id(x)] = Variable._on(on_own(x._data))
            copy._need_grad = x.need_grad
            copy._persistent, copy._recompute = x._persistent, x._recompute
            if x._grad is not None and x._grad._storage in outline.slots and x.need_grad:
                copy._grad = on_own(x._grad)
        nodes = []
        for node in outline.nodes:
            sources = tuple(variables[id(x)] for x in node._sources)
            if general := outline.varying.get(node):
                new = self._taking_numbers(general, sources)
            else:
                new = Node(node._call, node.function, sources, node._writes, node._input_count)
                new._key = node._key
            new.context, new._line = node.context, node._line
            new._ran_at_call = True  # So that backward keeps this order.
            new._adopt(variables[id(y)] for y in node._all_results())
            nodes.append(new)
        return job._replace(
            roots=tuple(variables[id(root)] for root in job.roots),
            seed=job.seed and on_own(job.seed),
            nodes=job.nodes and nodes,
            dropped={self._storages[outline.slots[storage]] for storage in job.dropped},
        )

    def _taking_numbers(self, general: GeneralCall, sources: tuple[Variable, ...]) -> Node:
        numbers = tuple(Variable._blank((), number.dtype) for number in general.numbers)
        self._numbers += [x._data._storage for x in numbers]
        node = Node(general.prepared.call, general.prepared.function, sources + numbers)
        node._key = general.prepared.key
        return node

    def fits(self, sources: Sequence[Storage]) -> bool:
        return [sources[slot] for slot in self._shared] == list(self._shared.values())

    def run(self, outline: Outline, sources: Sequence[Storage]) -> None:
        """Leave the storages of `outline` as its own job would."""
        for output in self.outputs.values():
            output.vacate()
        for slot in self.copied:
            _copy(sources[slot], self._storages[slot])
        numbers = (number for general in outline.varying.values() for number in general.numbers)
        for storage, number in zip(self._numbers, numbers, strict=True):
            storage.overwrite(storage.dtype)[0] = number
        started = tick()
        self._runner.run(self._job)
        stamps = self._job.options.forward is not None
        for slot, (storage, own) in enumerate(zip(outline.slots, self._storages, strict=True)):
            if storage is own:
                continue
            if own.cleared is not None:
                storage.clear(own.cleared)
                if stamps and own.written > started:
                    storage.written = own.written
            elif own.written > started:
                self.outputs[slot].give_to(storage)


def _own_storage(like: Storage) -> Storage:
    storage = Storage(like.size, like.dtype)
    storage.shared = like.shared
    return storage
