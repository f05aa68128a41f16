"""What the user freed with `NdArray.clear` reads as zeros, but must not do so to a gradient."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from nnlayers.graph.node import Node
from nnlayers.graph.storage import Storage

_FREED = "the gradient needs values that `clear()` has freed since forward: call forward again"


def freed_since_forward(nodes: Iterable[Node]) -> list[Storage]:
    """The storages that the user freed after the last of `nodes` that uses them had run."""
    afterwards: dict[Storage, bool] = {}
    for node in nodes:
        results = [array._storage for array in node._arrays]
        ran = results[0].written_before_freeing
        for storage in (*results, *(x._data._storage for x in node._sources)):
            afterwards[storage] = afterwards.get(storage, True) and 0 < ran < storage.freed
    return [storage for storage, late in afterwards.items() if late and storage.is_still_freed()]


@contextmanager
def withheld(storages: Sequence[Storage]) -> Iterator[None]:
    """In the block, the storages count as cleared: they are computed again, or reading raises."""
    for storage in storages:
        storage.withhold(_FREED)
    try:
        yield
    finally:
        for storage in storages:
            storage.release()
