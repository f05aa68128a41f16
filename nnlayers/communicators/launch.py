"""Joining the job that `mpiexec` started, and ending all of it when one rank fails."""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

# What MPICH and Intel MPI, Open MPI, PMIx and MVAPICH tell each process that they start.
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK")
_SECONDS_TO_FORWARD_OUTPUT = 0.2
# MPICH has no wheel for Windows, where Intel's MPI has.
INSTALL_HINT = f"pip install mpi4py {'impi-rt' if sys.platform == 'win32' else 'mpich'}"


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
            f"running under mpiexec needs mpi4py and an MPI library: {INSTALL_HINT}"
        ) from error
    _end_all_on_failure(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
    return MPI


@functools.cache
def _end_all_on_failure(rank: int, size: int) -> None:
    if size > 1:
        sys.excepthook = functools.partial(_report_and_abort, rank, size, sys.excepthook)
        sys.exit = _exit


def _report_and_abort(rank: int, size: int, report: Callable[..., object], *exception: Any) -> None:
    text = io.StringIO()
    try:
        with contextlib.redirect_stderr(text):
            report(*exception)
    finally:
        # In one write, so that the reports of several ranks do not interleave.
        sys.stderr.write(f"Rank {rank} of {size} failed:\n{text.getvalue()}")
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


def abort() -> NoReturn:
    """End every rank, with a status that means failure."""
    sys.stdout.flush()
    sys.stderr.flush()
    if not is_launched():
        raise SystemExit(1)
    time.sleep(_SECONDS_TO_FORWARD_OUTPUT)  # The launcher drops what it has not yet read.
    if "mpi4py.MPI" not in sys.modules:
        signal.raise_signal(signal.SIGTERM)  # The launcher answers this by ending the others.
    mpi().COMM_WORLD.Abort(1)
    os._exit(1)  # MPICH's Abort returns, and the launcher ends this rank only a moment later.


# MPICH's launcher lets the others wait for ever for a rank that fails before it has joined them.
if "PMI_RANK" in os.environ and "PMI_SIZE" in os.environ:
    _end_all_on_failure(int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"]))
