"""The order in which a source keeps its own samples.

A source that shuffles in place builds each order on the last, so its generator alone does not
lead back to one. Each item gets a key, and an order is restored by moving the items.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnlayers.data.sources import DataSource, IndexedDataSource, family

_PROBED_ROWS = 64


class Arrangement:
    """Follows the lists and arrays of `source` that have an item for each sample."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        #: Each sequence as it was first seen. Of an array of rows, only some are kept.
        self._first: dict[str, Any] = {}
        self._moved: set[str] = set()
        self.keys()

    def _sequences(self) -> dict[str, Any]:
        return {
            f"{position}/{name}": value
            for position, member in enumerate(family(self._source))
            if not isinstance(member, IndexedDataSource)  # Those draw every order afresh.
            for name, value in vars(member).items()
            if (isinstance(value, list) or _is_plain_array(value)) and len(value) == member.size
        }

    def keys(self) -> dict[str, np.ndarray]:
        """The items' keys, for each sequence that has ever changed."""
        found = {}
        for name, items in self._sequences().items():
            if name not in self._moved:
                probe = _probe(items)
                if not _is_same(self._first.setdefault(name, probe), probe):
                    self._moved.add(name)
            if name in self._moved:
                found[name] = self._keys(name, items)
        return found

    def check(self, keys: Mapping[str, np.ndarray]) -> None:
        """Raise if `restore` cannot find that order again."""
        for name in self._moved - keys.keys():
            if _has_rows(self._first[name]):
                raise ValueError(
                    f"the source has since shuffled the rows of {name.partition('/')[2]!r}, and "
                    "their first order is lost: make the source and its iterator anew"
                )

    def restore(self, keys: Mapping[str, np.ndarray]) -> None:
        for name, items in self._sequences().items():
            if name in keys:
                self._first.setdefault(name, _probe(items))
                wanted = keys[name]
            elif name in self._moved:
                wanted = self._keys(name, self._first[name])
            else:
                continue
            present = self._keys(name, items)
            # Other items mean that the source made the sequence anew, which needs no help.
            if _is_same(present, wanted) or not _is_same(np.sort(present), np.sort(wanted)):
                continue
            sources = np.empty(len(items), int)
            sources[np.argsort(wanted, kind="stable")] = np.argsort(present, kind="stable")
            items[:] = [items[i] for i in sources] if isinstance(items, list) else items[sources]

    def _keys(self, name: str, items: Any) -> np.ndarray:
        """Numbers are their own keys, and rows have a digest. Others are numbered as first seen."""
        if _has_rows(items):
            digests = b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in items)
            return np.frombuffer(digests, np.int64)
        if isinstance(items, np.ndarray) and items.dtype.kind in "biuf":
            return items.copy()
        if all(isinstance(item, (int, np.integer)) for item in items):
            return np.array(items)
        numbers = {_identity(item): i for i, item in enumerate(self._first[name])}
        return np.array([numbers.get(_identity(item), -1) for item in items])


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and not isinstance(value, np.memmap)


def _has_rows(items: Any) -> bool:
    return isinstance(items, np.ndarray) and items.ndim > 1


def _probe(items: Any) -> Any:
    return items[:: max(len(items) // _PROBED_ROWS, 1) if _has_rows(items) else 1].copy()


def _identity(item: Any) -> Any:
    return item if isinstance(item, (str, bytes, int, float)) else (id(item),)


def _is_same(first: Sequence[Any] | np.ndarray, second: Sequence[Any] | np.ndarray) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes()
    return list(map(_identity, first)) == list(map(_identity, second))
