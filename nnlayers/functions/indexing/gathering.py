"""Reading and writing at indices that are themselves arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.functions.elementwise.arithmetic import choose
from nnlayers.functions.indexing.rows import AddRows, TakeRows, checked_index, take
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import cast, full, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import (
    INDEX_DTYPE,
    Arrays,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
)
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Shape, Spec, as_axis, as_shape, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int
from nnlayers.plan.fallback import FastReference

__all__ = ["gather", "gather_nd", "one_hot", "scatter_add", "scatter_nd"]


class LastWriter(FastReference, Function):
    """For each of `rows` rows, the last position in the index (M,) that names it, or -1."""

    roles = (Role.INDEX,)

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((self.rows,), INDEX_DTYPE),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (index,), (writer,) = inputs, outputs
        writer[...] = -1
        np.maximum.at(writer, index, np.arange(index.size))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (None,)


@elementwise
def _nested(outer: Int, inner: Int, size: Int) -> Int:
    return outer * size + inner


@elementwise
def _found(writer: Int) -> tuple[Int, Int]:
    return writer >= 0, s.maximum(writer, 0)


@elementwise
def same_index(a: Int, b: Int) -> Expr:
    return s.to_float(a == b)


def flat_index(indices: Sequence[Variable], sizes: Shape) -> Variable:
    """The C-order position in an array of `sizes`. The indices, one for each axis, broadcast."""
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = _nested(flat, index, full((), size, INDEX_DTYPE))
    return flat


def take_at(x: Variable, indices: Sequence[Variable]) -> Variable:
    """NumPy's `x[tuple(indices)]`, for trusted indices."""
    sizes, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    return take(views.reshape(x, (math.prod(sizes), *rest)), flat_index(indices, sizes))


def _along(index: Variable, axis: int) -> list[Variable]:
    return [index if i == axis else positions(index.shape, i) for i in range(index.ndim)]


def take_along(x: Variable, index: Variable, axis: int = -1) -> Variable:
    """NumPy's `take_along_axis`, for a trusted index with the other sizes of `x`."""
    return take_at(x, _along(index, axis % x.ndim))


def add_along(values: Variable, index: Variable, axis: int, shape: Shape) -> Variable:
    """Zeros of `shape`, plus `values` at a trusted `index` of their shape along `axis`."""
    flat = views.reshape(flat_index(_along(index, axis % len(shape)), shape), (index.size,))
    sums = AddRows(math.prod(shape))(views.reshape(values, (index.size, 1)), flat)
    return views.reshape(cast(sums, CONTEXT.get().dtype) if is_float(sums.dtype) else sums, shape)


def take_on_axis(x: Variable, index: Variable, axis: int, batch_dims: int = 0) -> Variable:
    """`gather`, for a trusted index."""
    outer, own = x.shape[:axis], index.shape[batch_dims:]
    index = views.reshape(index, x.shape[:batch_dims] + (1,) * (axis - batch_dims) + own)
    return take_at(x, [*(positions(outer + own, i) for i in range(axis)), index])


def _checked_rows(indices: Variable, shape: Shape, name: str) -> list[Variable]:
    """The rows of `indices`, as indices into the leading axes of `shape`."""
    if indices.ndim == 0 or not 0 < indices.shape[0] <= len(shape):
        raise ValueError(
            f"indices has shape {indices.shape}, expected one row for each of up to "
            f"{len(shape)} axes of shape {shape}"
        )
    rows = (views.window(indices, slice(i, i + 1)) for i in range(indices.shape[0]))
    return [
        checked_index(
            views.reshape(row, indices.shape[1:]), size=size, what=f"{name}: index", wraps=True
        )
        for row, size in zip(rows, shape, strict=False)
    ]


@operation("Gather")
def gather(
    x: Variable, Indices: Variable, axis: int | None = None, batch_dims: int | None = None
) -> Variable:
    """The slices of `x` at `Indices` along `axis`, by default the first.

    (*B, *P, N, *Q) and indices (*B, *I) in [0, N) give (*B, *P, *I, *Q). The `batch_dims` axes B
    have their own indices for each sample.
    """
    axis, batch = as_axis(axis or 0, x.ndim), batch_dims or 0
    batch += Indices.ndim if batch < 0 else 0
    if not 0 <= batch <= axis or Indices.shape[:batch] != x.shape[:batch]:
        raise ValueError(
            f"x {x.shape} and Indices {Indices.shape} must share their first batch_dims="
            f"{batch_dims} axes, which come before axis {axis}"
        )
    index = checked_index(Indices, size=x.shape[axis], what="gather: index")
    return take_on_axis(x, index, axis, batch)


