"""Gives backward the values that forward used, whatever has been written since."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from nnlayers.graph.edits import edits
from nnlayers.graph.memory import HOST
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.snapshot import SharedSnapshot, Snapshot, values_at
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Reshape

_LOST = (
    "the gradient needs values that have been overwritten since forward used them: call forward "
    "again, or put the new values in another Variable"
)
#: Leaves, each with the array that it had in forward.
Leaves = Iterable[tuple[Variable, NdArray]]


class Operands(NamedTuple):
    """What a node read when it ran by itself, as under auto_forward."""

    arrays: list[NdArray]
    snapshots: list[SharedSnapshot]

    def are_untouched(self, node: Node) -> bool:
        for snapshot in self.snapshots:
            (storage,) = snapshot.storages
            if snapshot.copies or not snapshot.waiting or storage.written > snapshot.time:
                return False
        return all(map(operator.is_, self.arrays, [x._data for x in node._sources]))


def needed_sources(nodes: Sequence[Node]) -> Iterator[tuple[Node, list[Variable]]]:
    """Each node in reverse order, with the sources that neither it nor a later node overwrites."""
    saved: set[Storage] = set()
    for node in reversed(nodes):
        saved.update([node._sources[position]._data._storage for position in node._writes])
        yield node, [x for x in node._sources if x._data._storage not in saved]


def keep_operands(nodes: Sequence[Node], read: Collection[Storage] | None = None) -> None:
    """Have the operands of `nodes`, or those among `read`, copied before they change."""
    for node, sources in needed_sources(nodes):
        snapshots = [
            SharedSnapshot.of(x._data._storage.base, _is_computed(x))
            for x in sources
            if read is None or x._data._storage in read
        ]
        node._operands = Operands([x._data for x in node._sources], snapshots)


def _is_computed(x: Variable) -> bool:
    """A reshape of a leaf lies on that leaf's array, which no forward can restore."""
    while x._parent is not None and isinstance(x._parent.function, Reshape):
        x = x._parent._sources[0]
    return x._parent is not None


def release_operands(nodes: Sequence[Node], unless_read: bool = False) -> set[Snapshot]:
    """With `unless_read`, a node keeps them if a backward from elsewhere may still reach it.

    Returns the snapshots that the nodes have let go.
    """
    snapshots: set[Snapshot] = set()
    released: set[Node] = set()
    for node in reversed(nodes):
        if not (unless_read and _has_other_reader(node, released)):
            released.add(node)
            if operands := node._operands:
                snapshots.update(operands.snapshots)
                node._operands = None
    return snapshots


def _has_other_reader(node: Node, released: Collection[Node]) -> bool:
    for result in node._all_results():
        for reference in tuple(result._readers or ()):
            if (reader := reference()) and reader._operands and reader not in released:
                return True
    return False


def _is_as_built(nodes: Sequence[Node]) -> bool:
    """Whether each node with a gradient ran by itself, on operands that nothing has touched."""
    for node in nodes:
        operands = node._operands
        untouched = operands.are_untouched(node) if operands else not node.need_grad
        if not untouched:
            return False
    return True


@contextmanager
def rewound(
    roots: Sequence[Variable],
    nodes: Sequence[Node],
    leaves: Leaves = (),
    seed: NdArray | None = None,
    readers: Sequence[Node] = (),
) -> Iterator[None]:
    """In the block, the graph's arrays hold what its nodes read. What is lost reads as cleared.

    `readers` run in the block, and keep those values for a backward of their own.
    """
    pairs = list(leaves)
    if not pairs and nodes and nodes[-1]._operands and _is_as_built(nodes):
        yield
        return
    for node in nodes:
        if operands := node._operands:
            pairs += zip(node._sources, operands.arrays, strict=True)
    with _on_former_arrays(pairs):
        stand_ins = _replacements(roots, nodes)
        if stand_ins:  # What backward writes, or starts from, stays as it is now.
            gradients = [x._grad for node in nodes for x in node._sources]
            for array in [*gradients, seed]:
                if array is not None:
                    stand_ins.pop(array._storage, None)
        with _exchanged(stand_ins):
            started = tick()
            yield
            _keep_stand_ins(readers, stand_ins.keys(), started)


def _keep_stand_ins(readers: Sequence[Node], storages: Set[Storage], started: int) -> None:
    """No write tells the snapshots when `storages` get their own values back."""
    copy_of = functools.cache(lambda storage: SharedSnapshot.since(storage, started))
    for node in readers:
        if node._operands:
            read = storages & {x._data._storage.base for x in node._sources}
            node._operands.snapshots.extend(map(copy_of, read))


@contextmanager
def inputs_rewound(
    snapshot: Snapshot, leaves: Leaves, spared: Collection[Storage]
) -> Iterator[None]:
    """As `rewound`, for a backward that has its own copy of the results."""
    stand_ins = {
        storage: values_at(storage, [snapshot.time]) or _lost(storage, snapshot.time)
        for storage in snapshot.copies.keys() - snapshot.results - set(spared)
    }
    with _on_former_arrays(leaves), _exchanged(stand_ins):
        yield


