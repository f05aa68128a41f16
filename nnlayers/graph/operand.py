"""The shape and the Python operators that Variable and NdArray have in common."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np

from nnlayers.graph.array_methods import ArrayMethods
from nnlayers.graph.comparison import compare
from nnlayers.graph.formula_errors import is_ours
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.spec import DType, is_float
from nnlayers.ir.symbols import as_float, as_int
from nnlayers.services import services

T = TypeVar("T", bound="Operand")


def _operator(name: str, with_number: str | None, swap: bool = False) -> Callable[[T, Any], T]:
    def method(self: T, other: Any) -> T:
        result: T
        if with_number is not None and isinstance(other, numbers.Real):
            result = OPERATIONS[with_number](self, other)
        else:
            result = OPERATIONS[name](*((other, self) if swap else (self, other)))
        return result

    return method


def _equality(name: str, when_same: bool) -> Callable[[Any, Any], Any]:
    elementwise = _operator(name, f"{name}Scalar")

    def method(self: Operand, other: Any) -> Any:
        asker = sys._getframe(1)
        if is_ours(asker.f_code.co_filename):  # The library's own tables go by the very object.
            return (self is other) == when_same
        if not isinstance(other, (Operand, numbers.Real, np.ndarray, np.bool_, list, tuple)):
            return NotImplemented
        is_array = isinstance(other, Operand)
        by_identity = self._is_same(other) == when_same
        return compare(asker, by_identity, lambda: elementwise(self, other), is_array)

    return method


def _logic(name: str, symbol: str) -> Callable[[T, Any], T]:
    def method(self: T, other: Any) -> T:
        if isinstance(other, (bool, np.bool_)):
            return _operator(name, f"{name}Scalar")(self, bool(other))
        if self.dtype.kind in "iu" and np.result_type(getattr(other, "dtype", other)).kind in "iu":
            raise TypeError(
                f"{symbol} combines truth values, not the bits of integers: compare first, as in "
                f"(a != 0) {symbol} (b != 0), or take bits apart with // and %"
            )
        return _operator(name, None)(self, other)

    return method


def _product(a: Any, b: Any) -> Any:
    """`a @ b`, which agrees with `dot` only where one of them is a vector."""
    return OPERATIONS["BatchMatmul" if min(np.ndim(a), np.ndim(b)) > 1 else "Dot"](a, b)


class Operand(ArrayMethods):
    __slots__ = ()
    # Makes `ndarray + variable` call `__radd__`.
    __array_priority__ = 100

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def _is_same(self, other: object) -> bool:
        return self is other

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def size_from_axis(self, axis: int = -1) -> int:
        """The product of the sizes from `axis` on; a negative axis means all of them."""
        return math.prod(self.shape[max(axis, 0) :])

    __add__ = _operator("Add2", "AddScalar")
    __radd__ = _operator("Add2", "AddScalar", swap=True)
    __mul__ = _operator("Mul2", "MulScalar")
    __rmul__ = _operator("Mul2", "MulScalar", swap=True)
    __rsub__ = _operator("Sub2", "RSubScalar", swap=True)
    __rtruediv__ = _operator("Div2", "RDivScalar", swap=True)
    __pow__ = _operator("Pow2", "PowScalar")
    __rpow__ = _operator("Pow2", "RPowScalar", swap=True)
    __lt__ = _operator("Less", "LessScalar")
    __le__ = _operator("LessEqual", "LessEqualScalar")
    __gt__ = _operator("Greater", "GreaterScalar")
    __ge__ = _operator("GreaterEqual", "GreaterEqualScalar")
    __eq__ = _equality("Equal", when_same=True)
    __ne__ = _equality("NotEqual", when_same=False)
    __hash__ = object.__hash__
    __and__ = __rand__ = _logic("LogicalAnd", "&")
    __or__ = __ror__ = _logic("LogicalOr", "|")
    __xor__ = __rxor__ = _logic("LogicalXor", "^")
    __floordiv__ = _operator("FloorDivide", None)
    __rfloordiv__ = _operator("FloorDivide", None, swap=True)
    __mod__ = _operator("Remainder", None)
    __rmod__ = _operator("Remainder", None, swap=True)
    _subtract = _operator("Sub2", None)
    _divide = _operator("Div2", None)

    def __sub__(self, other: Any) -> Self:
        if isinstance(other, numbers.Real):
            return self + (-(as_int if isinstance(other, numbers.Integral) else as_float)(other))
        return self._subtract(other)

    def __truediv__(self, other: Any) -> Self:
        # A product is faster, but 49 * (1 / 49) is not 1, which matters for integers.
        if isinstance(other, numbers.Real) and other != 0 and is_float(self.dtype):
            return self * (1 / as_float(other))
        return self._divide(other)

    def __matmul__(self, other: Any) -> Self:
        result: Self = _product(self, other)
        return result

    def __rmatmul__(self, other: Any) -> Self:
        result: Self = _product(other, self)
        return result

    def __neg__(self) -> Self:
        return self * -1

    def __invert__(self) -> Self:
        result: Self = OPERATIONS["LogicalNot"](self)
        return result

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        result: Self = OPERATIONS["Abs"](self)
        return result

    def __getitem__(self, key: Any) -> Self:
        result: Self = services.indexer.get(self, key)
        return result

    def __iter__(self) -> Iterator[Self]:
        if not self.shape:
            raise TypeError("cannot iterate over shape ()")
        return (self[i] for i in range(self.shape[0]))
