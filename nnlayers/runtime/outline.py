"""Outline: a job's structure and storages, read in a fraction of the time that a Trace takes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.prepared import GeneralCall
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep
from nnlayers.runtime import varying, warm_up


class Outline:
    """Jobs with equal keys differ only in the storage at each slot, and the numbers of `varying`.

    Their nodes must be pure.
    """

    def __init__(self, job: Job, nodes: Sequence[Node]) -> None:
        self.job, self.nodes = job, nodes
        #: Leaves, and results that an earlier call computed.
        self.given: list[Variable] = []
        self.results: list[Variable] = []
        self.slots: dict[Storage, int] = {}
        #: For the slots whose values the job may read: an array that lies on each.
        self.inputs: dict[int, NdArray] = {}
        self._key: list[Hashable] = [job.options]
        self._general: dict[Node, GeneralCall] = {}
        self._add_nodes()
        #: The storages of the leaves' gradients.
        self.gradients: list[Storage] = []
        if job.options.backward:
            self._add_gradients()
        #: All that the key holds but the numbers of formulas.
        self.structure = self.key = tuple(self._key)
        #: The nodes whose numbers have changed between the jobs of this structure.
        self.varying: dict[Node, GeneralCall] = {}
        if self._general:
            self._add_numbers()

    def _add_nodes(self) -> None:
        key, slots, dropped = self._key, self.slots, self.job.dropped
        numbers: dict[int, int] = {}
        computes = self.job.options.forward is not None
        for node in self.nodes:
            assert node._prepared is not None
            if general := node._prepared.general:
                self._general[node] = general
            key.append(general.prepared if general else node._prepared)
            if node.context is not node.function.context:
                key.append(node.context)
            for x in node._sources:
                number = numbers.get(id(x))
                if number is not None:
                    key.append(number)
                    continue
                numbers[id(x)] = len(numbers)
                self.given.append(x)
                key += (None, self._input(x._data), x._data._shape, x.need_grad, x._parent is None)
            for y in node._all_results():
                numbers[id(y)] = len(numbers)
                self.results.append(y)
                array, storage = y._data, y._data._storage
                slot = slots.setdefault(storage, len(slots)) if computes else self._input(array)
                key += (slot, array._shape, y.need_grad, y._persistent, y._recompute)
                key += (storage.shared, storage in dropped)
        key += [numbers[id(root)] for root in self.job.roots]

    def _add_gradients(self) -> None:
        key, slots, seed = self._key, self.slots, self.job.seed
        key += (None,) if seed is None else (self._input(seed), seed.shape)
        for x in self.given:
            if x._parent is None and x.need_grad:
                gradient = x.grad
                self.gradients.append(gradient._storage)
                key.append(self._input(gradient))
        key += [slots.setdefault(y.grad._storage, len(slots)) for y in self.results if y.need_grad]

    def _add_numbers(self) -> None:
        numbers = [general.numbers for general in self._general.values()]
        have_varied = varying.have_varied(warm_up.digest_of(self.structure), numbers)
        self.varying = dict(itertools.compress(self._general.items(), have_varied))
        self.key += tuple(None if n in self.varying else n._prepared for n in self._general)

    def own_storages(self) -> list[Storage]:
        """Those that stand for the memory which a template of this job would hold."""
        results = {y._data._storage for y in self.results}.difference(self.job.dropped)
        results.difference_update(x._data._storage for x in self.given)
        if self.job.options.backward is Keep.ALL:
            results.update(y.grad._storage for y in self.results if y.need_grad)
        if not self.job.options.backward:  # Its arena is its own, and no larger than these.
            results.update(self.job.dropped)
        return list(results)

    def _input(self, array: NdArray) -> int:
        slot = self.slots.get(array._storage)
        if slot is None:
            slot = self.slots[array._storage] = len(self.slots)
            self.inputs[slot] = array
        return slot
