"""Reads a job's graph once: which storages it touches, what to keep, and its structure."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from nnlayers.graph.aliasing import Overlap, overlaps
from nnlayers.graph.node import Node
from nnlayers.graph.spec import is_float
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import nodes_as_run, ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Reshape
from nnlayers.plan.job import Job, Keep
from nnlayers.plan.numbering import Numbering

_DTYPE, _LENT = attrgetter("dtype"), attrgetter("lent")


def refresh_need_grad(nodes: Sequence[Node]) -> None:
    for node in nodes:
        need_grad = node.need_grad
        for reference in node._results:
            if (result := reference()) is not None:
                result._inherits_grad = need_grad


def reached_by_backward(root: Variable, nodes: Sequence[Node]) -> list[Variable]:
    """The Variables that get a gradient from `root`, the root first."""
    if not root.need_grad:
        return []
    reached, parents = {id(root): root}, {root._parent}
    for node in reversed(nodes):
        if node in parents:
            for x in node._sources:
                if x.need_grad:
                    reached[id(x)] = x
                    parents.add(x._parent)
    return list(reached.values())


def _nodes_of(job: Job) -> list[Node]:
    if job.nodes is not None:
        return list(job.nodes)
    if not job.options.forward:
        return nodes_as_run(job.roots, job.since)
    nodes = ordered_nodes(job.roots, job.since)
    for node in () if job.since else nodes:  # This job will run them again, depth first.
        node._ran_at_call = False
    return nodes


class Trace(Numbering):
    """A job's graph, numbered. Jobs with equal keys differ only in the storage at each slot."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.nodes = _nodes_of(job)
        refresh_need_grad(self.nodes)
        super().__init__(self.nodes)
        self.wires = self.wiring(self.results)
        self.roots = tuple(map(self.number, job.roots))

        # The update has numbers of its own, and meets the graph only in their storages.
        self.update = update = job.update.numbered()
        self.update_nodes = update.nodes
        self.results |= update.results
        storages = dict.fromkeys(itertools.chain(self.slots, update.slots))
        self.slots = dict(zip(storages, itertools.count()))
        update_slots = tuple(map(self.slots.__getitem__, update.slots))

        #: The storages of all that is given to the graph or to the update, in turn.
        self.inputs = dict.fromkeys([x._data._storage for x in self.given]) | update.inputs
        self.given_storages = set(self.inputs)
        self.kept = self._kept_storages()
        #: Storages that this graph computes, apart from saved state.
        self.computed = {
            storage: node
            for node in self.nodes
            for y in (self._outputs(node) if node._writes else self.results[node])
            if (storage := y._data._storage) not in self.given_storages
            or not isinstance(node.function, Reshape)
        }
        self.trained: list[Variable] = []
        self.kept_grads: list[Variable] = []
        self.dropped_grads: list[Variable] = []
        gradients = self._sort_gradients() if job.options.backward else ()

        self.overlaps: dict[Storage, list[Overlap]] = {}
        is_lent = any(map(_LENT, self.slots))
        if is_lent or set(map(type, self.slots)) - {Storage}:
            self.overlaps = overlaps(self.slots)
        shared = [
            (self.slots[storage], self.slots[other], offset)
            for storage, others in self.overlaps.items()
            for other, offset in others
        ]

        #: The storages that would change type when written, and so lose their views.
        self.retyped = _retyped(self) if is_lent or _has_doubles(self.slots) else []
        kept = tuple(map(self.kept.__contains__, self.slots))
        retyped = [(self.slots[storage], storage.dtype) for storage in self.retyped]
        #: All that the key holds beside the graph's `wires` and `rows`.
        self.setting: tuple[Any, ...] = (
            job.options,
            self.roots,
            update.key,
            update_slots,
            kept,
            gradients,
        )
        self.setting += (*shared, *retyped)
        self.key = (self.wires, tuple(self.rows), self.setting)
        self.shareable = update.shareable and all(node._key.shareable for node in self.nodes)

    @property
    def structure(self) -> tuple[Any, ...]:
        """Its functions, shapes and options."""
        update = self.update
        return self.job.options, self.wires + update.wires, (*self.rows, *update.rows), self.roots

    def slot(self, storage: Storage) -> int:
        return self.slots.setdefault(storage, len(self.slots))

    def _outputs(self, node: Node) -> list[Variable]:
        """Its results, without the old values of the state that it overwrites."""
        return self.results[node][: len(node._arrays) - len(node._writes)]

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
        numbers = dict.fromkeys(map(self.number, reached_by_backward(root, self.nodes)))
        numbers.pop(self.roots[0], None)
        reached = list(map(self.variables.__getitem__, numbers))
        self.trained = [x for x in reached if x._parent is None]
        taken = {x.grad._storage for x in self.trained} | {seed._storage if seed else None}
        keeps_all = self.job.options.backward is Keep.ALL
        for x in reached:
            if x._parent is not None and x.grad._storage not in taken:
                (self.kept_grads if keeps_all or x._persistent else self.dropped_grads).append(x)
        stored = self.trained + self.kept_grads
        return (
            tuple([(self.number(x), self.slot(x.grad._storage)) for x in stored]),
            seed and (self.slot(seed._storage), seed.shape),
        )


def keeps_its_type(storage: Storage) -> bool:
    """True of memory shared with another library, and of a 64-bit array that has a live view."""
    return storage.is_viewed and (storage.lent is not None or storage.dtype.itemsize == 8)


def _has_doubles(storages: Iterable[Storage]) -> bool:
    return any(is_float(dtype) and dtype.itemsize == 8 for dtype in set(map(_DTYPE, storages)))


def _retyped(trace: Trace) -> list[Storage]:
    unusual = [s for s in trace.slots if (s.lent or s.dtype.itemsize == 8) and is_float(s.dtype)]
    if not unusual:
        return []
    types = {t for node in trace.results for t in (node.context.dtype, node.context.wide_dtype)}
    written = {node._sources[i]._data._storage for node in trace.results for i in node._writes}
    only_read = trace.given_storages - written - {x.grad._storage for x in trace.trained}
    return [s for s in unusual if s not in only_read and types != {s.dtype}]
