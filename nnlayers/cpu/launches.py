"""LaunchList: native calls with their pointers worked out, which the thread pool runs at once."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlayers.cpu.library import Unit, library_of, locate
from nnlayers.cpu.machine import thread_count
from nnlayers.ir import faults

POOL = Unit('#include "thread_pool.c"\n', ("-O1", "-pthread"))
#: With more operations for each thread, a phase runs in slices, between which Ctrl-C can stop it.
_SLICE_WORK = 1 << 32
_CALL_FIELDS = 6


class Launch(NamedTuple):
    unit: Unit
    phases: Mapping[str, int]
    work: int
    arrays: Sequence[np.ndarray]


@functools.cache
def _run_calls() -> Any:
    """It holds the pool's library, whose threads never end."""
    function = library_of(POOL).run_calls
    function.restype = ctypes.c_long
    function.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 3
    return function


class LaunchList:
    """The launches of several stages. After an index fault, no further stage runs."""

    def __init__(self, stages: Iterable[Iterable[Launch]]) -> None:
        self._arrays: list[np.ndarray] = []
        self._libraries: set[ctypes.CDLL] = set()
        self._calls = array.array("q")  # Rows of `struct call`.
        for launches in stages:
            for launch in launches:
                self._add(launch)
            self._calls[-1] = True
        self._pointers = array.array("Q", [x.ctypes.data for x in self._arrays])
        self._fault = array.array("q", [0] * faults.RECORD_LENGTH)
        self._count = len(self._calls) // _CALL_FIELDS
        tables = (table.buffer_info()[0] for table in (self._calls, self._pointers, self._fault))
        self._run_from = functools.partial(_run_calls(), *tables, thread_count(), self._count)

    def _add(self, launch: Launch) -> None:
        for name, tasks in launch.phases.items():
            library, address = locate(launch.unit, name)
            self._libraries.add(library)
            head = (address, len(self._arrays), tasks)
            slices = max(1, min(launch.work // _SLICE_WORK, tasks) // thread_count())
            for first, end in itertools.pairwise(tasks * i // slices for i in range(slices + 1)):
                self._calls.extend((*head, first, end, end < tasks))
        self._arrays += launch.arrays

    def __call__(self) -> None:
        done = 0
        while done < self._count:  # It comes back now and then, so that Python sees signals.
            done = self._run_from(done)
            if self._fault[0]:
                faults.raise_recorded(np.asarray(self._fault))
