"""A pytest plugin for AddressSanitizer, which cannot see inside an arena.

Every buffer gets an allocation of its own, of exactly its size.
"""

import ctypes
import functools
import weakref

import numpy as np

from nnlayers.graph.memory import HOST
from nnlayers.graph.spec import ALIGNMENT
from nnlayers.plan.binding import Part

libc = ctypes.CDLL(None)


def allocate(size, dtype):
    pointer, nbytes = ctypes.c_void_p(), size * dtype.itemsize
    libc.posix_memalign(ctypes.byref(pointer), ctypes.c_size_t(ALIGNMENT), ctypes.c_size_t(nbytes))
    block = (ctypes.c_uint8 * nbytes).from_address(pointer.value)
    weakref.finalize(block, libc.free, pointer)
    return np.ndarray(size, dtype, block)


def call(part, stage, stored):
    own = vars(part._arenas).setdefault("own", {})

    def array(ref):
        buffer = ref.buffer
        if buffer.slot is None and buffer not in own:
            own[buffer] = allocate(buffer.size, buffer.dtype)
        flat = own[buffer] if buffer.slot is None else stored[buffer]
        return HOST.view(flat, ref.offset * buffer.dtype.itemsize, ref.spec)

    inputs, outputs = tuple(map(array, stage.inputs)), tuple(map(array, stage.outputs))
    return functools.partial(stage.function.forward, inputs, outputs)


HOST.allocate, Part._call = allocate, call
