"""Pauses Python's garbage collector while a large graph is traced, planned and bound."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nnlayers import forks

_MANY_OBJECTS = 10_000
_paused: set[int] = set()  # The threads that have paused the collector.


@contextmanager
def collector_paused() -> Iterator[None]:
    """The passes make many long-lived objects, which each collection would walk again."""
    if not gc.isenabled():
        yield
        return
    _paused.add(threading.get_ident())
    gc.disable()
    try:
        yield
        # One walk makes them old. Left alone, each younger generation would walk them in turn.
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.collect(1)
    finally:
        gc.enable()
        _paused.discard(threading.get_ident())


def _resume_collector() -> None:
    """In a forked child, which lacks the thread that would do it."""
    if _paused:
        _paused.clear()
        gc.enable()


forks.in_child(_resume_collector)
