"""Reshaping, transposing, joining and splitting."""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.function import BUILDER, Gradients, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.registry import registered
from nnlayers.graph.spec import as_axis
from nnlayers.graph.variable import Variable

__all__ = ["broadcast", "concatenate", "reshape", "split", "stack", "transpose"]


@registered("Reshape")
def reshape(x: Variable, shape: Sequence[int], inplace: bool = True) -> Variable:
    """The elements of `x`, shared and in C order, under `shape`. One size may be -1."""
    result: Variable = views.Reshape(shape)(x)
    return result


@operation("Transpose")
def transpose(x: Variable, axes: Sequence[int]) -> Variable:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    return views.transpose(x, axes)


@operation("Broadcast")
def broadcast(x: Variable, shape: Sequence[int]) -> Variable:
    """`x` repeated along its axes of size 1, to `shape`."""
    return views.broadcast(x, shape)


@operation("Concatenate")
def concatenate(*x: Variable, axis: int | None = None) -> Variable:
    """The inputs joined along `axis`, by default the last. Their other sizes must agree."""
    if not x:
        raise ValueError("needs at least one input")
    axis = as_axis(-1 if axis is None else axis, x[0].ndim)
    if len({(v.ndim, v.shape[:axis], v.shape[axis + 1 :]) for v in x}) > 1:
        raise ValueError(f"shapes {[v.shape for v in x]} differ on another axis than {axis}")
    return views.concatenate(x, axis)


@operation("Stack")
def stack(*x: Variable, axis: int = 0) -> Variable:
    """Inputs of one shape, joined along a new `axis`."""
    if len({v.shape for v in x}) != 1:
        raise ValueError(f"needs inputs of one shape, got {[v.shape for v in x]}")
    axis = as_axis(axis, x[0].ndim + 1)
    shape = (*x[0].shape[:axis], 1, *x[0].shape[axis:])
    return concatenate(*(views.reshape(v, shape) for v in x), axis=axis)


class Split(Composite):
    """Its gradient is one `stack`, where that of each slice would be a padded array."""

    @property
    def _replays_trace(self) -> bool:
        return True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def expand(self, inputs: Variables) -> Variables:
        (x,) = inputs
        axis = as_axis(self.axis, x.ndim, "split: axis")
        if x.shape[axis] == 0:
            raise ValueError(f"split: axis {axis} of shape {x.shape} is empty")
        shape, whole = x.shape[:axis] + x.shape[axis + 1 :], [slice(None)] * axis
        parts = (views.window(x, *whole, slice(i, i + 1)) for i in range(x.shape[axis]))
        return tuple(views.reshape(part, shape) for part in parts)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (stack(*grads, axis=self.axis),)


@registered("Split")
def split(x: Variable, axis: int = 0) -> tuple[Variable, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    return BUILDER.get().call(Split(axis), [x])
