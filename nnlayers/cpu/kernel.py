"""CpuKernel: C functions specialised for one call. Native: a Function that runs one."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnlayers.cpu.launches import Launch, LaunchList, Words
from nnlayers.cpu.library import Unit
from nnlayers.cpu.machine import instruction_set, thread_count
from nnlayers.cpu.macros import with_launch_sizes
from nnlayers.graph.function import Arrays
from nnlayers.graph.spec import DType
from nnlayers.ir.sizes import varies
from nnlayers.ir.symbols import of_numbers
from nnlayers.plan.stage import ReplaysSetup, takes_addresses

FLOATS = (np.float32, np.float64)
#: Operations that are worth handing to another thread.
_TASK_WORK = 1 << 14
_TASKS_PER_THREAD = 8
#: Ctrl-C waits for the tasks that are running.
_LONGEST_TASK_WORK = 1 << 28
#: Below this many operations, optimising takes longer than a long run would gain.
_TINY_WORK = 1 << 13
# On Linux the process already has the C library, and linking it is a third of a small build.
# On other processors than x86-64, GCC calls its own library for atomics and for wide division.
LINK_FLAGS = ("-nostdlib",) if (sys.platform, platform.machine()) == ("linux", "x86_64") else ()

_C_TYPES = {
    "bool": "unsigned char",
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}


def c_type(dtype: DType) -> str:
    """The C type that holds one element. For a 16-bit float, it holds the bits."""
    return _C_TYPES[dtype.name]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@of_numbers
def task_count(items: int, work: int) -> int:
    """How many tasks should share `items` independent items that take `work` operations in all."""
    wanted = max(_TASKS_PER_THREAD * thread_count(), work // _LONGEST_TASK_WORK)
    return max(1, min(items, work // _TASK_WORK, wanted))


def defines(constants: Mapping[str, Any]) -> str:
    return "".join(f"#define {name} {_c_text(value)}\n" for name, value in constants.items())


def _c_text(value: Any) -> str:
    if isinstance(value, np.dtype):
        return c_type(value)
    if isinstance(value, (int, np.integer)) and not varies(value):
        return f"{int(value)}L"
    return str(value)


def base_constants(real: DType) -> dict[str, Any]:
    return {"REAL_BYTES": real.itemsize, "VECTOR_BYTES": instruction_set().vector_bytes}


class CpuKernel:
    """A file in kernels/, compiled with `constants` as macros: integers, dtypes or C text.

    `phases` maps each `TASK` function to run, in order, to its number of tasks. A phase's tasks
    run on any threads and all end before the next phase starts. `real` is float32 or float64,
    `work` is roughly the number of operations, and `preamble` is C that precedes the file, if any.

    An integer that varies between the shapes of one graph becomes a launch argument, unless the
    file needs it as a constant, as for an array's length.
    """

    #: Whether the compiler may fuse a product into the sum that follows it.
    contraction = "-ffp-contract=fast"

    def __init__(
        self,
        file: str | None,
        phases: Mapping[str, int],
        real: DType,
        work: int,
        preamble: str = "",
        **constants: Any,
    ) -> None:
        def source(macros: Mapping[str, Any]) -> str:
            return defines(macros) + preamble + (f'#include "{file}"\n' if file else "")

        level = "-O0" if work < _TINY_WORK else "-O2"
        flags = (level, "-ftree-vectorize", self.contraction, *instruction_set().flags)
        body, sizes = with_launch_sizes(file, base_constants(real) | constants, source, flags)
        self.unit = Unit(body, flags + LINK_FLAGS)
        self._sizes = Words(sizes) if sizes else None
        self.phases, self.work = dict(phases), work

    def launch(self, arrays: Sequence[np.ndarray]) -> Launch:
        sizes = [self._sizes.array] if self._sizes else []
        return Launch(self.unit, self.phases, self.work, (*sizes, *arrays))


class Native(ReplaysSetup):
    """The first base of a `cpu` subclass whose `setup` makes `self.kernel`.

    The kernel's `arrays` are the inputs, the outputs and the scratch.
    """

    kernel: CpuKernel

    def units(self) -> list[Unit]:
        return [self.kernel.unit]

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        yield self.kernel.launch(inputs + outputs)

    @takes_addresses
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        LaunchList([self.launches(inputs, outputs)])()
