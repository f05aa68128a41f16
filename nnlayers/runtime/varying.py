"""Notices the Python numbers that change between the runs of a job, as an annealed weight does.

Those become operands, so that the job keeps its plan. The others stay in their formulas, where the
planner can use them. The two kinds of plan may round differently, so checkpoints keep this record.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from nnlayers.graph.deferred import LOCK

_CAPACITY = 256

#: For each job's name, the bits of each call's numbers, or None once they have changed.
_seen: dict[str, list[str | None]] = {}


def have_varied(name: str, numbers: Sequence[np.ndarray]) -> list[bool]:
    """Note one more run of a job, with the numbers of each of its calls."""
    now = [values.tobytes().hex() for values in numbers]
    with LOCK:
        before = dict(enumerate(_seen.pop(name, ())))
        seen = _seen[name] = [x if before.get(i, x) == x else None for i, x in enumerate(now)]
        if len(_seen) > _CAPACITY:
            del _seen[next(iter(_seen))]
    return [bits is None for bits in seen]


def get_record() -> dict[str, list[str | None]]:
    with LOCK:
        return dict(_seen)


def set_record(record: Mapping[str, Sequence[str | None]]) -> None:
    restored = {name: list(seen) for name, seen in record.items()}
    with LOCK:
        _seen.clear()
        _seen.update(restored)
