"""Shapes, dtypes and layouts, without values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from nnlayers.ir.symbols import as_int

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
# Axes from the outermost in memory to the innermost: (0, 2, 3, 1) is channels-last.
Order: TypeAlias = tuple[int, ...]
# A NumPy array, or a CuPy array on a GPU.
Array: TypeAlias = Any

#: Every allocation starts at a multiple of this many bytes. On the host, memory that DLPack
#: borrows may not, so kernels there must not depend on it.
ALIGNMENT = 256


@dataclass(frozen=True, slots=True, init=False)
class Spec:
    """An array's shape and dtype, and its strides in elements: C order until a plan says more."""

    shape: Shape
    dtype: DType
    _strides: Shape | None
    #: A power of two that divides the first element's address.
    alignment: int

    def __init__(
        self,
        shape: Iterable[int],
        dtype: DTypeLike,
        strides: Shape | None = None,
        alignment: int = ALIGNMENT,
    ) -> None:
        object.__setattr__(self, "alignment", alignment)
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "_strides", strides)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype})"

    @property
    def strides(self) -> Shape:
        return dense_strides(self.shape) if self._strides is None else self._strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def has_order(self, order: Order | None = None) -> bool:
        """Whether the elements lie in `order`, by default C order, with no gaps."""
        steps = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return all(n == 1 or have == want for n, have, want in steps)


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's, which would fix the sizes that are Symbols."""
    sizes = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, n in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = n
            elif n not in (1, sizes[axis]):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(sizes)


def order_of(strides: Shape) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def as_shape(sizes: Any, name: str = "shape") -> Shape:
    """A tuple of sizes from a number or a sequence. Floats truncate, as in nnabla."""
    is_sequence = type(sizes) is tuple or (type(sizes) is not int and np.iterable(sizes))
    shape = tuple(map(as_int, sizes if is_sequence else (sizes,)))
    if any(n < 0 for n in shape):
        raise ValueError(f"{name} must not be negative, got {shape}")
    return shape


def as_axis(axis: int, ndim: int, name: str = "axis") -> int:
    """`axis` counted from the front."""
    if not -ndim <= axis < ndim or axis != int(axis):
        raise ValueError(f"{name} {axis} does not exist in an array of {ndim} axes")
    return int(axis) % ndim


def as_axes(axes: int | Sequence[int] | None, ndim: int, name: str = "axis") -> tuple[int, ...]:
    """Sorted axes counted from the front; None means all."""
    if axes is None:
        return tuple(range(ndim))
    given: Any = axes if np.iterable(axes) else (axes,)
    found = sorted(as_axis(axis, ndim, name) for axis in given)
    if len(set(found)) < len(found):
        raise ValueError(f"{name} {axes} names an axis twice")
    return tuple(found)
