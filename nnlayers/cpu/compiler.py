"""Finds a C compiler and turns source into a shared library."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nnlayers import forks
from nnlayers.graph.extension import KernelsUnavailable
from nnlayers.runtime import cache

SOURCES = Path(__file__).with_name("kernels")
# No -ffast-math: inf, NaN and the order of sums are part of the results.
_FLAGS = ("-std=gnu11", "-shared", "-fPIC", "-pipe", "-w", "-fno-math-errno", "-fno-trapping-math")
ZIG = (sys.executable, "-m", "ziglang", "cc", "-fno-sanitize=undefined", "-g0")
_ADVICE = "install gcc or clang, or run pip install 'nnlayers[cc]'; the variable CC names another"


def unavailable(reason: str, advice: str = _ADVICE) -> KernelsUnavailable:
    return KernelsUnavailable(f"{reason}: to get native speed, {advice}")


@functools.cache
def commands() -> list[tuple[str, ...]]:
    """`CC` alone, or else the system's compiler and then the one in the ziglang package."""
    if sys.platform == "win32":
        raise unavailable("the kernels need POSIX threads, which Windows lacks", "use WSL")
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise unavailable(f"CC is not a command ({error})") from None
    if chosen:
        if (path := shutil.which(chosen[0])) is None:
            raise unavailable(f"CC names {chosen[0]}, which is not a program")
        return [(path, *chosen[1:])]
    found: list[tuple[str, ...]] = []
    if path := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        found.append((path,))
    if importlib.util.find_spec("ziglang"):
        found.append(ZIG)
    if not found:
        raise unavailable("there is no C compiler")
    return found


def command() -> tuple[str, ...]:
    return commands()[0]


@functools.cache
def identity() -> str:
    """Changes with the compiler."""
    status = os.stat(command()[0])
    return repr((command(), _FLAGS, status.st_size, status.st_mtime))


def included(source: str) -> list[str]:
    """A digest of each file in kernels/ that `source` includes."""
    return [_digest(name) for name in re.findall(r'#include "(.+)"', source)]


@functools.cache
def _digest(name: str) -> str:
    text = (SOURCES / name).read_text()
    return hashlib.sha256(repr((text, included(text))).encode()).hexdigest()


def compile_library(source: str, flags: Sequence[str]) -> bytes:
    """With the first compiler that works: a system's `cc` may be a stub, or lack its headers."""
    with forks.scratch_folder() as folder:
        file, library = folder / "kernels.c", folder / "kernels.so"
        file.write_text(source)
        arguments = [*_FLAGS, f"-I{SOURCES}", str(file), *flags, "-o", str(library)]
        for program in commands():
            status, messages = _run([*program, *arguments])
            if not status and library.exists():
                return library.read_bytes()
    lines = messages.splitlines() or [f"exit status {status}"]
    cause = next((line for line in lines if "error" in line), lines[0])
    raise unavailable(f"the C compiler {shlex.join(program)} failed ({cause.strip()})")


@functools.lru_cache(1024)
def accepts(source: str, flags: tuple[str, ...]) -> bool:
    """Whether `source` would compile, with no array of variable length."""

    def check() -> bytes:
        with forks.scratch_folder() as folder:
            file = folder / "kernels.c"
            file.write_text(source)
            options = [flag for flag in (*_FLAGS, *flags) if flag != "-w"]
            options += ["-Werror=vla", "-O0", "-c", "-o", str(folder / "kernels.o")]
            arguments = [*options, f"-I{SOURCES}", str(file)]
            return bytes([any(not _run([*program, *arguments])[0] for program in commands())])

    key = ("cpu", identity(), "accepts", source, *flags, *included(source))
    return cache.cached(check, *key) == bytes([True])


def _run(arguments: Sequence[str]) -> tuple[int, str]:
    """A program's exit status and its standard error."""
    with forks.postponed():
        process = subprocess.Popen(
            arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace"
        )
    _, messages = process.communicate()
    return process.returncode, messages
