"""The methods of Variable and NdArray that follow NumPy's and PyTorch's."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from nnlayers.graph.formula_errors import is_ours
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.spec import Shape, as_axes, as_axis

if TYPE_CHECKING:
    from nnlayers.graph.ndarray import NdArray

Axes = int | Sequence[int] | None

#: The NumPy functions that would call one of these methods, and so return no NumPy array.
_CALL_METHODS = {np.sum, np.mean, np.max, np.amax, np.min, np.amin, np.argmax, np.argmin}
_CALL_METHODS |= {np.reshape, np.squeeze, np.transpose, np.swapaxes, np.moveaxis, np.rollaxis}


def as_sizes(given: Sequence[Any]) -> Sequence[int]:
    """Numbers that were passed either one by one or as one sequence."""
    return tuple(given[0] if len(given) == 1 and np.iterable(given[0]) else given)


class ArrayMethods:
    """Each calls a function of `F`: a Variable extends the graph, and an NdArray runs at once."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def _array(self) -> NdArray:
        raise NotImplementedError

    def _apply(self, operation: str, *arguments: Any, **options: Any) -> Self:
        result: Self = OPERATIONS[operation](self, *arguments, **options)
        return result

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """NumPy's functions compute on the values, and return NumPy's arrays."""

        def values(x: Any) -> Any:
            return np.asarray(x) if isinstance(x, ArrayMethods) else x

        if not all(issubclass(each, (ArrayMethods, np.ndarray)) for each in types):
            return NotImplemented
        if function in _CALL_METHODS:
            args, kwargs = list(map(values, args)), {k: values(x) for k, x in kwargs.items()}
        # NumPy's own code, without the dispatch that would lead back here.
        return getattr(function, "__wrapped__", function)(*args, **kwargs)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The sum over `axis`, by default all."""
        return self._apply("Sum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The mean over `axis`, by default all."""
        return self._apply("Mean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The maximum over `axis`, by default all."""
        return self._apply("Max", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The minimum over `axis`, by default all."""
        return self._apply("Min", axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Self:
        """The index of the first maximum along `axis`, or of all elements, with no gradient."""
        return self._apply("Max", axis, keepdims, only_index=True).detach()

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Self:
        """The index of the first minimum along `axis`, or of all elements, with no gradient."""
        return self._apply("Min", axis, keepdims, only_index=True).detach()

    def reshape(self, *shape: Any) -> Self:
        """The same values under another shape, in which one size may be -1."""
        return self._apply("Reshape", as_sizes(shape))

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Self:
        """With the axes from `start_axis` to `end_axis`, both included, merged into one."""
        shape = self.shape or (1,)
        start, end = (as_axis(axis, len(shape), "flatten: axis") for axis in (start_axis, end_axis))
        if start > end:
            raise ValueError(f"flatten: start_axis {start_axis} comes after end_axis {end_axis}")
        return self.reshape((*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))

    def squeeze(self, axis: Axes = None) -> Self:
        """Without the given axes, which must have size 1; by default without all such."""
        ones = [i for i, n in enumerate(self.shape) if n == 1]
        axes = as_axes(ones if axis is None else axis, len(self.shape), "squeeze: axis")
        if not set(axes) <= set(ones):
            raise ValueError(f"squeeze: axis {axis} of shape {self.shape} does not have size 1")
        return self.reshape([n for i, n in enumerate(self.shape) if i not in axes])

    def unsqueeze(self, axis: int) -> Self:
        """With a new axis of size 1 at `axis`."""
        axis = as_axis(axis, len(self.shape) + 1, "unsqueeze: axis")
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def transpose(self, *axes: Any) -> Self:
        """With all axes in the given order, by default reversed. `swapaxes` exchanges two."""
        ndim = len(self.shape)
        order = as_sizes(axes) if axes and axes[0] is not None else range(ndim)[::-1]
        if len(order) == 2 < ndim:
            raise ValueError(
                f"transpose: name all {ndim} axes of shape {self.shape}, or exchange two with "
                f"swapaxes({order[0]}, {order[1]})"
            )
        return self._apply("Transpose", tuple(order))

    @property
    def T(self) -> Self:
        """With the axes reversed."""
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """With two axes exchanged."""
        order = list(range(len(self.shape)))
        a, b = (as_axis(axis, len(order), "swapaxes: axis") for axis in (axis1, axis2))
        order[a], order[b] = b, a
        return self.transpose(order)

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy that is stored as `dtype`."""
        return self._apply("Cast", dtype)

    def detach(self) -> Self:
        """A copy through which no gradient flows."""
        copy = self._apply("Unlink")
        if hasattr(copy, "need_grad"):
            copy.need_grad = False
        return copy

    def item(self) -> Any:
        """The value of the only element, as a Python number."""
        if math.prod(self.shape) != 1:
            raise ValueError(
                f"only an array with one element is a number, but this has shape {self.shape}"
            )
        array = self._array
        if getattr(self, "parent", None) and array._storage.zeroing and not array._storage.written:
            raise RuntimeError(f"{self!r} has no value yet: call forward, or use auto_forward")
        return array.get_data("r").item()

    def _number(self) -> Any:
        # A function's setting is fixed when it is called, so it would not follow later values.
        if is_ours(sys._getframe(2).f_code.co_filename):
            raise TypeError(f"expected a number, got {self!r}: pass its .item()")
        return self.item()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())
