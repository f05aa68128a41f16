"""Joining the job that `mpiexec` started, and ending all of it when one rank fails."""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

# What MPICH and Intel MPI, Open MPI, PMIx and MVAPICH tell each process that they start.
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK")
_SECONDS_TO_FORWARD_OUTPUT = 0.2


def is_launched() -> bool:
    """Whether an MPI launcher started this process."""
    return any(name in os.environ for name in _RANK_VARIABLES)


@functools.cache
def mpi() -> Any:
    """The module `mpi4py.MPI`. From the first call on, an uncaught exception ends every rank."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "running under mpiexec needs mpi4py and an MPI library: pip install mpi4py mpich"
        ) from error
    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = functools.partial(_report_and_abort, sys.excepthook)
        sys.exit = _exit
    return MPI


def _report_and_abort(report: Callable[..., object], *exception: Any) -> None:
    everyone, text = mpi().COMM_WORLD, io.StringIO()
    try:
        with contextlib.redirect_stderr(text):
            report(*exception)
    finally:
        # In one write, so that the reports of several ranks do not interleave.
        sys.stderr.write(f"Rank {everyone.rank} of {everyone.size} failed:\n{text.getvalue()}")
        abort()


class _Exit(SystemExit):
    """Python tells no hook of an uncaught SystemExit, and MPI would wait for the other ranks."""

    def __getattribute__(self, name: str) -> Any:
        # Only the interpreter, on its way out, asks for the status with no frame on the stack.
        if name == "code" and sys._getframe().f_back is None:
            atexit.register(abort)
        return super().__getattribute__(name)


def _exit(status: object = None, /) -> NoReturn:
    raise (SystemExit if status in (None, 0) else _Exit)(status)


def abort() -> None:
    """End every rank, with status 1."""
    sys.stdout.flush()
    sys.stderr.flush()
    if not is_launched():
        raise SystemExit(1)
    time.sleep(_SECONDS_TO_FORWARD_OUTPUT)  # The launcher drops what it has not yet read.
    mpi().COMM_WORLD.Abort(1)