@operation("GatherNd")
def gather_nd(data: Variable, indices: Variable) -> Variable:
    """`data[indices[0], indices[1], ...]`. A negative index counts from the end.

    (X1, ... XM, *R) and indices (M, *I) give (*I, *R).
    """
    return take_at(data, _checked_rows(indices, data.shape, "gather_nd"))


@operation("ScatterNd")
def _scatter_nd(
    data: Variable,
    indices: Variable,
    shape: Sequence[int] | None = None,
    out: Variable | None = None,
    add: bool = False,
) -> Variable:
    if out is None and shape is None:
        raise ValueError("needs shape or out")
    shape = as_shape(out.shape if shape is None and out is not None else shape)
    if out is not None and out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but shape is {shape}")
    rows = _checked_rows(indices, shape, "scatter_nd")
    sizes, rest = shape[: len(rows)], shape[len(rows) :]
    if data.shape != indices.shape[1:] + rest:
        raise ValueError(f"data has shape {data.shape}, expected {indices.shape[1:] + rest}")
    table = (math.prod(sizes), math.prod(rest))
    base = full(table, 0, data.dtype) if out is None else views.reshape(out, table)
    if data.size == 0:
        return views.reshape(base, shape)
    index = views.reshape(flat_index(rows, sizes), (rows[0].size,))
    values = views.reshape(data, (index.size, table[1]))
    if add:
        return views.reshape(base + AddRows(table[0])(values, index), shape)
    written, writer = _found(LastWriter(table[0])(index))
    y = choose(views.reshape(written, (table[0], 1)), TakeRows()(values, writer), base)
    return views.reshape(y, shape)


def scatter_nd(
    data: Any, indices: Any, shape: Sequence[int] | None = None, out: Any = None, add: bool = False
) -> Any:
    """`y[indices[0], indices[1], ...] = data`, in zeros of `shape` or in a copy of `out`.

    Data (*I, *R) and indices (M, *I) give (X1, ... XM, *R). A negative index counts from the end.
    Of equal indices the last wins, or with `add` all are added. An NdArray `out` is overwritten.
    """
    if shape is None and out is not None:
        shape = out.shape
    return stored_in(out, _scatter_nd(data, indices, shape, out, add))


def stored_in(out: Any, result: Any) -> Any:
    """`result`, which also overwrites `out` if both are NdArrays."""
    both = isinstance(out, NdArray) and isinstance(result, NdArray)
    return out.copy_from(result) if both else result


@operation("ScatterAdd")
def scatter_add(x0: Variable, indices: Variable, x1: Variable, axis: int | None = None) -> Variable:
    """A copy of `x0` with `y[indices[i, j], j] += x1[i, j]`, and likewise for another `axis`.

    `indices` is no larger than `x1` on any axis, nor than `x0` on any but `axis`.
    """
    axis = as_axis(axis or 0, x0.ndim)
    if not x0.ndim == indices.ndim == x1.ndim or any(
        n > x1.shape[i] or (n > x0.shape[i] and i != axis) for i, n in enumerate(indices.shape)
    ):
        raise ValueError(
            f"indices of shape {indices.shape} do not fit x0 {x0.shape} and x1 {x1.shape} "
            f"along axis {axis}"
        )
    index = checked_index(indices, size=x0.shape[axis], what="scatter_add: index")
    return x0 + add_along(views.window(x1, *map(slice, indices.shape)), index, axis, x0.shape)


@operation("OneHot")
def one_hot(x: Variable, shape: Sequence[int]) -> Variable:
    """1 at each label, and 0 elsewhere: labels (*B, len(shape)) give (*B, *shape).

    A negative label counts from the end. With one axis of classes, labels may also be (*B).
    """
    sizes = as_shape(shape)
    if len(sizes) == 1 and x.shape[-1:] != (1,):
        x = views.reshape(x, (*x.shape, 1))
    if x.shape[-1:] != (len(sizes),):
        raise ValueError(f"x has shape {x.shape}, expected (..., {len(sizes)}) for shape {sizes}")
    labels = _checked_rows(views.transpose(x, (-1, *range(x.ndim - 1))), sizes, "one_hot")
    flat = views.reshape(flat_index(labels, sizes), (*x.shape[:-1], 1))
    return views.reshape(same_index(flat, positions((math.prod(sizes),), 0)), x.shape[:-1] + sizes)
