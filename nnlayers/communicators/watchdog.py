"""Ends the job when a rank exits while others still exchange data, since they would wait for it.

Each exchange starts with a small sum that counts the ranks that are still at work. A rank that
exits joins one more such sum, as absent. If that counts anyone, they are waiting for this rank.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from typing import Any

import numpy as np

from nnlayers.communicators import launch

_POLL_SECONDS = 0.001
#: The process that owns each MPI communicator, which a forked child does not.
_watched: list[tuple[int, Any]] = []


def watch(comm: Any) -> None:
    """From now on, every exchange through MPI's `comm` must begin with `answer` or `barrier`."""
    _watched.append((os.getpid(), comm))


def answer(comm: Any) -> Any:
    """Count this rank as present. It returns MPI's request, which ends once all have answered."""
    return comm.Iallreduce(launch.mpi().IN_PLACE, np.ones(1, np.int32))


def barrier(comm: Any) -> None:
    """Answer, and wait for the others. If one has exited, it says so, and the job ends."""
    present = np.ones(1, np.int32)
    comm.Iallreduce(launch.mpi().IN_PLACE, present).Wait()
    if present[0] < comm.size:
        launch.abort()


@atexit.register
def _leave() -> None:
    comms = [comm for owner, comm in _watched if owner == os.getpid()]
    if not comms or launch.mpi().Is_finalized():
        return
    mpi, present = launch.mpi(), np.zeros((len(comms), 1), np.int32)
    pending = {i: comm.Iallreduce(mpi.IN_PLACE, present[i]) for i, comm in enumerate(comms)}
    while pending:
        time.sleep(_POLL_SECONDS)
        for i in [i for i, request in pending.items() if request.Test()]:
            del pending[i]
            if present[i]:
                sys.stderr.write(
                    f"Rank {mpi.COMM_WORLD.rank} of {mpi.COMM_WORLD.size} has exited while other "
                    "ranks wait for it: every rank must take the same number of steps\n"
                )
                launch.abort()
