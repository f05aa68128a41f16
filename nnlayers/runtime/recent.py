"""Recent: a least-recently-used cache whose items have weights."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from nnlayers import forks

T = TypeVar("T")


class Recent(Generic[T]):
    """A mapping that forgets what was used least recently, once its weights pass `capacity`."""

    def __init__(self, capacity: int, weigh: Callable[[T], int] = lambda item: 1) -> None:
        self._room, self._weigh = capacity, weigh
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = forks.lock()

    def get(
        self, key: Hashable, make: Callable[[], T], keeps: Callable[[T], bool] | None = None
    ) -> T:
        with self._lock:
            found = self._items.pop(key, None)
            if found is not None:
                self._items[key] = found
                return found
        made = make()
        if keeps is not None and not keeps(made):
            return made
        with self._lock:
            found = self._items.setdefault(key, made)
            if found is made:
                self._room -= self._weigh(made)
            while self._room < 0 and len(self._items) > 1:
                self._room += self._weigh(self._items.popitem(last=False)[1])
        return found
