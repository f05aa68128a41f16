"""Numbers the Variables and the storages of some nodes, so that graphs can be compared."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from nnlayers.graph.edits import edits
from nnlayers.graph.keys import hashed_once
from nnlayers.graph.node import Node
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable


class Numbering:
    """Each gets its number when it is first met. From then on, a change to it counts as an edit."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.results = {node: node._all_results() for node in nodes}
        self.slots: dict[Storage, int] = {}
        self.variables: list[Variable] = []
        #: For each Variable: its slot, its shape, `need_grad` and `recompute`.
        self.rows: list[tuple[Any, ...]] = []
        #: Leaves, and results that an earlier call computed.
        self.given: list[Variable] = []
        self._numbers: dict[int, int] = {}  # By id, which is quicker to hash than a Variable.

    def canonical(self, x: Variable) -> Variable:
        """The result that `x` stands for, which is another Variable only after rewiring."""
        node = x._parent
        return self.results[node][node._position(x)] if node in self.results else x

    def number(self, x: Variable) -> int:
        if (number := self._numbers.get(id(x))) is not None:
            return number
        if x._parent in self.results:
            return self._numbers[id(self.canonical(x))]
        self.given.append(x)
        self._add((x,))
        return len(self.rows) - 1

    def wiring(self, results: Mapping[Node, Sequence[Variable]]) -> tuple[tuple[Any, ...], ...]:
        """For each node: its call, its context and its sources' numbers. Numbers its `results`."""
        wiring = []
        for node, own in results.items():
            wiring.append((node._key, node.context, tuple(map(self.number, node._sources))))
            self._add(own)
        return tuple(wiring)

    def _add(self, variables: Iterable[Variable]) -> None:
        slots, rows = self.slots, self.rows
        for x in variables:
            x._planned, array = True, x._data
            self._numbers[id(x)] = len(rows)
            self.variables.append(x)
            slot = slots.setdefault(array._storage, len(slots))
            rows.append((slot, array._shape, x.need_grad, x._recompute))


class NumberedUpdate(Numbering):
    def __init__(self, roots: Sequence[Variable]) -> None:
        self.edits_seen, self.nodes = edits.count, ordered_nodes(roots)
        super().__init__(self.nodes)
        # No backward follows an update, so what it overwrites is not saved, and needs no slot.
        outputs = {n: own[: len(own) - len(n._writes)] for n, own in self.results.items()}
        self.wires = self.wiring(outputs)
        self.key: Hashable = hashed_once((self.wires, tuple(self.rows)))
        self.names = [node.name for node in self.nodes]
        self.inputs = dict.fromkeys(x._data._storage for x in self.given)
        self.shareable = all(node._key.shareable for node in self.nodes)


class UpdateGraph:
    """The graph that a job runs last. The jobs of all shapes share one walk of it."""

    def __init__(self, roots: Sequence[Variable] = ()) -> None:
        self._roots = roots
        self._numbered: NumberedUpdate | None = None

    def numbered(self) -> NumberedUpdate:
        if self._numbered is None or self._numbered.edits_seen != edits.count:
            self._numbered = NumberedUpdate(self._roots)
        return self._numbered
