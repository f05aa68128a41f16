"""`nnabla.utils.communicator_util`: one communicator for a whole program."""

from __future__ import annotations

from nnlayers.communicators import Communicator, launch
from nnlayers.ext_utils import get_extension_context
from nnlayers.log import logger

__all__ = ["create_communicator", "current_communicator", "single_or_rankzero"]

_current: Communicator | None = None


def create_communicator(
    ignore_error: bool = False, extension_module: str = "cudnn", type_config: str = "float"
) -> Communicator | None:
    """Join the job that `mpiexec` started. A process that runs alone gets None.

    With `ignore_error`, so does one that cannot join, after a warning in the log.
    """
    global _current
    _current = None
    if launch.is_launched():
        joined = Communicator(get_extension_context(extension_module, type_config=type_config))
        try:
            joined.init()
        except (ImportError, RuntimeError) as error:
            if not ignore_error:
                raise
            logger.warning("This process runs alone, since it cannot join the job: %s", error)
        else:
            _current = joined if joined.size > 1 else None
    return _current


def current_communicator() -> Communicator | None:
    """What `create_communicator` last returned."""
    return _current


def single_or_rankzero() -> bool:
    """Whether this is the one process that should log and save."""
    return _current is None or _current.rank == 0
