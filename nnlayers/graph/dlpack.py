"""DLPack: sharing memory with other array libraries, in both directions.

NumPy and CuPy make and take the capsules. Neither is asked to know bfloat16, which passes
through them as uint16 under a corrected header.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from nnlayers.graph.context import COMPUTE_TYPES, CONTEXT, Context
from nnlayers.graph.memory import HOST, Memory
from nnlayers.graph.spec import Array, DType, Shape
from nnlayers.graph.storage import Storage, tick

_BFLOAT16 = COMPUTE_TYPES["bfloat16"]
# The numbers that dlpack.h gives to devices, to kinds of element and to flags.
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_UNSIGNED, _BRAIN_FLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _header(capsule: Any) -> tuple[_Tensor, _VersionedTensor | None]:
    """The capsule's tensor, and what wraps it from version 1 on."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name != b"dltensor_versioned":
        return _Tensor.from_address(address), None
    versioned = _VersionedTensor.from_address(address)
    return versioned.tensor, versioned


def home(storage: Storage) -> Memory:
    """The memory that `storage` is lent from: a device, if it has been on one."""
    storage.settle()
    memories = [*storage.current, *storage.copies] or [CONTEXT.get().memory]
    return next((memory for memory in memories if memory is not HOST), HOST)


def lend(storage: Storage, shape: Shape, device: Any, copy: bool | None, **options: Any) -> Any:
    """What `__dlpack__` returns. `options` are the consumer's stream and its newest version."""
    memory = home(storage)
    memory.join_streams()
    if device is not None and tuple(device) != memory.dlpack_device:
        if tuple(device) != HOST.dlpack_device or copy is False:
            raise BufferError(f"the values are on {memory.name}, not on DLPack device {device}")
        copy = True  # Nothing would keep it in step with the device.
        memory, options = HOST, options | {"stream": None}
    array = storage.read(memory) if copy else storage.expose(memory)
    if not copy and memory is not HOST:
        storage.lent = memory
    array = array.view(np.uint16) if storage.dtype == _BFLOAT16 else array
    given = {name: value for name, value in options.items() if value is not None}
    with memory.current():
        capsule = (array.copy() if copy else array).reshape(shape).__dlpack__(**given)
    tensor, versioned = _header(capsule)
    if storage.dtype == _BFLOAT16:
        tensor.kind = _BRAIN_FLOAT
    if copy and versioned:
        versioned.flags |= _IS_COPIED
    return capsule


def borrow(source: Any, copy: bool | None) -> tuple[Storage, Shape]:
    """A storage on the memory of `source`, or on a copy if kernels cannot read that as it lies."""
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(source).__name__} has no __dlpack__")
    kind, number = source.__dlpack_device__()
    if kind not in (_CPU, _PINNED, _CUDA, _MANAGED):
        raise BufferError(f"from_dlpack: DLPack device {kind} is neither the host nor a CUDA GPU")
    memory = HOST if kind in (_CPU, _PINNED) else Context(["cuda"], device_id=number).memory
    with memory.current():
        try:
            capsule = source.__dlpack__(stream=memory.dlpack_stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to find a producer from before version 1.
            capsule = source.__dlpack__(stream=memory.dlpack_stream)
        memory.join_streams()
        tensor, versioned = _header(capsule)
        writable = versioned is not None and not versioned.flags & _READ_ONLY
        is_bfloat16 = tensor.kind == _BRAIN_FLOAT
        if is_bfloat16:
            tensor.kind = _UNSIGNED
        array = memory.open_capsule(capsule, immutable=not writable)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"from_dlpack: values must be real numbers, got dtype {array.dtype}")
        fits = array.flags.c_contiguous and memory.is_aligned(array)
        if copy is False and not fits:
            raise BufferError(
                "from_dlpack: copy=False needs an array in C order with no gaps, which on a GPU "
                "starts at a multiple of 256 bytes"
            )
        shares = fits and not copy
        flat = (array if shares else array.copy()).reshape(-1)
        memory.join_streams()
    flat = flat.view(_BFLOAT16) if is_bfloat16 else flat
    storage = (_Immutable if shares and not writable else Storage)(flat.size, flat.dtype)
    storage.copies, storage.current, storage.pending = {memory: flat}, (memory,), None
    storage.written, storage.lent = tick(), memory if shares and writable else None
    if isinstance(storage, _Immutable):
        storage.owner = memory
    return storage, tuple(array.shape)


class _Immutable(Storage):
    """Reads memory that its owner allows no one to change, and moves out before any write."""

    __slots__ = ("owner",)
    owner: Memory | None

    @property
    def is_read_only(self) -> bool:
        return self.owner is not None

    def share_in(self, memory: Memory) -> None:
        if self.owner is None:
            super().share_in(memory)

    def _move_out(self) -> None:
        if self.owner in self.copies:
            self.copies[self.owner] = self.owner.duplicate(self.copies[self.owner])
        self.owner = None

    def write(self, memory: Memory, dtype: DType, time: int, spare: Array = None) -> Array:
        self._move_out()
        return super().write(memory, dtype, time, spare)

    def expose(self, memory: Memory) -> Array:
        self._move_out()
        return super().expose(memory)

    def fill(self, value: float) -> None:
        self._move_out()
        super().fill(value)
