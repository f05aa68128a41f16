"""Reads a job's graph once: which storages it touches, what to keep, and its structure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnlayers.graph.aliasing import Overlap, overlaps
from nnlayers.graph.node import Node
from nnlayers.graph.spec import is_float
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import nodes_as_run, ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Reshape
from nnlayers.plan.job import Job, Keep


def refresh_need_grad(nodes: Sequence[Node]) -> None:
    for node in nodes:
        need_grad = node.need_grad
        for reference in node._results:
            if (result := reference()) is not None:
                result._inherits_grad = need_grad


def reached_by_backward(root: Variable, nodes: Sequence[Node]) -> dict[Variable, None]:
    """The Variables that get a gradient from `root`, the root first."""
    reached = {root: None} if root.need_grad else {}
    parents = {x._parent for x in reached}
    for node in reversed(nodes):
        if node in parents:
            for x in node._sources:
                if x.need_grad:
                    reached[x] = None
                    parents.add(x._parent)
    return reached


def _nodes_of(job: Job) -> list[Node]:
    if job.nodes is not None:
        return list(job.nodes)
    if not job.options.forward:
        return nodes_as_run(job.roots, job.since)
    nodes = ordered_nodes(job.roots, job.since)
    for node in () if job.since else nodes:  # This job will run them again, depth first.
        node._ran_at_call = False
    return nodes


class Trace:
    """A job's graph, numbered. Jobs with equal keys differ only in the storage at each slot."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.nodes = _nodes_of(job)
        self.update_nodes = ordered_nodes(job.update)
        refresh_need_grad(self.nodes)
        self.results = {node: node._all_results() for node in self.nodes + self.update_nodes}
        self.slots: dict[Storage, int] = {}
        self.numbers: dict[Variable, int] = {}
        #: Leaves, and results that an earlier call computed.
        self.given: list[Variable] = []
        self._variables: list[tuple[Any, ...]] = []
        wiring = tuple([self._wire(node, self.results[node]) for node in self.nodes])
        # No backward follows an update, so what it overwrites is not saved, and needs no slot.
        wiring += tuple([self._wire(node, self._outputs(node)) for node in self.update_nodes])
        roots = tuple(map(self._number, job.roots))

        self.given_storages = {x._data._storage for x in self.given}
        self.kept = self._kept_storages()
        #: Storages that this graph computes, apart from saved state.
        self.computed = {
            y._data._storage: node
            for node in self.nodes
            for y in self._outputs(node)
            if y._data._storage not in self.given_storages or not isinstance(node.function, Reshape)
        }
        self.trained: list[Variable] = []
        self.kept_grads: list[Variable] = []
        self.dropped_grads: list[Variable] = []
        gradients = self._sort_gradients() if job.options.backward else ()

        self.overlaps: dict[Storage, list[Overlap]] = {}
        if [storage for storage in self.slots if storage.lent or type(storage) is not Storage]:
            self.overlaps = overlaps(self.slots)
        shared = [
            (self.slots[storage], self.slots[other], offset)
            for storage, others in self.overlaps.items()
            for other, offset in others
        ]

        #: The storages that would change type when written, and so lose their views.
        self.retyped = _retyped(self)
        kept = tuple(map(self.kept.__contains__, self.slots))
        variables = tuple(self._variables)
        retyped = [(self.slots[storage], storage.dtype) for storage in self.retyped]
        self.structure = (job.options, wiring, variables, roots)
        self.key = (self.structure, kept, gradients, *shared, *retyped)
        self.shareable = all(node._key.shareable for node in self.results)

    def slot(self, storage: Storage) -> int:
        return self.slots.setdefault(storage, len(self.slots))

    def canonical(self, x: Variable) -> Variable:
        """The result that `x` stands for, which is another Variable only after rewiring."""
        node = x._parent
        return self.results[node][node._position(x)] if node in self.results else x

    def _outputs(self, node: Node) -> list[Variable]:
        """Its results, without the old values of the state that it overwrites."""
        return self.results[node][: len(node._arrays) - len(node._writes)]

    def _wire(self, node: Node, results: Sequence[Variable]) -> tuple[Any, ...]:
        sources = tuple(map(self._number, node._sources))
        for result in results:
            self._add(result)
        return (node._key, node.context, sources)

    def _number(self, x: Variable) -> int:
        if (number := self.numbers.get(x)) is not None:
            return number
        if x._parent in self.results:
            return self.numbers[self.canonical(x)]
        self.given.append(x)
        return self._add(x)

    def _add(self, x: Variable) -> int:
        x._planned, array = True, x._data
        number = self.numbers[x] = len(self._variables)
        slot = self.slots.setdefault(array._storage, len(self.slots))
        self._variables.append((slot, array._shape, x.need_grad, x._recompute))
        return number

    def _kept_storages(self) -> set[Storage]:
        if self.job.nodes is not None:
            return self.slots.keys() - self.job.dropped
        options = self.job.options
        keep = options.forward or options.backward
        kept = {x._data._storage for x in self.job.roots} | self.given_storages
        wants_state = options.saves_state and (
            self.job.since or any(x.need_grad for x in self.job.roots) or keep is Keep.ALL
        )
        for node in self.nodes:
            results = self.results[node]
            for y in results:
                storage = y._data._storage
                if y._persistent or storage.shared or (keep is Keep.ALL and not y._recompute):
                    kept.add(storage)
            if keep is Keep.FOR_BACKWARD and node.need_grad:
                kept.update(
                    x._data._storage for x in (*node._sources, *results) if not x._recompute
                )
            if node._writes and wants_state:
                kept.update(y._data._storage for y in results[-len(node._writes) :])
        return kept

    def _sort_gradients(self) -> tuple[Any, ...]:
        root, seed = self.job.roots[0], self.job.seed
        reached = dict.fromkeys(map(self.canonical, reached_by_backward(root, self.nodes)))
        reached.pop(self.canonical(root), None)
        self.trained = [x for x in reached if x._parent is None]
        taken = {x.grad._storage for x in self.trained} | {seed._storage if seed else None}
        for x in reached:
            if x.grad._storage not in taken:
                keep = x._persistent or self.job.options.backward is Keep.ALL
                (self.kept_grads if keep else self.dropped_grads).append(x)
        stored = self.trained + self.kept_grads
        return (
            tuple((self.numbers[x], self.slot(x.grad._storage)) for x in stored),
            seed and (self.slot(seed._storage), seed.shape),
        )


def keeps_its_type(storage: Storage) -> bool:
    """True of memory shared with another library, and of a 64-bit array that has a live view."""
    return storage.is_viewed and (storage.lent is not None or storage.dtype.itemsize == 8)


def _retyped(trace: Trace) -> list[Storage]:
    unusual = [s for s in trace.slots if (s.lent or s.dtype.itemsize == 8) and is_float(s.dtype)]
    if not unusual:
        return []
    types = {t for node in trace.results for t in (node.context.dtype, node.context.wide_dtype)}
    written = {node._sources[i]._data._storage for node in trace.results for i in node._writes}
    only_read = trace.given_storages - written - {x.grad._storage for x in trace.trained}
    return [s for s in unusual if s not in only_read and types != {s.dtype}]
