"""Recurring: a cache that is large only while what it drops is wanted again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

#: The room that it gains when a dropped key comes back, and loses when a new one comes.
_GAIN, _LOSS = 3, 2


class Recurring(Generic[T]):
    """It has room for `fewest` items at least, and for `most` at most."""

    def __init__(self, fewest: int, most: int) -> None:
        self._room, self._fewest, self._most = fewest, fewest, most
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._dropped: OrderedDict[int, None] = OrderedDict()  # Hashes, which keep nothing alive.
        #: Whether the last key was a new one.
        self._in_stream = False

    def find(self, key: Hashable) -> T | None:
        if (found := self._items.get(key)) is not None:
            self._items.move_to_end(key)
            self._in_stream = False
        return found

    def put(self, key: Hashable, item: T) -> None:
        """Call `trim` afterwards."""
        is_known, self._items[key] = key in self._items, item
        if is_known:
            return
        is_back = self._dropped.pop(hash(key), False) is None
        room = self._room + (_GAIN if is_back else -_LOSS)
        self._room = min(max(room, self._fewest), self._most)
        if self._in_stream and not is_back:
            # In a stream of new keys, each goes before the collector has had to look at it.
            self._items.move_to_end(key, last=False)
        self._in_stream = not is_back

    def trim(self) -> None:
        while len(self._items) > self._room:
            self._dropped[hash(self._items.popitem(last=False)[0])] = None
            if len(self._dropped) > self._most:
                self._dropped.popitem(last=False)

    def clear(self) -> None:
        self._items.clear()
