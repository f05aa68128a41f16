"""Reductions over axes."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.functions.reductions.scans import scan
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import cast, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import INDEX_DTYPE, Arrays, Gradients, Specs, Variables
from nnlayers.graph.generated import Generated, broadcasting_kernel, position_along
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce as reduce_axes
from nnlayers.graph.reduce import sum_dtype
from nnlayers.graph.spec import Spec, as_axes
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int, Kind, argument, kind_of
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.reducers import REDUCERS, reduced

__all__ = ["max", "mean", "min", "prod", "reduce", "reduce_mean", "reduce_sum", "sum"]

Axes = int | Sequence[int] | None


def without_axes(y: Variable, axes: tuple[int, ...], keepdims: bool) -> Variable:
    """A reduction's result, with its `axes` of size 1 kept or dropped."""
    return y if keepdims else views.reshape(y, [n for i, n in enumerate(y.shape) if i not in axes])


def as_rows(x: Variable, axes: tuple[int, ...]) -> Variable:
    """`x` with `axes` moved to the end and flattened into one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    return views.reshape(views.transpose(x, [*kept, *axes]), [*(x.shape[i] for i in kept), length])


@operation("Sum")
def sum(x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The sum over `axis`, by default all. `keepdims` leaves those axes, with size 1."""
    axes = as_axes(axis, x.ndim)
    return without_axes(reduce_axes("sum", x, axes), axes, keepdims)


@operation("Mean")
def mean(x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The mean over `axis`, by default all. `keepdims` leaves those axes, with size 1."""
    count = math.prod(x.shape[i] for i in as_axes(axis, x.ndim))
    with widened():
        return sum(x, axis, keepdims) * (1 / count if count else math.nan)


@operation("ReduceSum")
def reduce_sum(x: Variable) -> Variable:
    """The sum of all elements, of shape ()."""
    return sum(x)


@operation("ReduceMean")
def reduce_mean(x: Variable) -> Variable:
    """The mean of all elements, of shape ()."""
    return mean(x)


def reduce(x: Variable, op: str = "sum") -> Variable:
    """The "sum" or the "mean" of all elements, of shape ()."""
    if op not in ("sum", "mean"):
        raise ValueError(f"reduce: op must be 'sum' or 'mean', got {op!r}")
    return reduce_sum(x) if op == "sum" else reduce_mean(x)


class RowProduct(Composite):
    """The product of the last axis, which is kept. Its gradient never divides, so zeros work."""

    def expand(self, inputs: Variables) -> Variables:
        return (reduce_axes("prod", inputs[0], (inputs[0].ndim - 1,)),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (x,) = grads, inputs
        before = scan("prod", x, -1, exclusive=True)
        after = scan("prod", x, -1, exclusive=True, reverse=True)
        with widened():
            others = before * after
        return (dy * others,)


@operation("Prod")
def prod(x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The product over `axis`, by default all. `keepdims` leaves those axes, with size 1."""
    axes = as_axes(axis, x.ndim)
    return views.reshape(RowProduct()(as_rows(x, axes)), _reduced_shape(x, axes, keepdims))


def _reduced_shape(x: Variable, axes: tuple[int, ...], keepdims: bool) -> list[int]:
    return [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]


class ArgExtreme(Generated):
    """The index of the first maximum or minimum on the last axis, which is kept. NaN beats all."""

    def __init__(self, op: str) -> None:
        self.op = op

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((*inputs[0].shape[:-1], 1), INDEX_DTYPE),)

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        x, last = arrays[0], arrays[0].ndim - 1
        terms = argument(0, builtins.max(kind_of(x.dtype), Kind.INT)), argument(1, Kind.INT)
        _, index = reduced(REDUCERS[f"arg{self.op}"], *terms)
        real, column = self.context.wide_dtype, position_along(last, x.ndim)
        return broadcasting_kernel(x.shape, arrays, [index], real, [last], positions=[column])

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        find = np.argmax if self.op == "max" else np.argmin
        (x,), (y,) = inputs, outputs
        y[...] = find(
            x.astype(sum_dtype(x.dtype, self.context), copy=False), axis=-1, keepdims=True
        )

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (None,)


@elementwise
def _at_index(value: Expr, index: Int, position: Int) -> Expr:
    return s.where(position == index, value, 0)


class Extreme(Composite):
    """The maximum or minimum of the last axis, which is kept. Only the first one has a gradient."""

    def __init__(self, op: str) -> None:
        self.op = op

    def expand(self, inputs: Variables) -> Variables:
        (x,) = inputs
        extreme = reduce_axes(self.op, x, (x.ndim - 1,))
        return (cast(extreme, bool) if x.dtype == bool else extreme,)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (x,) = inputs
        return (_at_index(grads[0], ArgExtreme(self.op)(x), positions(x.shape, -1)),)


class ExtremeIndex(Extreme):
    """The index in place of the value, with the value's gradient."""

    def expand(self, inputs: Variables) -> Variables:
        return (ArgExtreme(self.op)(inputs[0]),)


def _extreme(
    op: str, x: Variable, axis: Axes, keepdims: bool, with_index: bool, only_index: bool
) -> Any:
    axes = as_axes(axis, x.ndim)
    rows = as_rows(x, axes)
    if rows.shape[-1] == 0:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty")
    shape = _reduced_shape(x, axes, keepdims)
    if only_index:
        return views.reshape(ExtremeIndex(op)(rows), shape)
    value, index = (views.reshape(f(rows), shape) for f in (Extreme(op), ArgExtreme(op)))
    return (value, index) if with_index else value


@operation("Max")
def max(
    x: Variable,
    axis: Axes = None,
    keepdims: bool = False,
    with_index: bool = False,
    only_index: bool = False,
) -> Any:
    """The maximum over `axis`, by default all. NaN wins, and the first of a tie has the gradient.

    `keepdims` leaves those axes, with size 1. `with_index` also returns the int64 flat index within
    them. `only_index` returns that alone, and passes its gradient straight to that element.
    """
    return _extreme("max", x, axis, keepdims, with_index, only_index)


@operation("Min")
def min(
    x: Variable,
    axis: Axes = None,
    keepdims: bool = False,
    with_index: bool = False,
    only_index: bool = False,
) -> Any:
    """The minimum over `axis`, by default all. NaN wins, and the first of a tie has the gradient.

    `keepdims` leaves those axes, with size 1. `with_index` also returns the int64 flat index within
    them. `only_index` returns that alone, and passes its gradient straight to that element.
    """
    return _extreme("min", x, axis, keepdims, with_index, only_index)
