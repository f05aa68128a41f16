"""What the user freed with `NdArray.clear` reads as zeros, but must not do so to backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnlayers.graph.node import ordered_nodes
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable

_FREED = "backward needs values that `clear()` has freed since forward: call forward again"


def freed_since_forward(root: Variable) -> list[Storage]:
    """The freed results behind `root`, and the leaves that were freed after a node read them."""
    found: dict[Storage, None] = {}
    for node in ordered_nodes([root]):
        results = [array._storage for array in node._arrays]
        ran = results[0].lost if results[0].is_freed else results[0].written
        for storage in (*results, *(x._data._storage for x in node._sources)):
            if storage.is_freed and 0 < ran < storage.freed:
                found[storage] = None
    return list(found)


@contextmanager
def as_not_kept(storages: Sequence[Storage]) -> Iterator[None]:
    """In the block they are as if a clear flag had freed them: computed again, or an error."""
    for storage in storages:
        storage.clear(_FREED)
        storage.written = storage.lost
    try:
        yield
    finally:
        for storage in storages:
            if storage.cleared is not None:
                storage.pending, storage.cleared, storage.written = 0, None, storage.freed
