"""Counts how often each piece of work has run, under a name that holds in every process.

Work moves from NumPy to native code as it repeats, which changes its rounding. So a run resumes
with the same bits only if it also resumes these counts.
"""

from __future__ import annotations

import hashlib
import threading
import types
from collections.abc import Hashable, Mapping
from typing import Any

from nnlayers.graph.edits import edits
from nnlayers.graph.keys import Identity, Key
from nnlayers.graph.prepared import PreparedCall
from nnlayers.ir.expression import Expr, walk
from nnlayers.plan.trace import Trace
from nnlayers.runtime.recent import Recent

_CAPACITY = 4096


class RunCount:
    def __init__(self, runs: int = 0) -> None:
        self.runs = runs

    def add(self) -> int:
        self.runs += 1
        return self.runs


_names: Recent[str] = Recent(_CAPACITY)
_counts: dict[str, RunCount] = {}
_lock = threading.Lock()


def name_of(trace: Trace) -> str:
    """A digest of the job's functions, shapes and options."""
    return digest_of(trace.structure)


def digest_of(structure: Hashable) -> str:
    def digest() -> str:
        return hashlib.blake2b(repr(_portable(structure, {})).encode(), digest_size=8).hexdigest()

    return _names.get(hash(structure), digest)


def _portable(value: Any, known: dict[Key, Any]) -> Any:
    """`value` with nothing in its repr that differs between processes, as addresses do."""
    if isinstance(value, tuple):
        return [_portable(item, known) for item in value]
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, PreparedCall):
        return _portable((value.key, value.function.context), known)
    if isinstance(value, Key):
        if value not in known:
            known[value] = _portable(value._parts, known)
        return known[value]
    if not isinstance(value, Identity):
        return value
    target = value.target
    if isinstance(target, Expr):
        return [
            (e.op, len(e.args), None if callable(e.payload) else e.payload) for e in walk([target])
        ]
    return (target if isinstance(target, types.FunctionType) else type(target)).__qualname__


def run_count(trace: Trace) -> RunCount:
    return count_of(name_of(trace))


def count_of(name: str) -> RunCount:
    with _lock:
        count = _counts[name] = _counts.pop(name, RunCount())
        if len(_counts) > _CAPACITY:
            del _counts[next(iter(_counts))]
    return count


def get_counts() -> dict[str, int]:
    with _lock:
        return {name: count.runs for name, count in _counts.items()}


def set_counts(counts: Mapping[str, int]) -> None:
    restored = {name: RunCount(int(runs)) for name, runs in counts.items()}
    with _lock:
        _counts.clear()
        _counts.update(restored)
    edits.note()  # Every runner looks at its count again.
