"""The values behind an NdArray: a flat copy in each memory, synchronised lazily."""

from __future__ import annotations

import itertools
import zlib
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.spec import Array, DType

#: Orders writes, across all storages.
tick = itertools.count(1).__next__
_FLOAT32 = np.dtype(np.float32)
_LARGE_BYTES = 1 << 16


class ClearedError(RuntimeError):
    """A value was read that a plan did not keep."""


class _Look(NamedTuple):
    """The values' checksum as a view was handed out, and when the view before that one was."""

    previous: int
    time: int
    checksum: int


class Storage:
    """Holds one of: current copies, a fill that is still pending, or the reason it is cleared."""

    __slots__ = (
        "__weakref__",
        "_look",
        "_lost",
        "cleared",
        "copies",
        "current",
        "dtype",
        "exposed",
        "freed",
        "lent",
        "pending",
        "seen",
        "shared",
        "size",
        "written",
    )

    #: While set, the first view after that time takes a checksum, to tell reading from writing.
    audit_since: ClassVar[int] = 0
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
        #: Where another library shares its copy, and so may change it at any time.
        self.lent: Memory | None = None
        #: When it was last written, and when a writable view was last handed out.
        self.written = 0
        self.exposed = 0
        #: When the user last freed it, and when the values that it then lost were written.
        self.freed = -1
        self._lost = 0
        #: Whether anything has read the values that it now holds.
        self.seen = False
        self._look: _Look | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle takes the values alone, on the host."""
        values = None if self.pending is not None or self.cleared else self.read(HOST)
        return _restored, (self.size, self.dtype, values, self.pending, self.cleared)

    @property
    def zeroing(self) -> bool:
        """Whether nothing has touched it since it was zeroed."""
        return self.pending == 0

    @property
    def blank(self) -> bool:
        """Whether a gradient stored here has nothing to add to."""
        return self.pending == 0 or self.cleared is not None

    @property
    def has_value(self) -> bool:
        return self.cleared is None and bool(self.written or self.current)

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
        if self.lent is not None and self.lent in self.current:
            self.current = (self.lent,)
        if memory not in self.current:
            self._fetch(memory)
        self.seen = True
        return self.copies[memory]

    def write(self, memory: Memory, dtype: DType, time: int, spare: Array = None) -> Array:
        """The copy in `memory`, to be overwritten whole. `spare` serves if there is none."""
        if dtype != self.dtype:
            self.copies, self.dtype, self.lent = {}, dtype, None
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
        return self.write(HOST, dtype, tick())

    def assign(self, values: np.ndarray, dtype: DType) -> None:
        """Copy `values` in. A large batch goes straight to the device that used the last one."""
        device = self.current[-1] if self.current else HOST
        same = values.dtype == dtype == self.dtype and values.flags.c_contiguous
        if device is HOST or self.lent or not same or values.nbytes < _LARGE_BYTES:
            self.overwrite(dtype).reshape(values.shape)[...] = values
        else:
            device.upload(self.write(device, dtype, tick()), values.reshape(-1))

    def expose(self, memory: Memory) -> Array:
        """The current copy in `memory`, which the caller may change."""
        array = self.read(memory)
        self.current = (memory,)
        previous, self.exposed = self.exposed, tick()
        if previous < Storage.audit_since and memory is HOST:
            self._look = _Look(previous, self.exposed, self._checksum())
        return array

    def may_differ_from(self, time: int) -> bool:
        """Whether it was written after `time`, directly or for all we know through a view."""
        if self.written > time or self.exposed <= time:
            return self.written > time
        look = self._look
        return not (
            look and look.previous <= time < look.time and look.checksum == self._checksum()
        )

    def _checksum(self) -> int:
        return zlib.crc32(self.read(HOST).view(np.uint8))

    def fill(self, value: float) -> None:
        self.current, self.pending, self.cleared = (), value, None
        self.written = tick()

    def free(self) -> None:
        """Free the values, for the user. Reading them then gives zeros."""
        self._lost = self.written_before_freeing
        self.fill(0)
        self.copies, self.freed = {}, self.written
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
        self.copies, self.seen = {}, False
        self.current, self.pending, self.cleared = (), None, reason

    def _fetch(self, memory: Memory) -> None:
        if self.cleared is not None:
            raise ClearedError(self.cleared)
        if memory not in self.copies:
            self.copies[memory] = memory.allocate(self.size, self.dtype)
        target = self.copies[memory]
        if self.pending is not None:
            memory.fill(target, self.pending)
            self.pending = None
        elif memory is HOST:
            source = self.current[0]
            source.download(target, self.copies[source])
        else:
            memory.upload(target, self.read(HOST))
        self.current += (memory,)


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

    __slots__ = ("_elements", "_whole")

    def __init__(self, whole: Storage, start: int, size: int) -> None:
        super().__init__(size, whole.dtype)
        self._whole, self._elements = whole, slice(start, start + size)
        self.pending, self.written, self.shared = None, tick(), True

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
