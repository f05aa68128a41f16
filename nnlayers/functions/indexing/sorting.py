"""Sorting, searching and keeping the largest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.functions.arrays.control import standing_in
from nnlayers.functions.arrays.slicing import part
from nnlayers.functions.indexing.gathering import add_along, take_along, take_at
from nnlayers.functions.reductions.reduction import ArgExtreme, as_rows
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full, positions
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
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import DType, Spec, as_axis, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int
from nnlayers.plan.fallback import FastReference

__all__ = ["searchsorted", "sort", "top_k_data", "top_k_grad"]


def key_dtype(dtype: DType) -> DType:
    """The type in which stored values are sorted. It holds each of them exactly."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize == 2 else dtype


class ArgSort(FastReference, Function):
    """The indices that sort the last axis. Equal values keep their order, and NaN is greatest."""

    roles = (Role.STORED,)

    def __init__(self, descending: bool = False) -> None:
        self.descending = descending

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[0].shape, INDEX_DTYPE),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        x, (order,) = inputs[0].astype(key_dtype(inputs[0].dtype), copy=False), outputs
        if self.descending:
            order[..., ::-1] = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)
        else:
            order[...] = np.argsort(x, stable=True)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (None,)


@operation("Sort")
def sort(
    x: Variable,
    axis: int = -1,
    reverse: bool = False,
    with_index: bool = False,
    only_index: bool = False,
) -> Any:
    """`x` ascending along `axis`, or descending with `reverse`, and optionally the indices.

    Equal values keep their order, and NaN is greater than any number.
    """
    axis, last = as_axis(axis, x.ndim), x.ndim - 1
    order = ArgSort(bool(reverse))(as_rows(x, (axis,)))
    index = views.transpose(order, [*range(axis), last, *range(axis, last)])
    if only_index:
        return index
    values = take_along(x, index, axis)
    return (values, index) if with_index else values


def _samples(x: Variable, k: int, base_axis: int) -> Variable:
    """`x` flattened from `base_axis` on."""
    base_axis = as_axis(base_axis, x.ndim, "base_axis")
    size = math.prod(x.shape[base_axis:])
    if not 0 < k <= size:
        raise ValueError(
            f"k must be from 1 to the {size} elements of a sample of {x.shape}, got {k}"
        )
    return views.reshape(x, (*x.shape[:base_axis], size))


def _top_indices(rows: Variable, k: int, by_magnitude: bool, largest: bool) -> Variable:
    keys = abs(rows) if by_magnitude else rows
    if k == 1 and largest:
        best: Variable = ArgExtreme("max")(keys)
        return best
    return part(ArgSort(largest)(keys), -1, 0, k)


def _only_at(rows: Variable, index: Variable) -> Variable:
    return add_along(take_along(rows, index), index, -1, rows.shape)


@operation("TopKData")
def top_k_data(
    x: Variable,
    k: int,
    abs: bool = False,
    reduce: bool = True,
    base_axis: int = 1,
    largest: bool = True,
    with_index: bool = False,
) -> Any:
    """The `k` largest values of each sample, in order, and optionally their flat indices.

    (*B, *D) gives (*B, k). `abs` compares magnitudes, and `largest=False` takes the smallest. Of
    equal values the first win. Without `reduce` the values stay in place and the others become 0,
    but the gradient passes straight through to all.
    """
    rows = _samples(x, k, base_axis)
    index = _top_indices(rows, int(k), abs, bool(largest))
    if reduce:
        y = take_along(rows, index)
    else:
        y = views.reshape(standing_in(_only_at(rows, index), rows), x.shape)
    return (y, index) if with_index else y


class _KeepTopGradients(Composite):
    def __init__(self, k: int, by_magnitude: bool) -> None:
        self.k, self.by_magnitude = k, by_magnitude

    def expand(self, inputs: Variables) -> Variables:
        return (views.Alias()(inputs[0]),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,) = grads
        return (_only_at(dy, _top_indices(dy, self.k, self.by_magnitude, largest=True)),)


@operation("TopKGrad")
def top_k_grad(x: Variable, k: int, abs: bool = False, base_axis: int = 1) -> Variable:
    """`x`, whose gradient keeps only the `k` largest elements of each sample from `base_axis` on.

    `abs` compares magnitudes.
    """
    return views.reshape(_KeepTopGradients(int(k), bool(abs))(_samples(x, k, base_axis)), x.shape)


@elementwise
def _probe(count: Int, step: Int, last: Int) -> Int:
    return s.minimum(count + step - 1, last)


@elementwise
def _advance(count: Int, probe: Int, goes_before: Int) -> Int:
    return s.where(goes_before, probe + 1, count)


@elementwise
def _before(element: Expr, value: Expr, *, right: bool) -> Int:
    if right:
        return (element <= value) | (value != value)
    return (element < value) | ((value != value) & (element == element))


@operation("SearchSorted")
def searchsorted(
    sorted_sequence: Variable, values: Variable, right: bool | None = None
) -> Variable:
    """For each value, how many elements of its sorted row are less, or with `right` not greater.

    Rows (*B, N) and values (*B, M) give integers (*B, M). One row (N,) serves values of any shape.
    """
    batch = sorted_sequence.shape[:-1]
    if sorted_sequence.ndim == 0 or (batch and values.shape[:-1] != batch):
        raise ValueError(
            f"sorted_sequence {sorted_sequence.shape} and values {values.shape} must differ only "
            "on their last axis"
        )
    length = sorted_sequence.shape[-1]
    rows = [positions(values.shape, axis) for axis in range(len(batch))]
    count, last = full(values.shape, 0, INDEX_DTYPE), full((), length - 1, INDEX_DTYPE)
    # A binary search, which finds the count bit by bit.
    for bit in reversed(range(length.bit_length())):
        probe = _probe(count, full((), 1 << bit, INDEX_DTYPE), last)
        with widened():
            element = take_at(sorted_sequence, [*rows, probe])
        count = _advance(count, probe, _before(element, values, right=bool(right)))
    return count
