"""What this process may use: the instruction set and the number of threads."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from nnlayers.graph.spec import DType

_MAX_THREADS = 256  # As in thread_pool.c.
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
# How many ranks the launcher of MPICH, Open MPI or MVAPICH has started on this machine.
_LOCAL_RANKS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")


class InstructionSet(NamedTuple):
    vector_bytes: int
    registers: int
    #: What the processor must have, by NumPy's names.
    features: tuple[str, ...]
    flags: tuple[str, ...]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


# With wide vectors, GCC 12 may put an array in the red zone off the alignment that it assumes.
_AVX2 = ("-mavx2", "-mfma", "-mno-red-zone")
_AVX512 = ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mprefer-vector-width=512")
#: From the fastest down.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(
        64, 32, ("AVX512F", "AVX512VL", "AVX512BW", "AVX512DQ"), _AVX2 + _AVX512
    ),
    "avx2": InstructionSet(32, 16, ("AVX2", "FMA3"), _AVX2),
    "neon": InstructionSet(16, 32, ("ASIMD",), ()),
    "baseline": InstructionSet(16, 16, (), ()),
}


def supported() -> list[str]:
    return [
        name
        for name, candidate in INSTRUCTION_SETS.items()
        if all(map(__cpu_features__.get, candidate.features))
    ]


@functools.cache
def instruction_set() -> InstructionSet:
    """The one that `NNLAYERS_ISA` names, or else the processor's fastest."""
    names = supported()
    name = os.environ.get("NNLAYERS_ISA", "").strip().lower() or names[0]
    if name not in names:
        raise ValueError(f"NNLAYERS_ISA is {name!r}, but this processor has {', '.join(names)}")
    return INSTRUCTION_SETS[name]


def has_fast_bfloat16() -> bool:
    """Whether to multiply bfloat16 with `vdpbf16ps`, which doubles the rate of AMD's Zen 4.

    Intel's processors with AVX512-FP16 are left out: their fast unit for bfloat16 is AMX.
    """
    has = __cpu_features__.get
    return instruction_set().vector_bytes == 64 and bool(
        has("AVX512BF16") and not has("AVX512FP16")
    )


@functools.cache
def thread_count() -> int:
    """The least of `OMP_NUM_THREADS`, the cores this process may use and its container's quota.

    Without `OMP_NUM_THREADS`, the ranks of an MPI job share the machine's or container's cores.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allowed = quotas(_CONTROL_GROUPS, Path("/proc/self/cgroup"))
    limits = [_MAX_THREADS, cores or 1, *allowed]
    # OpenMP takes a list, with one entry for each level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        limits.append(int(asked))
    else:
        # Not the affinity mask, which the launcher may already have cut to this rank's share.
        shared = min([os.cpu_count() or 1, *allowed, *_container_cores(_CONTROL_GROUPS)])
        limits += [max(shared // ranks, 1) for ranks in _local_ranks()]
    return min(limits)


def _local_ranks() -> list[int]:
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return [int(count) for count in counts if count.isdecimal() and int(count)]


def _container_cores(root: Path) -> list[int]:
    """How many cores the container is confined to. Linux lists them as in `0-3,8`."""
    listed = _words(root / "cpuset.cpus.effective") + _words(root / "cpuset/cpuset.effective_cpus")
    spans = ([span.split("-") for span in text.split(",")] for text in listed)
    return [sum(int(span[-1]) - int(span[0]) + 1 for span in cores) for cores in spans]


def quotas(root: Path, membership: Path) -> list[int]:
    """The CPU quotas, in whole cores, of this process's control group and of those above it."""
    own = [Path(line[4:]) for line in _words(membership) if line.startswith("0::/")]
    groups = [root / path for group in own for path in (group, *group.parents)]
    limits = [_words(group / "cpu.max") for group in (root, *groups)]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and limit[0].isdecimal()
    ]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
