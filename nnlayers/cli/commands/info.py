"""Show versions, devices, the compiler, the cache, and which contexts work here.

Each context is tried on a convolution, a product and attention. For one that fails, the line says
how to fix it.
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
from nnlayers.communicators import launch
from nnlayers.cpu import compiler, machine
from nnlayers.cuda import device
from nnlayers.ext_utils import get_extension_context, list_extensions
from nnlayers.runtime import cache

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
    if importlib.util.find_spec("mpi4py") is None:
        return f"unavailable: {launch.INSTALL_HINT}"
    launcher = shutil.which("mpiexec")
    return launcher or f"unavailable: mpiexec is not on the PATH: {launch.INSTALL_HINT}"


def _try_context(name: str) -> str:
    context = get_extension_context(name, fallback=name not in ("cpu", "cuda", "cudnn"))
    with nn.context_scope(context):
        maps = F.reshape(F.convolution(_ones(2, 8, 4, 4), _ones(8, 8, 3, 3)), (2, 32))
        product = F.sum(F.affine(maps, _ones(32, 8)))
    # cuDNN takes attention only for large heads in 16 bits, and opens more libraries for it.
    with nn.context_scope(context.replace(type_config="half") if name == "cudnn" else context):
        heads = _ones(1, 1, 64, 128)
        attention = F.sum(F.scaled_dot_product_attention(heads, heads, heads))
    step = nn.compile([product, attention])
    step()
    for y, expected in ((product, 2 * 8 * 32 * 72), (attention, heads.size)):
        if not np.isclose(y.d, expected, rtol=1e-3):
            return f"gives {y.d} in place of {expected}: clear the cache"
    if name == "cudnn" and "Flash" not in step.dump():
        return "works, but cuDNN has no fused attention here"
    return "works"


def _ones(*shape: int) -> nn.Variable:
    return nn.Variable.from_numpy_array(np.ones(shape, np.float32))
