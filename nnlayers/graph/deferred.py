"""What a storage knows of the work that `auto_forward` has put off."""

from __future__ import annotations

import os
import sys
import threading
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from nnlayers.graph.storage import Storage
    from nnlayers.graph.tape import Tape


class Deferred(Protocol):
    """Work that has yet to write some storages."""

    def settle(self, storage: Storage) -> None:
        """Give `storage` its values now."""

    def cancel(self, storage: Storage) -> None:
        """`storage` is about to lose its values, so that it need not get them."""


#: The tapes that hold calls, at most one for each thread.
RECORDING: set[Tape] = set()
#: Held while deferred work is recorded or run, since any thread's read may be what runs it.
LOCK = threading.RLock()

if sys.platform != "win32":
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
