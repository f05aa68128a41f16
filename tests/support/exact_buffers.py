"""A pytest plugin for the sanitizers, which cannot see inside an arena or a pool.

Every buffer gets an allocation of its own, of exactly its size.
"""

import ctypes
import functools
import weakref

import numpy as np

from nnlayers.cuda.device import Gpu
from nnlayers.graph.memory import HOST
from nnlayers.graph.spec import ALIGNMENT
from nnlayers.runtime.binding import Part

libc = ctypes.CDLL(None)


def allocate(size, dtype):
    pointer, nbytes = ctypes.c_void_p(), size * dtype.itemsize
    libc.posix_memalign(ctypes.byref(pointer), ctypes.c_size_t(ALIGNMENT), ctypes.c_size_t(nbytes))
    block = (ctypes.c_uint8 * nbytes).from_address(pointer.value)
    weakref.finalize(block, libc.free, pointer)
    return np.ndarray(size, dtype, block)


def allocate_on_gpu(gpu, size, dtype):
    import cupy

    with gpu.current(), cupy.cuda.using_allocator(None):
        return cupy.empty(size, dtype)


def in_turn(gpu, tasks):
    """In place of a capture, during which the collector's freeing would wait for the GPU."""
    return lambda: [task.run() for task in tasks]


def call(part, stage, stored):
    own = vars(part._arenas).setdefault("own", {})

    def array(ref):
        buffer = ref.buffer
        if buffer.slot is None and buffer not in own:
            own[buffer] = buffer.memory.allocate(buffer.size, buffer.dtype)
        flat = own[buffer] if buffer.slot is None else stored[buffer]
        return buffer.memory.view(flat, ref.offset * buffer.dtype.itemsize, ref.spec)

    inputs, outputs = tuple(map(array, stage.inputs)), tuple(map(array, stage.outputs))
    return functools.partial(stage.function.forward, inputs, outputs)


HOST.allocate, Part._call = allocate, call
Gpu.allocate, Gpu.capture = allocate_on_gpu, in_turn
