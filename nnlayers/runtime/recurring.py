"""Recurring: a least-recently-used cache that grows only when what it dropped is wanted again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recurring(Generic[T]):
    """It holds `fewest` items at first, and never more than `most`."""

    def __init__(self, fewest: int, most: int) -> None:
        self._room, self._most = fewest, most
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._dropped: OrderedDict[int, None] = OrderedDict()  # Hashes, which keep nothing alive.

    def find(self, key: Hashable) -> T | None:
        if (found := self._items.get(key)) is not None:
            self._items.move_to_end(key)
        return found

    def put(self, key: Hashable, item: T) -> None:
        if hash(key) in self._dropped:
            del self._dropped[hash(key)]
            self._room = min(self._room + 2, self._most)
        self._items[key] = item
        if len(self._items) > self._room:
            self._dropped[hash(self._items.popitem(last=False)[0])] = None
            if len(self._dropped) > self._most:
                self._dropped.popitem(last=False)

    def clear(self) -> None:
        self._items.clear()
