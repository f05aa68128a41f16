"""Units of C source, compiled together, cached on disk and loaded into the process.

Starting a compiler costs more than a small kernel does, so several units may share a library. The
cache then holds the library, and for each unit an entry that names it.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from nnlayers import forks
from nnlayers.cpu import compiler
from nnlayers.cpu.machine import thread_count
from nnlayers.runtime import cache

_BATCH_CHARACTERS = 12_000
_RECENT_UNITS = 512


@dataclass(frozen=True)
class Unit:
    body: str
    flags: tuple[str, ...]
    #: Units with the same header and flags may share a file. One without a header stays alone.
    header: str = ""

    @functools.cached_property
    def name(self) -> str:
        text = self.header + self.body
        key = repr((text, self.flags, compiler.included(text)))
        return hashlib.sha256(key.encode()).hexdigest()[:24]


# A library is unloaded once neither a recent unit nor a living LaunchList needs it.
_recent: OrderedDict[Unit, ctypes.CDLL] = OrderedDict()
_by_name: weakref.WeakValueDictionary[str, ctypes.CDLL] = weakref.WeakValueDictionary()
_loading = forks.lock()


def locate(unit: Unit, function: str) -> tuple[ctypes.CDLL, int]:
    """Where the function that `unit` defines with `TASK(function)` starts.

    The address is valid for as long as the caller holds the library.
    """
    library = library_of(unit)
    return library, ctypes.addressof(ctypes.c_char.in_dll(library, f"{function}_{unit.name}"))


def library_of(unit: Unit) -> ctypes.CDLL:
    with _loading:
        _load([unit])
        return _recent[unit]


def load(units: Iterable[Unit]) -> None:
    """Make all `units` callable, or raise KernelsUnavailable."""
    with _loading:
        _load(units)


def _load(units: Iterable[Unit]) -> None:
    wanted = dict.fromkeys(units)
    try:
        if missing := [u for u in wanted if u not in _recent and not _load_cached(u)]:
            _build(_batches(missing))
    except OSError as error:
        advice = "set CC to a working compiler and TMPDIR to a folder where programs may run"
        raise compiler.unavailable(f"kernels cannot be built here ({error})", advice) from error
    for unit in wanted:
        _recent.move_to_end(unit)
    while len(_recent) > max(_RECENT_UNITS, len(wanted)):
        _recent.popitem(last=False)


def source_of(batch: list[Unit]) -> str:
    parts = (f"#undef UNIT\n#define UNIT {unit.name}\n{unit.body}" for unit in batch)
    return "\n".join([batch[0].header, *parts])


def _entry(kind: str, name: str) -> Path:
    return cache.entry_path("cpu", compiler.identity(), kind, name)


def _load_cached(unit: Unit) -> bool:
    name = (cache.read(_entry("unit", unit.name)) or b"").decode()
    library = _by_name.get(name)
    if library is None:
        payload = cache.read(_entry("library", name))
        if payload is None:
            return False
        library = _by_name[name] = _open(payload)
    _recent[unit] = library
    return True


def _batches(units: list[Unit]) -> list[list[Unit]]:
    batches: list[list[Unit]] = []
    unfilled: dict[object, list[Unit]] = {}
    for unit in units:
        key = (unit.header or unit, unit.flags)
        if key not in unfilled or sum(len(u.body) for u in unfilled[key]) > _BATCH_CHARACTERS:
            unfilled[key] = []
            batches.append(unfilled[key])
        unfilled[key].append(unit)
    return batches


def _build(batches: list[list[Unit]]) -> None:
    def compiled(batch: list[Unit]) -> bytes:
        return compiler.compile_library(source_of(batch), batch[0].flags)

    with ThreadPoolExecutor(thread_count()) as workers:
        for batch, payload in zip(batches, workers.map(compiled, batches), strict=True):
            name = hashlib.sha256(payload).hexdigest()
            library = _by_name[name] = _open(payload)
            _recent.update(dict.fromkeys(batch, library))
            if cache.write(_entry("library", name), payload):
                for unit in batch:
                    cache.write(_entry("unit", unit.name), name.encode())


def _open(payload: bytes) -> ctypes.CDLL:
    # From a private copy, so that nothing done to the cache can harm a running process.
    with forks.scratch_folder() as folder:
        path = folder / f"{hashlib.sha256(payload).hexdigest()}.so"
        path.write_bytes(payload)
        library = ctypes.CDLL(str(path))
    weakref.finalize(library, _close(), library._handle).atexit = False
    return library


@functools.cache
def _close() -> Callable[[int], int]:
    """It keeps the interpreter's lock, so that no fork copies a library that is half unloaded."""
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("dlclose", ctypes.CDLL(None)))
