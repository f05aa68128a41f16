"""Where arrays live. A device's extension implements this interface for its own memory."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnlayers.graph.spec import ALIGNMENT, Array, DType, Spec


class Memory:
    """The host's memory, and the base class of a device's."""

    name = "host"
    #: What DLPack calls it, and its default stream.
    dlpack_device = (1, 0)
    dlpack_stream: int | None = None

    def current(self) -> AbstractContextManager[Any]:
        """Inside the `with` block, its array library works here."""
        return nullcontext()

    def allocate(self, size: int, dtype: DType) -> Array:
        """A flat array with undefined contents. Raises MemoryError if there is no room."""
        raw = np.empty(size * dtype.itemsize + ALIGNMENT, np.uint8)
        start = -raw.__array_interface__["data"][0] % ALIGNMENT
        return raw[start : start + size * dtype.itemsize].view(dtype)

    def view(self, flat: Array, start: int, spec: Spec) -> Array:
        """The array described by `spec` whose first element is `start` bytes into `flat`."""
        strides = tuple(step * spec.dtype.itemsize for step in spec.strides)
        return np.ndarray(spec.shape, spec.dtype, flat.view(np.uint8), start, strides)

    def fill(self, array: Array, value: float) -> None:
        array[...] = value

    def upload(self, target: Array, source: np.ndarray) -> None:
        """Copy a contiguous host array here. `source` may change as soon as this returns."""
        target[...] = source

    def download(self, target: np.ndarray, source: Array) -> None:
        """Copy a contiguous array to the host, after all work that is queued."""
        target[...] = source

    def to_host(self, array: Array) -> np.ndarray:
        """The values of an array of any strides, for inspection."""
        return np.asarray(array)

    def duplicate(self, flat: Array) -> Array:
        copy = self.allocate(flat.size, flat.dtype)
        self.copy_into(copy, flat)
        return copy

    def copy_into(self, target: Array, source: Array) -> None:
        """Copy between two flat arrays here, of one size and type."""
        if self is HOST:
            target[...] = source
        else:
            with self.current():
                self.copy(self.address(target), self.address(source), source.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy between two addresses."""
        ctypes.memmove(target, source, nbytes)

    def address(self, array: Array) -> int:
        """Where `array` starts. One that is given as its address stays that."""
        return array if type(array) is int else int(array.ctypes.data)

    def join_streams(self) -> None:
        """Make the default stream and the thread's current one wait for each other's work."""

    def open_capsule(self, capsule: Any, immutable: bool) -> Array:
        """The array in a DLPack capsule."""
        source: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
        return np.from_dlpack(source)

    def is_aligned(self, array: Array) -> bool:
        """Whether kernels can start where another library's array starts."""
        return bool(array.flags.aligned)

    def synchronize(self) -> None:
        """Wait for all work that is queued."""

    def timed(self, run: Callable[[], None]) -> float:
        """The seconds that the work queued by `run` takes here."""
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


HOST = Memory()
