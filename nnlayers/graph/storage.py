"""The values behind an NdArray: a flat copy in each memory, synchronised lazily."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nnlayers.graph.deferred import RECORDING, Deferred
from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.spec import Array, DType

if TYPE_CHECKING:
    from nnlayers.graph.snapshot import Snapshot

#: Orders writes, across all storages.
tick = itertools.count(1).__next__
_FLOAT32 = np.dtype(np.float32)
_LARGE_BYTES = 1 << 16
_CONTENTS = (
    "copies",
    "current",
    "dtype",
    "pending",
    "cleared",
    "written",
    "exposed",
    "lent",
    "view",
)


class ClearedError(RuntimeError):
    """A value was read that a plan did not keep."""


class Storage:
    """Holds one of: current copies, a fill that is still pending, or the reason it is cleared.

    Zeroing one that is viewed fills it at once, and leaves `pending` to say that it is untouched.
    Work that `auto_forward` has put off runs before anything could tell that it was.
    """

    __slots__ = (
        "__weakref__",
        "_lost",
        "addressed",
        "awaited",
        "cleared",
        "copies",
        "current",
        "dtype",
        "exposed",
        "freed",
        "intact",
        "is_state",
        "lent",
        "pending",
        "seen",
        "shared",
        "shown",
        "size",
        "snapshots",
        "used",
        "view",
        "written",
    )

    #: When the user last freed any storage.
    last_freed: ClassVar[int] = 0

    def __init__(self, size: int, dtype: DType = _FLOAT32) -> None:
        self.size = size
        self.dtype = dtype
        self.copies: dict[Memory, Array] = {}
        self.current: tuple[Memory, ...] = ()
        self.pending: float | None = 0
        self.cleared: str | None = None
        #: Whether a Variable outside its own graph may read it, so that plans must keep it.
        self.shared = False
        #: Whether some function overwrites it, so that a plan may do more than compute it again.
        self.is_state = False
        #: Where another library shares its copy, and so may change it at any time.
        self.lent: Memory | None = None
        #: The host array that all writable views are made from, for as long as one is alive.
        self.view: weakref.ref[np.ndarray] | None = None
        #: The same for read-only views.
        self.shown: weakref.ref[np.ndarray] | None = None
        #: Whether the user has been given its address.
        self.addressed = False
        #: The work that has yet to write it.
        self.awaited: Deferred | None = None
        #: The snapshots of the forward calls that have used it.
        self.snapshots: tuple[weakref.ref[Snapshot], ...] = ()
        #: When it was last written, and when a writable view was last handed out.
        self.written = 0
        self.exposed = 0
        #: When the last tape that read or overwrote it had run.
        self.used = 0
        #: The start and end of a period in which its views are known to have only read it.
        self.intact = (0, 0)
        #: When the user last freed it, and when the values that it then lost were written.
        self.freed = -1
        self._lost = 0
        #: Whether anything has read the values that it now holds.
        self.seen = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle takes the values alone, on the host."""
        self.settle()
        values = self.read(HOST) if self.current or self.base is not self else None
        return _restored, (self.size, self.dtype, values, self.pending, self.cleared)

    def settle(self) -> None:
        """Run the work that has yet to write it."""
        if (awaited := self.awaited) is not None:
            awaited.settle(self)

    def prepare_change(self) -> None:
        """Run the work that has yet to write it or to read it."""
        self.settle()
        for tape in tuple(RECORDING):
            if self in tape.operands:
                tape.settle(self)

    def _prepare_loss(self) -> None:
        if (awaited := self.awaited) is not None:
            awaited.cancel(self)
        if RECORDING:
            self.prepare_change()

    def expect(self, work: Deferred, dtype: DType, time: int) -> None:
        """Count as written at `time`, with values that `work` brings. It must have no array yet."""
        self.awaited, self.dtype, self.written = work, dtype, time
        self.pending = self.cleared = None

    @property
    def zeroing(self) -> bool:
        """Whether nothing has touched it since it was zeroed."""
        if self.awaited is not None and self.pending == 0:
            self.settle()
        return self.pending == 0 and not (self.current and self.copies[HOST].any())

    @property
    def blank(self) -> bool:
        """Whether a gradient stored here has nothing to add to."""
        if self.awaited is not None and self.pending == 0:
            self.settle()
        return self.cleared is not None if self.pending != 0 else not self.current or self.zeroing

    @property
    def base(self) -> Storage:
        """The storage that owns its elements."""
        return self

    @property
    def is_read_only(self) -> bool:
        """Whether writing it leaves alone the memory that it now reads."""
        return False

    @property
    def is_viewed(self) -> bool:
        """Whether a view or another library can read and change its values unseen."""
        if self.lent is not None:
            return self.lent in self.copies
        return self.view is not None and self.view() is not None and self.current == (HOST,)

    @property
    def changes_unseen(self) -> bool:
        """Whether its values can change with no call of its methods."""
        return self.addressed or type(self) is not Storage or self.is_viewed

    def share_in(self, memory: Memory) -> None:
        """Note that another array lies on its copy in `memory`."""
        self.lent = memory

    @property
    def has_value(self) -> bool:
        return self.cleared is None and bool(self.written or self.current or self.awaited)

    @property
    def written_before_freeing(self) -> int:
        return self._lost if self.freed == self.written else self.written

    def is_still_freed(self) -> bool:
        """Whether it holds only the zeros that `free` left. A view may have been written since."""
        if self.freed != self.written or self.cleared is not None:
            return False
        return self.zeroing or not self.read(HOST).any()

    def read(self, memory: Memory) -> Array:
        """The current copy in `memory`, which the caller must not change."""
        if self.awaited is not None:
            self.settle()
        if self.lent is not None and self.lent in self.current:
            self.current = (self.lent,)
        if memory not in self.current:
            self._fetch(memory)
        self.seen = True
        return self.copies[memory]

    def show(self) -> np.ndarray:
        """The host's copy, for the user to read."""
        array = self.read(HOST)
        view = self.shown() if self.shown else None
        if view is None or view.dtype != array.dtype or not np.may_share_memory(view, array):
            view = _as_base(array)
            self.shown = weakref.ref(view)
        return view

    def write(self, memory: Memory, dtype: DType, time: int, spare: Array = None) -> Array:
        """The copy in `memory`, to be overwritten whole. `spare` serves if there is none."""
        if RECORDING or self.awaited is not None:
            self.prepare_change()
        if time < self.used:  # The writer made a tape run, whose calls must count as earlier.
            time = tick()
        for reference in self.snapshots:
            snapshot = reference()
            if snapshot and snapshot.waiting and (self.is_state or self not in snapshot.results):
                snapshot.save(self, time)
        if dtype != self.dtype:
            self.copies, self.dtype, self.lent, self.view = {}, dtype, None, None
        array = self.copies.get(memory)
        if array is None:
            array = memory.allocate(self.size, dtype) if spare is None else spare
            self.copies[memory] = array
        self.current = (memory,)
        self.pending = self.cleared = None
        self.written, self.seen = time, False
        return array

    def overwrite(self, dtype: DType) -> Array:
        """The host's copy, which the user is about to fill."""
        self._prepare_assignment()
        return self.write(HOST, dtype, tick())

    def assign(self, values: np.ndarray, dtype: DType) -> None:
        """Copy `values` in. A large batch goes straight to the device that used the last one."""
        self.prepare_change()
        device = self.current[-1] if self.current else HOST
        same = values.dtype == dtype == self.dtype and values.flags.c_contiguous
        if device is HOST or self.lent or not same or values.nbytes < _LARGE_BYTES:
            self.overwrite(dtype).reshape(values.shape)[...] = values
            if self.lent:
                self.read(self.lent)
        else:
            self._prepare_assignment()
            device.upload(self.write(device, dtype, tick()), values.reshape(-1))

    def expose(self, memory: Memory) -> Array:
        """The current copy in `memory`, which the caller may change."""
        self.prepare_change()
        array = self.read(memory)
        self.current, self.pending = (memory,), None
        for reference in self.snapshots:
            snapshot = reference()
            if snapshot and (snapshot.waiting or snapshot.watches(self)):
                snapshot.save(self)
        self.exposed = tick()
        if memory is not HOST:
            return array
        view = self.view() if self.view else None
        if view is None:
            view = _as_base(array)
            self.view = weakref.ref(view)
        return view

    def _prepare_assignment(self) -> None:
        if RECORDING or self.awaited is not None:
            self.prepare_change()
        for reference in self.snapshots:
            if (snapshot := reference()) and snapshot.waiting:
                snapshot.save(self)

    def may_differ_from(self, time: int) -> bool:
        """Whether it was written after `time`, directly or for all we know through a view."""
        since, until = self.intact
        only_read = since <= time and self.exposed < until
        return self.written > time or (self.exposed > time and not only_read)

    def holds_same(self, other: Storage) -> bool:
        """Whether both have values, with the same bits."""
        if other is self:
            return True
        if self.cleared or other.cleared or self.dtype != other.dtype:
            return False
        bits = f"u{self.dtype.itemsize}"
        return not (self.read(HOST).view(bits) != other.read(HOST).view(bits)).any()

    def dated(self, time: int) -> Storage:
        """A storage on the same arrays, which counts as written at `time`."""
        self.settle()
        other = Storage(self.size, self.dtype)
        other.copies, other.current, other.written = dict(self.copies), self.current, time
        other.pending, other.cleared = self.pending, self.cleared
        return other

    def duplicate(self, spare: Storage | None = None) -> Storage:
        """A copy of what it holds. It takes over the array of `spare`, if that fits."""
        other = self.dated(self.written)
        other.copies = {}
        if self.current:
            memory = self.lent if self.lent and self.lent in self.current else self.current[-1]
            target = spare.copies.get(memory) if spare and spare.dtype == self.dtype else None
            if target is None:
                target = memory.allocate(self.size, self.dtype)
            memory.copy_into(target, self.copies[memory])
            other.copies, other.current = {memory: target}, (memory,)
        return other

    def exchange(self, other: Storage) -> None:
        """Swap contents with `other`."""
        self.prepare_change()
        for name in _CONTENTS:
            own = getattr(self, name)
            setattr(self, name, getattr(other, name))
            setattr(other, name, own)

    def fill(self, value: float) -> None:
        self._prepare_assignment()
        viewed = (self.lent or self.view) and self.is_viewed
        self.current, self.pending, self.cleared = (), value, None
        self.written = tick()
        if viewed:  # Whoever looks must see the value, and what they then write must stay.
            memory = self.lent or HOST
            self._fetch(memory)
            self.pending = 0 if value == 0 and memory is HOST else None

    def free(self) -> None:
        """Free the values, for the user. Reading them then gives zeros."""
        self._prepare_loss()
        self._lost = self.written_before_freeing
        self.copies, self.current, self.pending, self.cleared = {}, (), 0, None
        self.lent = self.view = None
        self.written = self.freed = tick()
        Storage.last_freed = tick()

    def withhold(self, reason: str) -> None:
        """Until `release`, a freed storage is one that a plan did not keep."""
        self.clear(reason)
        self.written = self._lost

    def release(self) -> None:
        if self.cleared is not None:  # Else it doubles as a gradient, which has been written.
            self.pending, self.cleared, self.written = 0, None, self.freed

    def clear(self, reason: str) -> None:
        """Free the values. Reading them then raises `reason`."""
        self._prepare_loss()
        self.copies, self.seen, self.lent, self.view = {}, False, None, None
        self.current, self.pending, self.cleared = (), None, reason

    def _fetch(self, memory: Memory) -> None:
        if self.cleared is not None:
            raise ClearedError(self.cleared)
        if memory not in self.copies:
            self.copies[memory] = memory.allocate(self.size, self.dtype)
        target = self.copies[memory]
        if self.pending is not None and not self.current:
            memory.fill(target, self.pending)
            self.pending = None
        elif memory is HOST:
            source = self.current[0]
            source.download(target, self.copies[source])
        else:
            memory.upload(target, self.read(HOST))
        self.current += (memory,)


