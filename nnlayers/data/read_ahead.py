"""Reading the next batch in a thread, in a way that survives a fork."""

from __future__ import annotations

import contextvars
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_SECONDS_TO_WAIT_AT_FORK = 1.0
#: The threads that are reading, each with the event that it sets at its end.
_reading: dict[threading.Thread, threading.Event] = {}


class ReadAhead(Generic[T]):
    """Calls `read` in a thread of its own."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._outcome: tuple[T] | BaseException | None = None
        self._done, self._process = threading.Event(), os.getpid()
        # A daemon, unlike a pool's threads, never holds up the process's exit.
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=[self._run, read], daemon=True)
        _reading[thread] = self._done
        thread.start()

    def _run(self, read: Callable[[], T]) -> None:
        try:
            self._outcome = (read(),)
        except BaseException as error:
            self._outcome = error
        _reading.pop(threading.current_thread(), None)
        self._done.set()

    @property
    def is_lost(self) -> bool:
        """Whether this process was forked during the read, and so lacks its thread."""
        return self._outcome is None and self._process != os.getpid()

    def wait(self) -> None:
        if self._outcome is None:
            self._done.wait()

    def result(self) -> T:
        """What `read` returns. What it raises is raised here."""
        self.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome[0]


def _let_reads_finish() -> None:
    """A loader may hold a lock, such as a generator's, that a forked child could never take.

    The wait is bounded, since a loader may in turn be waiting for the thread that forks.
    """
    deadline = time.monotonic() + _SECONDS_TO_WAIT_AT_FORK
    for thread, done in _reading.copy().items():
        if thread is not threading.current_thread():
            done.wait(deadline - time.monotonic())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_reads_finish, after_in_child=_reading.clear)
