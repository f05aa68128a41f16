"""Makes Ctrl-C wait for the end of an update, so that it leaves no model half updated."""

from __future__ import annotations

# The wrappers in `signal` raise and catch an exception at each call, to look for an enum.
import _signal as signal  # type: ignore[import-not-found]
import threading
from types import FrameType
from typing import Any


class _Deferral(threading.local):
    """After `begin`, SIGINT is delivered only when the outermost `with` block ends."""

    def __init__(self) -> None:
        self.depth = 0
        self._handler: Any = None
        self._arrived = False

    def __enter__(self) -> None:
        self.depth += 1

    def begin(self) -> None:
        # Only the main thread is interrupted, and only by a handler in Python.
        handler = signal.getsignal(signal.SIGINT)
        if self._handler is None and callable(handler):
            try:
                self._handler = signal.signal(signal.SIGINT, self._note)
            except ValueError:  # This is another thread.
                return

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1
        if self.depth == 0 and self._handler is not None:
            handler, self._handler = self._handler, None
            signal.signal(signal.SIGINT, handler)
            arrived, self._arrived = self._arrived, False
            if arrived:
                handler(signal.SIGINT, None)


deferral = _Deferral()
