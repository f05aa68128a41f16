"""`nnabla.utils.progress`: tells a callback, or a program that watches a file, how far work is."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nnlayers.io.files import FilePath

__all__ = ["configure_progress", "progress"]

_SECONDS_BETWEEN_WRITES = 1.0


@dataclass
class _Listeners:
    file: FilePath = ""
    callback: Callable[[str | None, float], object] | None = None
    written_at: float = -math.inf


_listeners = _Listeners()


def configure_progress(
    file_name: FilePath | None, cb: Callable[[str | None, float], object] | None = None
) -> None:
    """Report to the file `file_name` ("" for none) and to `cb`. None leaves either as it is."""
    if file_name is not None:
        _listeners.file = file_name
    if cb is not None:
        _listeners.callback = cb
    progress(None)


def progress(state: str | None, progress: float = 0.0) -> None:
    """Report that the task `state` is done to the fraction `progress`. None means no task.

    The file changes at most once a second during a task.
    """
    now = time.monotonic()
    if _listeners.file and state is None:
        Path(_listeners.file).write_text("", encoding="utf-8")
        _listeners.written_at = -math.inf
    elif _listeners.file and now - _listeners.written_at >= _SECONDS_BETWEEN_WRITES:
        Path(_listeners.file).write_text(f"{state} ({progress:.2%})", encoding="utf-8")
        _listeners.written_at = now
    if _listeners.callback is not None:
        _listeners.callback(state, progress)
