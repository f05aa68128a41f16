"""How native kernels report an index that is out of range, since they cannot raise.

A kernel writes four int64 values to a record: the check's code, the index and both bounds.
"""

import zlib

import numpy as np

from nnlayers.ir.operators import out_of_range

RECORD_LENGTH = 4
_descriptions: dict[int, str] = {}
#: For each check, the user's calls that have queued it since a record was last read.
_callers: dict[str, dict[str, None]] = {}


def code(what: str) -> int:
    """A non-zero number that stands for `what` in source, the same in every process."""
    value = zlib.crc32(what.encode()) >> 1 | 1
    _descriptions[value] = what
    return value


def note_caller(what: str, place: str) -> None:
    _callers.setdefault(what, {})[place] = None


def raise_recorded(record: np.ndarray) -> None:
    """Raise the fault in `record`, if there is one, and clear it."""
    if record[0]:
        found, value, low, high = record.tolist()
        record[:] = 0
        error = out_of_range(_descriptions[found], value, low, high)
        if places := _callers.pop(_descriptions[found], None):
            error.args = (f"{error} ({' or '.join(places)})",)
        raise error
    _callers.clear()
