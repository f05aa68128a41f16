"""Finds the storages that lie on the same memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from nnlayers.graph.memory import Memory
from nnlayers.graph.storage import Span, Storage


class Overlap(NamedTuple):
    other: Storage
    #: Where in `other` the storage starts, or None if their elements do not line up.
    offset: int | None


def overlaps(storages: Collection[Storage]) -> dict[Storage, list[Overlap]]:
    """Maps each of `storages` to the others among them that writing it would change."""
    extents: dict[Memory | Storage, list[tuple[int, int, Storage]]] = defaultdict(list)
    for storage in storages:
        for place, start in _starts(storage) if storage.size else ():
            extents[place].append(
                (start, start + storage.size * storage.base.dtype.itemsize, storage)
            )
    found: dict[Storage, dict[Storage, int | None]] = defaultdict(dict)
    for place, listed in extents.items():
        reaching: list[tuple[int, int, Storage]] = []
        for start, end, storage in sorted(listed, key=lambda extent: extent[0]):
            reaching = [extent for extent in reaching if extent[1] > start]
            for other_start, _, other in reaching:
                offset, rest = divmod(start - other_start, storage.base.dtype.itemsize)
                lined_up = not rest and storage.base.dtype == other.base.dtype
                found[storage][other] = offset if lined_up else None
                found[other][storage] = -offset if lined_up else None
                if isinstance(place, Memory) and storage.base is not other.base:
                    storage.base.share_in(place)
                    other.base.share_in(place)
            reaching.append((start, end, storage))
    return {
        storage: [Overlap(*pair) for pair in found[storage].items()]
        for storage in storages
        if storage in found and not storage.is_read_only
    }


def _starts(storage: Storage) -> Iterator[tuple[Memory | Storage, int]]:
    """The byte at which it starts in its base, and in each memory that has a copy of that."""
    base = storage.base
    start = storage.start * base.dtype.itemsize if isinstance(storage, Span) else 0
    yield base, start
    for memory, array in base.copies.items():
        yield memory, memory.address(array) + start