def _replacements(roots: Sequence[Variable], nodes: Sequence[Node]) -> dict[Storage, Storage]:
    """For each storage that has changed, one with the values that forward read."""
    reads = _reading_times(nodes, _needed_nodes(roots, nodes))
    stand_ins: dict[Storage, Storage] = {}
    changed: set[Storage] = set()

    def settle(storage: Storage, computed_alike: bool = False) -> None:
        if not (times := reads.pop(storage, None)):
            return
        old = values_at(storage, times)
        if old is None and storage.is_still_freed():
            return  # The caller withholds it.
        if old is None and computed_alike:
            stand_ins[storage] = storage.dated(min(times))
        elif old is not storage:
            stand_ins[storage] = old or _lost(storage, min(times))
            changed.add(storage)

    for node in nodes:
        if isinstance(node.function, Reshape):
            continue
        count = len(node._arrays) - len(node._writes)
        operands = [
            a._storage.base for a in (*(x._data for x in node._sources), *node._arrays[count:])
        ]
        for storage in operands:
            if storage.snapshots:  # Else forward did not use it, as with the seeds of a `sink`.
                settle(storage)
        for array in node._arrays[:count]:
            settle(array._storage, computed_alike=changed.isdisjoint(operands))
    return stand_ins | _outdated_copies(nodes)


def _outdated_copies(nodes: Sequence[Node]) -> dict[Storage, Storage]:
    """A reader of state gets the next writer's copy, which is lost if it changed between them."""
    saved: dict[Storage, tuple[Node, Storage]] = {}
    stand_ins = {}
    for node in reversed(nodes):
        for position, array in zip(node._writes[::-1], node._arrays[::-1], strict=False):
            saved[node._sources[position]._data._storage] = (node, array._storage)
        if not saved or not node._ran_at_call or isinstance(node.function, Reshape):
            continue
        ran = node._arrays[0]._storage.written_before_freeing
        for state in saved.keys() & {x._data._storage for x in node._sources}:
            writer, copy = saved[state]
            if writer is not node and copy.cleared is None:
                old = values_at(state, [ran])
                changed = (writer._state_times or {}).get(state, 0)
                is_same = copy.holds_same(old) if old else changed <= ran
                if not is_same:
                    stand_ins[copy] = _lost(copy, copy.written)
    return stand_ins


def _needed_nodes(roots: Sequence[Variable], nodes: Sequence[Node]) -> set[Node | None]:
    """All but those behind an intact result on which `need_grad = False` stops the gradient."""
    needed = {root._parent for root in roots}
    for node in reversed(nodes):
        if node in needed:
            ran = node._arrays[0]._storage.written_before_freeing
            for x in node._sources:
                storage = x._data._storage
                if x._need_grad is not False or not storage.has_value or storage.written > ran:
                    needed.add(x._parent)
    return needed


def _reading_times(
    nodes: Sequence[Node], needed: Collection[Node | None]
) -> dict[Storage, list[int]]:
    """When the runs that gave the root its values used each storage.

    Where one of the `needed` nodes has read it, the other readers do not count. They may be
    earlier steps of a recurrence, from before the weights were updated.
    """
    reads: dict[Storage, list[int]] = defaultdict(list)
    needed_reads: dict[Storage, list[int]] = defaultdict(list)
    overwritten: dict[Storage, int] = {}
    for node, sources in needed_sources(nodes):
        if isinstance(node.function, Reshape):
            continue
        results = [array._storage for array in node._arrays]
        # If a result is newer than its readers, another forward has run this node again.
        later = (t for s in results for t in reads.get(s, ()))
        ran = min([overwritten.get(results[0], results[0].written_before_freeing), *later])
        overwritten.update({node._sources[i]._data._storage: ran for i in node._writes})
        if ran:
            for storage in results:
                if storage not in overwritten:
                    reads[storage] = reads[storage] or [ran]
            for x in sources:
                reads[x._data._storage.base].append(ran)
                if node in needed:
                    needed_reads[x._data._storage.base].append(ran)
    return reads | needed_reads


def _lost(storage: Storage, time: int) -> Storage:
    stand_in = storage.dated(time)
    stand_in.clear(storage.cleared or _LOST)
    return stand_in


@contextmanager
def _exchanged(stand_ins: Mapping[Storage, Storage]) -> Iterator[None]:
    written = {s: other.written for s, other in stand_ins.items() if other.cleared is None}
    for storage, stand_in in stand_ins.items():
        storage.exchange(stand_in)
    try:
        yield
    finally:
        for storage, stand_in in stand_ins.items():
            storage.exchange(stand_in)
            if stand_in.cleared is None and stand_in.written > written.get(storage, math.inf):
                storage.assign(stand_in.read(HOST), stand_in.dtype)  # A hook has written it.


@contextmanager
def _on_former_arrays(leaves: Leaves) -> Iterator[None]:
    former: dict[Variable, NdArray] = {}
    for x, array in leaves:
        if former.setdefault(x, array)._storage is not array._storage:
            former[x] = NdArray._on(_lost(array._storage, 0), array.shape)
    with ExitStack() as undo:
        for x, array in former.items():
            if array._storage is not x._data._storage and not x._parent and array.shape == x.shape:
                undo.callback(_put, x, x._data)
                _put(x, array)
        yield


def _put(leaf: Variable, array: NdArray) -> None:
    leaf._data._storage.prepare_change()
    leaf._data = array
    edits.note()
