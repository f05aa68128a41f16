"""Show versions, devices, the compiler, the cache, and which contexts work here.

Each context is tried on a small network. For one that fails, the line says how to mend it.
"""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import importlib.util
import platform
import re
import shlex
import shutil
from collections.abc import Callable

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu import compiler, machine
from nnlayers.cuda import device
from nnlayers.ext_utils import get_extension_context, list_extensions
from nnlayers.kernels import cache

_PACKAGES = re.compile(
    r"numpy|ml.dtypes|cupy.*|cuda.bindings|nvmath.python|nvidia.(cudnn|nccl|cuda.nvrtc).*"
    r"|ziglang|mpi4py|mpich|onnx",
    re.IGNORECASE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    _show("nnlayers", lambda: nn.__version__)
    _show("Python", lambda: f"{platform.python_version()} on {platform.platform()}")
    _show("Packages", _packages)
    _show("CPU", _processor)
    _show("GPUs", _gpus)
    _show("C compiler", lambda: shlex.join(compiler.command()))
    _show("Cache", _cache)
    _show("MPI", _mpi)
    print("\nContexts")
    for name in list_extensions():
        _show(f"  {name}", functools.partial(_try_context, name))
    return 0


def _show(label: str, describe: Callable[[], str]) -> None:
    try:
        text = describe()
    except Exception as error:  # Whatever is broken is what the user came to read.
        text = f"unavailable: {error}"
    print(f"{label:<11} {text}", flush=True)


def _packages() -> str:
    found = {
        f"{d.name} {d.version}"
        for d in importlib.metadata.distributions()
        if _PACKAGES.fullmatch(d.name or "")
    }
    return ", ".join(sorted(found))


def _processor() -> str:
    chosen = machine.instruction_set()
    name = next(name for name, entry in machine.INSTRUCTION_SETS.items() if entry is chosen)
    return f"{platform.machine()}, {name}, threads: {machine.thread_count()}"


def _gpus() -> str:
    device.open_gpu("0")  # Its error says what is missing.
    import cupy

    runtime, lines = cupy.cuda.runtime, []
    for number in range(runtime.getDeviceCount()):
        gpu = runtime.getDeviceProperties(number)
        lines.append(
            f"{number}: {gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, "
            f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB"
        )
    major, rest = divmod(runtime.driverGetVersion(), 1000)
    return "; ".join([*lines, f"driver for CUDA {major}.{rest // 10}"])


def _cache() -> str:
    sizes = [path.stat().st_size for path in cache.directory().glob("*.entry")]
    return (
        f"{cache.directory()}, {len(sizes):,} entries, {sum(sizes) / 2**20:,.1f} MiB "
        "(NNLAYERS_CACHE names another)"
    )


def _mpi() -> str:
    launcher = shutil.which("mpiexec")
    if importlib.util.find_spec("mpi4py") is None:
        return "unavailable: pip install mpi4py mpich"
    return launcher or "unavailable: mpiexec is not on the PATH: pip install mpich"


def _try_context(name: str) -> str:
    images, weight = (
        nn.Variable.from_numpy_array(np.ones(shape, np.float32))
        for shape in ((2, 8, 4, 4), (8, 8, 3, 3))
    )
    with nn.context_scope(
        get_extension_context(name, fallback=name not in ("cpu", "cuda", "cudnn"))
    ):
        maps = F.reshape(F.convolution(images, weight), (2, 32))
        y = F.sum(F.affine(maps, nn.Variable.from_numpy_array(np.ones((32, 8), np.float32))))
        nn.compile(y)()
    expected = 2 * 8 * 32 * 72
    return "works" if y.d == expected else f"gives {y.d} in place of {expected}: clear the cache"
