"""Keeps a forked child from waiting on its parent's threads, or deleting its parent's files."""

from __future__ import annotations

# This registers its own and logging's handlers first, so a fork takes their locks after ours.
import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_gate = threading.Condition()
_postponing: list[int] = []  # The threads that are inside `postponed`.


def lock() -> threading.Lock:
    """A lock that a child finds free. What it guards must be usable at every moment."""
    made = threading.Lock()
    _locks.add(made)
    return made


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Another thread's fork waits for the end of this block.

    It is for brief work that must not be copied half done, such as an import, or starting a
    program whose pipes the child would hold open.
    """
    with _gate:
        _postponing.append(threading.get_ident())
    try:
        yield
    finally:
        with _gate:
            _postponing.remove(threading.get_ident())
            _gate.notify_all()


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None, prefix: str | None = None) -> Iterator[Path]:
    """As a TemporaryDirectory, except that a forked child leaves it alone when it exits."""
    with postponed():  # tempfile takes a lock of its own.
        folder, owner = tempfile.mkdtemp(prefix=prefix, dir=parent), os.getpid()
    try:
        yield Path(folder)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


def in_child(handler: Callable[[], object]) -> None:
    """Call `handler` in each forked child."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=handler)


def _close_gate() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: set(_postponing) <= {threading.get_ident()})


def _free_locks() -> None:
    for held in filter(lambda candidate: candidate.locked(), _locks):
        held.release()


def _free_cached_properties() -> None:
    """Before Python 3.12, each holds a lock while it computes a value for any instance."""
    modules = [m for name, m in sys.modules.items() if m and name.startswith("nnlayers.")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for attribute in (x for owner in classes for x in vars(owner).values()):
        if isinstance(attribute, functools.cached_property):
            vars(attribute)["lock"] = threading.RLock()


in_child(_free_locks)
if sys.version_info < (3, 12):
    in_child(_free_cached_properties)
if sys.platform != "win32":
    os.register_at_fork(
        before=_close_gate, after_in_parent=_gate.release, after_in_child=_gate.release
    )
