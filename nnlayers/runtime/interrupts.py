"""Makes Ctrl-C wait for the end of an update, so that it leaves no model half updated."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class _Deferral(threading.local):
    """After `begin`, SIGINT is delivered only when the outermost `with` block ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._handler: Any = None
        self._arrived = False

    def __enter__(self) -> None:
        self._depth += 1

    def begin(self) -> None:
        # Only the main thread is interrupted, and only by a handler in Python.
        if self._handler is None and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                signal.signal(signal.SIGINT, self._note)
                self._handler = handler

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth == 0 and self._handler is not None:
            handler, self._handler = self._handler, None
            signal.signal(signal.SIGINT, handler)
            arrived, self._arrived = self._arrived, False
            if arrived:
                handler(signal.SIGINT, None)


deferral = _Deferral()
