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


class Words:
    """Integers that a kernel is passed as an array of 64 bits each. Some may still be Symbols."""

    def __init__(self, values: Iterable[int]) -> None:
        self._values = list(values)

    @functools.cached_property
    def array(self) -> np.ndarray:
        return np.array([n % 2**64 for n in self._values], np.uint64)


class Launch(NamedTuple):
    unit: Unit
    phases: Mapping[str, int]
    work: int
    #: Arrays, or their addresses.
    arrays: Sequence[np.ndarray | int]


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
        self._arrays: list[Any] = []
        self._functions: dict[tuple[Unit, str], tuple[ctypes.CDLL, int]] = {}
        self._calls = array.array("q")  # Rows of `struct call`.
        for launches in stages:
            for launch in launches:
                self._add(launch)
            self._calls[-1] = True
        pointers = [x if type(x) is int else x.ctypes.data for x in self._arrays]
        self._pointers = array.array("Q", pointers)
        self._arrays = [x for x in self._arrays if type(x) is not int]
        self._fault = array.array("q", [0] * faults.RECORD_LENGTH)
        self._count = len(self._calls) // _CALL_FIELDS
        tables = (table.buffer_info()[0] for table in (self._calls, self._pointers, self._fault))
        self._run_from = functools.partial(_run_calls(), *tables, thread_count(), self._count)

    def _add(self, launch: Launch) -> None:
        for name, tasks in launch.phases.items():
            if (found := self._functions.get((launch.unit, name))) is None:
                found = self._functions[launch.unit, name] = locate(launch.unit, name)
            head = (found[1], len(self._arrays), tasks)
            if launch.work < _SLICE_WORK:
                self._calls.extend((*head, 0, tasks, False))
                continue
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
