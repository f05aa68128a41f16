"""Compiles CUDA source with NVRTC, in background threads, through the disk cache."""

from __future__ import annotations

import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from nnlayers import forks
from nnlayers.runtime import cache

_OPTIONS = (
    "--std=c++17",
    "--diag-suppress=177,550",  # Generated code leaves names unused.
    "--device-as-default-execution-space",  # Or else NVRTC 13.0 refuses generic lambdas.
)


class CompileError(RuntimeError):
    """NVRTC rejected a kernel."""


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise CompileError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def compile_to_cubin(source: str, architecture: str) -> bytes:
    """`architecture` is such as "sm_90". No GPU is needed."""
    from cuda.bindings import nvrtc

    if architecture == "sm_90" and "wgmma" in source:
        architecture = "sm_90a"  # Only this target has Hopper's own instructions.
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}")]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise CompileError(log.rstrip(b"\0").decode())
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _version() -> str:
    from cuda.bindings import nvrtc

    return str(_checked(nvrtc.nvrtcVersion()))


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "nnlayers-nvrtc")


forks.in_child(_workers.cache_clear)


def start_compiling(source: str, architecture: str) -> Future[bytes]:
    build = functools.partial(compile_to_cubin, source, architecture)
    return _workers().submit(cache.cached, build, source, architecture, _version(), *_OPTIONS)