def nbytes_of(storages: Iterable[Storage]) -> int:
    return sum([storage.size * storage.dtype.itemsize for storage in storages])


def _as_base(array: np.ndarray) -> np.ndarray:
    """NumPy makes an array on a buffer the base of all its views, so they keep it alive."""
    return np.frombuffer(array.view(np.uint8).data, array.dtype)


def _restored(
    size: int, dtype: DType, values: np.ndarray | None, pending: float | None, cleared: str | None
) -> Storage:
    storage = Storage(size, dtype)
    storage.pending, storage.cleared = pending, cleared
    if values is not None:
        storage.overwrite(dtype)[...] = values
    return storage


class Span(Storage):
    """Consecutive elements of another storage, which the host reads and writes in place.

    Kernels get a fresh, aligned copy, and so cannot write here.
    """

    __slots__ = ("_elements", "_whole", "start")

    def __init__(self, whole: Storage, start: int, size: int) -> None:
        super().__init__(size, whole.dtype)
        self._whole, self._elements = whole, slice(start, start + size)
        self.pending, self.written, self.shared = None, tick(), True
        #: Where in its base it starts.
        self.start: int = start + (whole.start if isinstance(whole, Span) else 0)

    @property
    def base(self) -> Storage:
        return self._whole.base

    @property
    def is_read_only(self) -> bool:
        return True

    def read(self, memory: Memory) -> Array:
        super().write(HOST, self.dtype, self.written)[...] = self._whole.read(HOST)[self._elements]
        return super().read(memory)

    def assign(self, values: np.ndarray, dtype: DType) -> None:
        self.expose(HOST).reshape(values.shape)[...] = values

    def _fetch(self, memory: Memory) -> None:
        if memory not in self.copies:
            self.copies[memory] = memory.allocate(self.size, self.dtype)
        memory.upload(self.copies[memory], self.copies[HOST])

    def write(self, memory: Memory, dtype: DType, time: int, spare: Array = None) -> Array:
        raise ValueError("a function cannot write to the result of narrow: use its copy_from")

    def overwrite(self, dtype: DType) -> Array:
        return self.expose(HOST)

    def expose(self, memory: Memory) -> Array:
        self.exposed = tick()
        return self._whole.expose(memory)[self._elements]

    def fill(self, value: float) -> None:
        self.expose(HOST)[...] = value
