"""A pytest plugin for the sanitizers, which cannot see inside an arena or a pool.

Every buffer gets an allocation of its own, of exactly its size.
"""

import ctypes
import weakref

import numpy as np

from nnlayers.cuda.device import Gpu
from nnlayers.graph.memory import HOST
from nnlayers.graph.spec import ALIGNMENT
from nnlayers.runtime import executable
from nnlayers.runtime.tasks import Operands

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


def views(operands, call):
    own = operands.arena.blocks.setdefault("own", {})

    def view(ref, base):
        buffer, start = ref.buffer, ref.offset * ref.buffer.dtype.itemsize
        if buffer.slot is not None:
            return buffer.memory.view(operands.arrays[base], start, ref.spec)
        if buffer not in own:
            own[buffer] = buffer.memory.allocate(buffer.size, buffer.dtype)
        return buffer.memory.view(own[buffer], start, ref.spec)

    stage, bases = operands.program.stages[call.position], operands.executable.bases
    inputs = tuple(map(view, stage.inputs, bases[call.inputs]))
    return inputs, tuple(map(view, stage.outputs, bases[call.outputs]))


HOST.allocate, Operands.views, executable.wants_addresses = allocate, views, lambda forward: False
Gpu.allocate, Gpu.capture = allocate_on_gpu, in_turn
