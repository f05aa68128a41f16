"""Snapshot: the values that a forward used, copied only if they change before its backward."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

from nnlayers.graph.memory import HOST
from nnlayers.graph.storage import Storage, tick

#: Graphs that auto_forward has left alive keep at most this many old values of one array.
_MOST_SHARED = 4
_LENT, _VIEW = attrgetter("lent"), attrgetter("view")


class Snapshot:
    """While it is open, its storages call `save` before they change.

    A plan may compute `results` anew with no copy, since backward can compute them again too.
    """

    __slots__ = (
        "__weakref__",
        "_spares",
        "copies",
        "results",
        "storages",
        "time",
        "waiting",
        "watching",
    )

    def __init__(self, inputs: Collection[Storage], results: Collection[Storage] = ()) -> None:
        self.storages, self.results = (*inputs, *results), frozenset(results)
        #: When the forward ran, and how many backward calls may still come. At 0 it is closed.
        self.time = self.waiting = 0
        #: Whether it still saves what is about to be viewed. Once it is closed, a repeated
        #: backward can tell that an array was assigned, but not that a view has written it.
        self.watching = False
        #: For each storage that was about to change: when that was, and what it held.
        self.copies: dict[Storage, tuple[int, Storage]] = {}
        self._spares: dict[Storage, tuple[int, Storage]] = {}
        reference = weakref.ref(self)
        for storage in self.storages:
            storage.snapshots = (*[other for other in storage.snapshots if other()], reference)

    def open(self, time: int, waiting: int = 1) -> None:
        # Copies go into the same arrays each time, so that backward can be replayed.
        self._spares, self.copies = self.copies, {}
        self.time, self.waiting, self.watching = time, waiting, False
        for storage in (*filter(_LENT, self.storages), *filter(_VIEW, self.storages)):
            if storage.is_viewed:  # No write would tell us.
                self.save(storage)

    def watches(self, storage: Storage) -> bool:
        return self.watching and storage.written <= self.time

    def save(self, storage: Storage, time: int | None = None) -> None:
        """A plan gives its own `time`, so that its later calls count as reading the new values."""
        if storage not in self.copies:
            _, spare = self._spares.pop(storage, (0, None))
            self.copies[storage] = (time or tick(), storage.duplicate(spare))

    def changed(self) -> list[Storage]:
        """The storages that no longer hold what forward saw."""
        return [s for s, (_, old) in self.copies.items() if not _is_intact(s, old, self.time)]


class SharedSnapshot(Snapshot):
    """One storage's values, for all the nodes that auto_forward runs on them."""

    __slots__ = ()

    @staticmethod
    def of(storage: Storage, is_result: bool) -> SharedSnapshot:
        known = [s for reference in storage.snapshots if type(s := reference()) is SharedSnapshot]
        if known and known[-1]._is_current(storage):
            if not is_result:  # This reader's graph cannot compute it again.
                known[-1].results = frozenset()
            return known[-1]
        for oldest in known[: 1 - _MOST_SHARED]:
            oldest.waiting, oldest.copies = 0, {}
            storage.snapshots = tuple(r for r in storage.snapshots if r() is not oldest)
        snapshot = SharedSnapshot((), [storage]) if is_result else SharedSnapshot([storage])
        snapshot.open(tick())
        return snapshot

    @staticmethod
    def since(storage: Storage, time: int) -> SharedSnapshot:
        """One with a copy of what `storage` has held from `time` until now."""
        snapshot = SharedSnapshot([storage])
        snapshot.open(time)
        snapshot.copies[storage] = (tick(), storage.dated(time).duplicate())
        return snapshot

    def _is_current(self, storage: Storage) -> bool:
        if storage.written > self.time or self.changed():
            return False
        if self.copies:
            self.copies[storage] = (tick(), self.copies[storage][1])
        return True


class ReleasedSnapshot(Snapshot):
    """Takes over from the shared snapshots that a backward has let go, in case it is repeated."""

    __slots__ = ()

    def __init__(self, storages: Collection[Storage], released: Iterable[Snapshot] = ()) -> None:
        super().__init__(storages)
        self.time, self.watching = tick(), True
        for each in released:
            self.copies.update(each.copies)
        for storage in self.storages:
            if len(storage.snapshots) > _MOST_SHARED:
                known = [s for r in storage.snapshots if type(s := r()) is ReleasedSnapshot]
                for oldest in known[:-_MOST_SHARED]:
                    oldest.copies.pop(storage, None)
                    storage.snapshots = tuple(r for r in storage.snapshots if r() is not oldest)


_GONE = weakref.ref(Snapshot(()))


def mark_as_used(storages: Iterable[Storage]) -> None:
    """Note that a forward has used them, though no snapshot keeps what it saw."""
    for storage in storages:
        storage.snapshots = storage.snapshots or (_GONE,)


def _is_intact(storage: Storage, old: Storage, time: int) -> bool:
    """Whether views have only read it since `time`. A device is not made to wait for the answer."""
    comparable = HOST in storage.current and HOST in old.current and storage.lent in (None, HOST)
    if storage.written > time or not comparable or not storage.holds_same(old):
        return False
    storage.intact = (time, tick())
    return True


def values_at(storage: Storage, times: Sequence[int]) -> Storage | None:
    """What `storage` held at all of `times`: itself, a copy, or None if that is lost or varied."""
    first, *others = (_values_at(storage, time) for time in sorted(set(times)))
    if first is None or not all(other and first.holds_same(other) for other in others):
        return None
    return first


def _values_at(storage: Storage, time: int) -> Storage | None:
    snapshots = (reference() for reference in storage.snapshots)
    copies = (s.copies[storage] for s in snapshots if s and storage in s.copies)
    valid = [(taken, old) for taken, old in copies if old.written <= time < taken]
    if not valid:
        return storage if storage.written <= time else None
    _, old = min(valid, key=lambda copy: copy[0])
    return storage if _is_intact(storage, old, time) else old
