"""NdArray: values with a shape, on whichever device last used them."""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlayers.graph import dlpack
from nnlayers.graph.comparison import Comparison, truth
from nnlayers.graph.context import COMPUTE_TYPES, CONTEXT, Context
from nnlayers.graph.edits import edits
from nnlayers.graph.formula_errors import is_ours
from nnlayers.graph.memory import HOST
from nnlayers.graph.operand import Operand
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.spec import DType, Shape, as_shape, dense_strides
from nnlayers.graph.storage import Span, Storage, tick
from nnlayers.services import services

#: The `repr` of a larger array shows only its corners.
_MOST_LISTED = 100


def as_numeric(values: ArrayLike) -> np.ndarray:
    """`values` as a NumPy array of a type that kernels can read."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" and array.dtype not in COMPUTE_TYPES.values():
        raise TypeError(f"values must be real numbers, got dtype {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class NdArray(Operand):
    """An array of zeros until written. A function given NdArrays runs at once."""

    __slots__ = ("__weakref__", "_comparison", "_shape", "_storage")

    def __init__(self, shape: Any = (), *more_sizes: int) -> None:
        # An array outlives any plan, so its sizes must not stay Symbols.
        self._shape = tuple(map(int, as_shape((shape, *more_sizes) if more_sizes else shape)))
        self._storage = Storage(math.prod(self._shape))
        self._comparison: Comparison | None = None

    @staticmethod
    def _on(storage: Storage, shape: Shape) -> NdArray:
        array = NdArray.__new__(NdArray)
        array._shape, array._storage, array._comparison = shape, storage, None
        return array

    @staticmethod
    def from_numpy_array(nparr: ArrayLike) -> NdArray:
        """A copy of `nparr`, with its dtype."""
        values = as_numeric(nparr)
        array = NdArray(values.shape)
        array.data = values
        return array

    @staticmethod
    def from_dlpack(array: Any, *, copy: bool | None = None) -> NdArray:
        """Share the memory of another library's array, on the host or on a GPU.

        One with gaps or in another order is copied, unless `copy=False` forbids that. One that is
        read-only, as JAX's are, is copied when it is first written or `.data` is used.
        """
        return NdArray._on(*dlpack.borrow(array, copy))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        converts = dtype is not None and np.dtype(dtype) != self.dtype
        return np.array(self.get_data("r" if copy or converts else "rw"), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        options = {"stream": stream, "max_version": max_version}
        return dlpack.lend(self._storage, self._shape, dl_device, copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.home(self._storage).dlpack_device

    def __bool__(self) -> bool:
        return truth(self, False, sys._getframe(1))

    @property
    def _array(self) -> NdArray:
        return self

    def __repr__(self) -> str:
        return f"<NdArray({self._shape}, {self.dtype}){self._listing(sys._getframe(1))}>"

    def _listing(self, caller: FrameType) -> str:
        """The values for a `repr`, if there are any. The library's own messages go without."""
        if is_ours(caller.f_code.co_filename) or not self._storage.has_value:
            return ""
        text = np.array2string(self.get_data("r"), threshold=_MOST_LISTED, separator=", ")
        return ("\n" if "\n" in text else " ") + text

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def strides(self) -> list[int]:
        """The step along each axis, in elements."""
        return list(dense_strides(self._shape))

    @property
    def dtype(self) -> DType:
        return self._storage.dtype

    @property
    def data(self) -> np.ndarray:
        """A writable view on the host. Assigning an array copies it and adopts its dtype."""
        return self.get_data()

    @data.setter
    def data(self, value: ArrayLike | NdArray) -> None:
        values = value.get_data("r") if isinstance(value, NdArray) else as_numeric(value)
        dtype = self.dtype if np.isscalar(value) else values.dtype
        if values.shape != self._shape:
            extra = max(values.ndim - self.ndim, 0)
            try:
                values = np.broadcast_to(values.reshape(values.shape[extra:]), self._shape)
            except ValueError:
                raise ValueError(
                    f"cannot assign values of shape {values.shape} to shape {self._shape}"
                ) from None
        self._storage.assign(values, dtype)

    def get_data(self, mode: str = "rw", dtype: DTypeLike | None = None) -> np.ndarray:
        """A host view. Mode "r" is read-only, and spares the next copy to the device."""
        if mode not in ("r", "w", "rw"):
            raise ValueError(f"get_data: mode must be 'r', 'w' or 'rw', got {mode!r}")
        if mode == "r":
            view = self._storage.show().reshape(self._shape)
            view.flags.writeable = False
            return view if dtype is None else view.astype(dtype, copy=False)
        if mode == "w":
            self._storage.overwrite(self.dtype if dtype is None else np.dtype(dtype))
        elif dtype is not None:
            self.cast(dtype)
        return np.asarray(self._storage.expose(HOST)).reshape(self._shape)

    def cast(self, dtype: DTypeLike, ctx: Context | None = None) -> np.ndarray | None:
        """Store the values as `dtype`, on `ctx`'s device. Without `ctx`, return a host view."""
        if np.dtype(dtype) != self.dtype:
            self.data = self.get_data("r", dtype)
        if ctx is None:
            return self.data
        self._storage.read(ctx.memory)
        return None

    def data_ptr(
        self, dtype: DTypeLike, ctx: Context | None = None, write_only: bool = False
    ) -> int:
        """The address of the values as `dtype` on `ctx`'s device, for other libraries to use."""
        context = ctx or CONTEXT.get()
        if write_only and not isinstance(self._storage, Span):
            self._storage.write(context.memory, np.dtype(dtype), tick())
        self.cast(dtype, context)
        array = self._storage.expose(context.memory)
        self._storage.base.addressed = True
        context.memory.synchronize()
        return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)

    @property
    def modification_count(self) -> int:
        """A number that grows whenever the values are written, or handed out for writing."""
        self._storage.settle()
        return max(self._storage.written, self._storage.exposed)

    def zero(self) -> None:
        """Set every element to 0, lazily."""
        self._storage.fill(0)

    def fill(self, value: float) -> None:
        """Set every element to `value`, lazily."""
        self._storage.fill(float(value))

    @property
    def zeroing(self) -> bool:
        """Whether nothing has touched the array since `zero()`."""
        return self._storage.zeroing

    def clear(self) -> None:
        """Free the memory. The array then reads as zeros."""
        self._storage.free()

    @property
    def clear_called(self) -> bool:
        """Whether `clear` or a clear flag has freed the values, and nothing has replaced them."""
        storage = self._storage
        return storage.cleared is not None or (storage.freed == storage.written and storage.zeroing)

    def view(self, shape: Any) -> NdArray:
        """The same values under another shape."""
        shape = as_shape(shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"view: shape {shape} has another size than {self._shape}")
        self._share()
        return NdArray._on(self._storage, shape)

    def narrow(self, dim: int, start: int, length: int) -> NdArray:
        """`length` rows from `start` on, sharing their values. `dim` must be 0."""
        if dim != 0 or not self._shape:
            raise ValueError(f"narrow: dim must be 0, got {dim} for shape {self._shape}")
        first = start + self._shape[0] if start < 0 else start
        if not 0 <= first <= first + length <= self._shape[0]:
            raise ValueError(f"narrow: {length} rows from {start} leave shape {self._shape}")
        self._share()
        row = self.size_from_axis(1)
        return NdArray._on(
            Span(self._storage, first * row, length * row), (length, *self._shape[1:])
        )

    def _share(self) -> None:
        """From now on, plans keep these values."""
        if not self._storage.shared:
            self._storage.shared = True
            edits.note()

    def copy_from(self, arr: NdArray, use_current_context: bool = True) -> NdArray:
        """Overwrite the values with those of `arr`, where they now are."""
        if arr.shape != self._shape:
            raise ValueError(f"copy_from: arr has shape {arr.shape}, expected {self._shape}")
        arr._storage.settle()
        on_device = arr._storage.current and HOST not in arr._storage.current
        if use_current_context and on_device and not isinstance(self._storage, Span):
            OPERATIONS["Assign"](self, arr)
        else:
            self.data = arr
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.copy_from(services.indexer.set(self, key, value))

    def bool_fill(self, mask: Any, value: float) -> NdArray:
        """Write `value` where `mask`, which broadcasts, is not 0, and return this array."""
        return self.copy_from(OPERATIONS["BoolFill"](self, mask, value))

    masked_fill = bool_fill

    def __iadd__(self, other: Any) -> NdArray:
        return self.copy_from(self + other)

    def __isub__(self, other: Any) -> NdArray:
        return self.copy_from(self - other)

    def __imul__(self, other: Any) -> NdArray:
        return self.copy_from(self * other)

    def __itruediv__(self, other: Any) -> NdArray:
        return self.copy_from(self / other)

    def __ifloordiv__(self, other: Any) -> NdArray:
        return self.copy_from(self // other)

    def __imod__(self, other: Any) -> NdArray:
        return self.copy_from(self % other)

    def __iand__(self, other: Any) -> NdArray:
        return self.copy_from(self & other)

    def __ior__(self, other: Any) -> NdArray:
        return self.copy_from(self | other)

    def __ipow__(self, other: Any) -> NdArray:
        return self.copy_from(self**other)
