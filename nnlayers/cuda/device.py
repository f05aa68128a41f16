"""A GPU as CuPy gives it: memory, transfers, kernel launches and graph capture.

All work is queued on CUDA's default stream, which orders it with other libraries' work.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers import forks
from nnlayers.cuda import compiler
from nnlayers.cuda.capture import CudaGraph
from nnlayers.cuda.no_gpu import NO_GPU
from nnlayers.graph.context import NO_DEVICE, Context
from nnlayers.graph.extension import Task
from nnlayers.graph.memory import Memory
from nnlayers.graph.spec import ALIGNMENT, Array, DType, Spec
from nnlayers.ir import faults

Dim3 = tuple[int, int, int]
Launcher = Callable[[Dim3, Dim3, tuple[Any, ...]], None]

INSTALL_HINT = (
    'install the CUDA extra from the project\'s folder with `pip install ".[cuda13]"`, or '
    '".[cuda12]" for a driver older than 580'
)
# CUDA 13 compiles for nothing older.
_OLDEST_CAPABILITY = 75
_LARGEST_STAGED_BYTES = 256 << 20
_OVERLAPPED_BYTES = 1 << 20
_STAGING_SLOTS = 8
_STAGING_LIMIT_BYTES = 512 << 20
_IDLE_BYTES = 64 << 20
_SHARED_LIMIT = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class GpuUnavailableError(RuntimeError, ImportError):
    """CuPy, the driver or the GPU is missing, or this process cannot use the GPU."""


def gpu_of(context: Context) -> Gpu:
    return NO_GPU if context.device_id == NO_DEVICE else open_gpu(context.device_id)


@functools.cache
def open_gpu(device_id: str) -> Gpu:
    try:
        import cupy
    except ImportError as error:
        raise GpuUnavailableError(f"the cuda extension needs CuPy: {INSTALL_HINT}") from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise GpuUnavailableError(
            f"CUDA found no GPU ({error}): install NVIDIA's driver, and check `nvidia-smi` and "
            "CUDA_VISIBLE_DEVICES"
        ) from error
    if not device_id.isdecimal() or int(device_id) >= count:
        raise GpuUnavailableError(f"device_id {device_id} does not exist: there are {count} GPUs")
    return Gpu(cupy, int(device_id))


class _Staging:
    """Pinned memory for one upload, and where it lands while the previous step still runs."""

    def __init__(self, cupy: Any, nbytes: int) -> None:
        self.nbytes = nbytes
        self.pinned = cupy.cuda.PinnedMemory(nbytes)
        self.host = _host_bytes(self.pinned.ptr, nbytes)
        self.landing: Array = None
        self.landed, self.consumed = (cupy.cuda.Event(disable_timing=True) for _ in range(2))


def _host_bytes(address: int, nbytes: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class Gpu(Memory):
    #: Whether cuBLASLt can run on it.
    has_libraries = True

    def __init__(self, cupy: Any, device_id: int) -> None:
        self.name = f"cuda:{device_id}"
        self.dlpack_device, self.dlpack_stream = (2, device_id), 1
        self._cupy, self._runtime, self._id = cupy, cupy.cuda.runtime, device_id
        properties = self._runtime.getDeviceProperties(device_id)
        self.model: str = properties["name"].decode()
        #: The compute capability, as 90 for 9.0.
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.architecture = f"sm_{self.capability}"
        if self.capability < _OLDEST_CAPABILITY:
            raise GpuUnavailableError(
                f"GPU {device_id} ({self.model}, {self.architecture}) is too old: the oldest that "
                f"works is sm_{_OLDEST_CAPABILITY}, as in a T4 or an RTX 20; use the cpu extension"
            )
        self.processors: int = properties["multiProcessorCount"]
        #: How much shared memory a block may ask for.
        self.most_shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self._inherited = False
        forks.in_child(functools.partial(setattr, self, "_inherited", True))
        self._lock = forks.lock()
        self._staging: list[_Staging] = []
        self._has_replayed = False
        self._launchers = functools.lru_cache(maxsize=2048)(self._start_loading)
        with self.current():
            self._upload_stream = cupy.cuda.Stream(non_blocking=True)
            # Kernels write it in host memory, so that looking at it costs no copy.
            self._fault_memory = cupy.cuda.PinnedMemory(8 * faults.RECORD_LENGTH)
        self.fault_address: int = self._fault_memory.ptr
        self._fault = _host_bytes(self.fault_address, 8 * faults.RECORD_LENGTH).view(np.int64)
        self._fault[:] = 0

    def current(self) -> AbstractContextManager[Any]:
        """Inside the `with` block, this is the thread's GPU."""
        self._check_not_inherited()
        device: AbstractContextManager[Any] = self._cupy.cuda.Device(self._id)
        return device

    def _check_not_inherited(self) -> None:
        if self._inherited:
            raise GpuUnavailableError(
                "CUDA does not work in a process that was forked after its parent opened a GPU: "
                'start it with multiprocessing.get_context("spawn")'
            )

    @property
    def stream(self) -> int:
        """The stream on which a `forward` must queue its work."""
        return int(self._cupy.cuda.get_current_stream().ptr)

    def address(self, array: Array) -> int:
        return array if type(array) is int else int(array.data.ptr)

    def holds(self, array: object) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.device.id == self._id

    def allocate(self, size: int, dtype: DType) -> Array:
        pool = self._cupy.get_default_memory_pool()
        with self.current():
            held = pool.total_bytes()
            array = self._cupy.empty(size, dtype)
            # Under growing shapes, the pool would keep every block that was ever too small.
            if pool.total_bytes() > held and pool.free_bytes() > pool.used_bytes() + _IDLE_BYTES:
                pool.free_all_blocks()
        return array

    def release_unused(self) -> None:
        """Give the driver back what CuPy's pool holds for reuse."""
        with self.current():
            self._cupy.get_default_memory_pool().free_all_blocks()

    def view(self, flat: Array, start: int, spec: Spec) -> Array:
        strides = tuple(step * spec.dtype.itemsize for step in spec.strides)
        return self._cupy.ndarray(spec.shape, spec.dtype, flat.data + start, strides)

    def fill(self, array: Array, value: float) -> None:
        if value != 0:
            self.upload(array, np.full(array.shape, value, array.dtype))
        elif array.size:
            with self.current():
                self.memset(array.data.ptr, 0, array.nbytes)

    def memset(self, target: int, byte: int, nbytes: int) -> None:
        self._runtime.memsetAsync(target, byte, nbytes, self.stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int | None = None) -> None:
        """Queue a copy between two addresses."""
        stream = self.stream if stream is None else stream
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream)

    def upload(self, target: Array, source: np.ndarray) -> None:
        if not source.size:
            return
        with self.current(), self._lock:
            if source.nbytes > _LARGEST_STAGED_BYTES:
                self.copy(target.data.ptr, source.ctypes.data, source.nbytes)
                self._runtime.streamSynchronize(self.stream)
                return
            staging = self._free_staging(source.nbytes)
            staging.host[: source.nbytes] = source.reshape(-1).view(np.uint8)
            address, stream = staging.pinned.ptr, self._cupy.cuda.get_current_stream()
            # Until a step has been replayed, these are first values, with no step to overlap.
            if self._has_replayed and staging.nbytes >= _OVERLAPPED_BYTES and not stream.done:
                if staging.landing is None:
                    staging.landing = self.allocate(staging.nbytes, np.dtype(np.uint8))
                    stream.synchronize()  # The pool's block may still be in use there.
                landing = staging.landing.data.ptr
                self.copy(landing, address, source.nbytes, self._upload_stream.ptr)
                staging.landed.record(self._upload_stream)
                stream.wait_event(staging.landed)
                address = landing
            self.copy(target.data.ptr, address, source.nbytes, stream.ptr)
            staging.consumed.record(stream)

    def _free_staging(self, nbytes: int) -> _Staging:
        """One of about this size that is free, else a new one, else the oldest once it is free."""
        size = max(1 << (nbytes - 1).bit_length(), 4096)
        fitting = [staging for staging in self._staging if staging.nbytes == size]
        enough = len(fitting) >= (2 if size >= _OVERLAPPED_BYTES else _STAGING_SLOTS)
        if fitting and (enough or fitting[0].consumed.done):
            staging = fitting[0]
            self._staging.remove(staging)
            staging.consumed.synchronize()
        else:
            while sum(held.nbytes for held in self._staging) + size > _STAGING_LIMIT_BYTES:
                self._staging.pop(0).consumed.synchronize()
            staging = _Staging(self._cupy, size)
        self._staging.append(staging)
        return staging

    def download(self, target: np.ndarray, source: Array) -> None:
        if target.size:
            with self.current():
                self.copy(target.__array_interface__["data"][0], source.data.ptr, target.nbytes)
        self.synchronize()

    def to_host(self, array: Array) -> np.ndarray:
        with self.current():
            return np.asarray(array.get())

    def duplicate(self, flat: Array) -> Array:
        with self.current():
            copy = self.allocate(flat.size, flat.dtype)
            self.copy(copy.data.ptr, flat.data.ptr, flat.nbytes)
        return copy

    def join_streams(self) -> None:
        with self.current():
            default, own = self._cupy.cuda.Stream.null, self._cupy.cuda.get_current_stream()
            if own.ptr != default.ptr:
                own.wait_event(default.record())
                default.wait_event(own.record())

    def open_capsule(self, capsule: Any, immutable: bool) -> Array:
        array = self._cupy.from_dlpack(capsule)
        if immutable:  # JAX reuses what it gets back on its own streams, so our reads end first.
            weakref.finalize(array, self._cupy.cuda.Stream.null.synchronize).atexit = False
        return array

    def is_aligned(self, array: Array) -> bool:
        return self.address(array) % ALIGNMENT == 0

    def synchronize(self) -> None:
        with self.current():
            self._runtime.streamSynchronize(self.stream)
        faults.raise_recorded(self._fault)

    def timed(self, run: Callable[[], None]) -> float:
        cuda = self._cupy.cuda
        with self.current():
            start, end = cuda.Event(), cuda.Event()
            self._keep_busy((1, 1, 1), (1, 1, 1), ())
            start.record()
            run()
            end.record()
            end.synchronize()
            return float(cuda.get_elapsed_time(start, end)) / 1000

    @functools.cached_property
    def _keep_busy(self) -> Launcher:
        """Holds the stream while the host queues what is timed, so that no gap is counted."""
        return self.load((Path(__file__).parent / "kernels/pause.cu").read_text(), "pause")

    def load(self, source: str, name: str, shared_bytes: int = 0) -> Launcher:
        """The kernel `name`. It compiles in the background, and its first launch waits for that."""
        self._check_not_inherited()  # The thread that compiled it may be the parent's.
        return self._launchers(source, name, shared_bytes)

    def _start_loading(self, source: str, name: str, shared_bytes: int) -> Launcher:
        compiling = compiler.start_compiling(source, self.architecture)

        @functools.cache
        def function() -> Any:
            module = self._cupy.cuda.function.Module()
            module.load(compiling.result())
            kernel = module.get_function(name)
            if shared_bytes:
                self._cupy.cuda.driver.funcSetAttribute(kernel.ptr, _SHARED_LIMIT, shared_bytes)
            return kernel

        return lambda *launch: function()(*launch, shared_bytes)

    def capture(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """The tasks as one CUDA graph, in which only their stated order holds."""
        with self.current():
            graph = CudaGraph(self._cupy, tasks)

        def launch() -> None:
            with self.current():
                graph.launch(self.stream)
            self._has_replayed = True

        return launch
