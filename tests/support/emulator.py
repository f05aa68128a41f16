"""Stand-ins for a GPU: one that runs kernels' source on the CPU, and one that only collects it."""

import contextlib
import ctypes
import functools
import heapq
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from nnlayers.cuda import device
from nnlayers.cuda.kernel import read_source
from nnlayers.graph.memory import Memory
from nnlayers.ir import faults
from nnlayers.runtime import cache, plans

HEADER = Path(__file__).with_name("emulator.h").read_text()
WARP_MMA = Path(__file__).with_name("emulated_warp_mma.h").read_text()
# A misaligned vector access traps, as it does on a GPU.
FLAGS = "-std=c++17 -fPIC -w -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_header_lock = threading.Lock()


def compile_text(text, *options):
    command = ["g++", *FLAGS.split(), *options]
    result = subprocess.run(command, input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr[:3000]


@functools.cache
def precompiled_header():
    """A folder with emulator.h, whose parsing would otherwise take longer than most kernels'."""
    folder = tempfile.TemporaryDirectory()
    header = Path(folder.name, "emulator.h")
    header.write_text(HEADER)
    compile_text("", "-xc++-header", header, "-o", f"{header}.gch")
    return folder


@functools.cache
def build(source, name):
    source = source.replace(read_source("warp_mma.cuh"), WARP_MMA)
    text = source.replace(read_source("intrinsics.cuh"), "") + f"\nEMULATE({name})\n"

    def compile_library():
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            with _header_lock:  # Of two folders made at once, one would be removed while in use.
                header = Path(precompiled_header().name, "emulator.h")
            # The C++ library is slow to link, and few kernels need it.
            needed = ["-lstdc++"] * ("std::" in text) + ["-lm", "-lc", "-lgcc"]
            options = ["-shared", "-nodefaultlibs", "-include", header, "-o", library]
            compile_text(text, *options, "-xc++", "-", *needed)
            return library.read_bytes()

    cache.cached(compile_library, HEADER + text, FLAGS)
    return ctypes.CDLL(str(cache.entry_path(HEADER + text, FLAGS)))


class EmulatedGpu(Memory):
    name = "emulated GPU"
    has_libraries = False
    capability, most_shared_bytes = 80, 163 << 10  # As on an A100.
    stream = 0
    current = contextlib.nullcontext

    def __init__(self, processors):
        self.processors = processors
        self._fault = np.zeros(faults.RECORD_LENGTH, np.int64)
        self.fault_address = self.address(self._fault)

    def address(self, array):
        return array if type(array) is int else array.__array_interface__["data"][0]

    def allocate(self, size, dtype):
        array = super().allocate(size, dtype)
        array.view(np.uint8)[...] = 0xFF  # NaN in every floating type, so that misses show.
        return array

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    def memset(self, target, byte, nbytes):
        ctypes.memset(target, byte, nbytes)

    def holds(self, array):
        return isinstance(array, np.ndarray)

    def download(self, target, source):
        super().download(target, source)
        self.synchronize()

    def synchronize(self):
        faults.raise_recorded(self._fault)

    def release_unused(self):
        pass

    def load(self, source, name, shared_bytes=0):
        assert shared_bytes <= self.most_shared_bytes
        own = source.replace(read_source("prelude.cuh"), "")
        cooperates = bool(re.search("sync|reduce_threads|last_to_arrive", own))

        def launch(grid, block, arguments):
            values = [np.array(self._by_value(argument)) for argument in arguments]
            pointers = (ctypes.c_void_p * len(values))(*map(self.address, values))
            sizes = [(ctypes.c_uint * 3)(*size) for size in (grid, block)]
            shared = np.zeros(shared_bytes + 2048, np.uint8)
            start = -self.address(shared) % 1024
            first = ctypes.c_void_p(self.address(shared) + start)
            build(source, name).launch(*sizes, pointers, cooperates, first, shared_bytes)
            assert not shared[start + shared_bytes :].any(), "a write past shared memory"

        return launch

    def _by_value(self, argument):
        is_array = isinstance(argument, np.ndarray) and argument.dtype.names is None
        return np.uint64(self.address(argument)) if is_array else argument

    def capture(self, tasks):
        """Runs the latest task that is ready, so that a missing dependency shows."""
        waiting = [len(task.after) for task in tasks]
        followers = [[] for _ in tasks]
        for position, task in enumerate(tasks):
            for earlier in task.after:
                followers[earlier].append(position)
        ready, order = [-i for i in reversed(range(len(tasks))) if not waiting[i]], []
        while ready:
            order.append(-heapq.heappop(ready))
            for position in followers[order[-1]]:
                waiting[position] -= 1
                if not waiting[position]:
                    heapq.heappush(ready, -position)

        def replay():
            for position in order:
                tasks[position].run()

        return replay


class CollectingGpu(EmulatedGpu):
    """Launches nothing."""

    def __init__(self):
        super().__init__(processors=132)
        self.sources = set()

    def load(self, source, name, shared_bytes=0):
        self.sources.add(source)
        return lambda grid, block, arguments: None


@contextlib.contextmanager
def standing_in(gpu):
    with (
        mock.patch.object(device, "open_gpu", lambda device_id: gpu),
        mock.patch.object(plans, "_plans", plans.Recent(64)),
        mock.patch.object(plans, "_family_plans", plans.Recent(64)),
    ):
        yield gpu


def emulated_gpu(processors=1):
    """Few processors make small arrays take the paths that large ones take on a real GPU."""
    if shutil.which("g++") is None:
        pytest.skip("the emulator needs g++")
    return standing_in(EmulatedGpu(processors))
