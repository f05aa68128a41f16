"""Selecting by value: masks, non-zero elements and distinct elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.functions.arrays.slicing import part
from nnlayers.functions.elementwise.arithmetic import choose
from nnlayers.functions.indexing.dynamic_shapes import FindIndices
from nnlayers.functions.indexing.gathering import stored_in, take_on_axis
from nnlayers.functions.indexing.rows import AddRows, take
from nnlayers.functions.indexing.sorting import ArgSort
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.elementwise import cast, full
from nnlayers.graph.formula import elementwise, formula
from nnlayers.graph.function import Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.registry import registered
from nnlayers.graph.spec import as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["bool_fill", "bool_gather", "bool_scatter", "nonzero", "unique"]


@formula("BoolFill")
def bool_fill(data: Expr, mask: Expr, value: float = 0) -> Expr:
    """`value` where `mask`, which broadcasts, is not 0, and else `data`."""
    return s.where(mask, value, data)


class NonZero(FindIndices):
    def find(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.argwhere(inputs[0]).T]


@registered("NonZero")
def nonzero(x: Variable) -> Variable:
    """The indices of the M elements that are not 0, as integers (x.ndim, M).

    The values of `x` at this call settle M. A later run that finds another M raises.
    """
    result: Variable = NonZero().fitted("nonzero", x)(x)
    return result


class _FlatNonZero(FindIndices):
    def find(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.flatnonzero(inputs[0])]


class BoolGather(Composite):
    def __init__(self, find: FindIndices) -> None:
        self._find = find

    def expand(self, inputs: Variables) -> Variables:
        x, mask = inputs
        if x.shape[: mask.ndim] != mask.shape:
            raise ValueError(
                f"bool_gather: mask of shape {mask.shape} must match the first axes of {x.shape}"
            )
        return (take(views.reshape(x, (mask.size, *x.shape[mask.ndim :])), self._find(mask)),)


@registered("BoolGather")
def bool_gather(input: Variable, mask: Variable) -> Variable:
    """`input[mask != 0]`: (*B, *D) and a mask (*B) with M non-zero elements give (M, *D).

    The values of `mask` at this call settle M. A later run that finds another M raises.
    """
    result: Variable = BoolGather(_FlatNonZero().fitted("bool_gather", mask))(input, mask)
    return result


@elementwise
def _is_set(mask: Expr) -> Int:
    return mask != 0


@elementwise
def _if_enough_rows(is_set: Int, count: Int, *, rows: int) -> Int:
    count = s.checked(count, 0, rows + 1, "bool_scatter: the mask's number of non-zero elements")
    return s.minimum(is_set, count)


@operation("BoolScatter")
def _bool_scatter(input: Variable, mask: Variable, output: Variable | None = None) -> Variable:
    shape = mask.shape + input.shape[1:]
    if input.ndim == 0 or (output is not None and output.shape != shape):
        raise ValueError(
            f"input must be (M, *D) and output (*B, *D) for a mask (*B), got {input.shape}, "
            f"{output and output.shape} and {mask.shape}"
        )
    rows, width = min(input.shape[0], mask.size), math.prod(input.shape[1:])
    is_set = _is_set(views.reshape(mask, (mask.size,)))
    places = part(ArgSort(descending=True)(is_set), 0, 0, rows)
    spread = AddRows(mask.size)(views.reshape(part(input, 0, 0, rows), (rows, width)), places)
    spread = cast(spread, bool) if input.dtype == bool else spread
    is_set = _if_enough_rows(is_set, reduce("sum", is_set, (0,)), rows=rows)
    base = full((), 0, spread.dtype) if output is None else views.reshape(output, spread.shape)
    return views.reshape(choose(views.reshape(is_set, (mask.size, 1)), spread, base), shape)


def bool_scatter(input: Any, mask: Any, output: Any = None) -> Any:
    """`y[mask != 0] = input`, in zeros or in a copy of `output`.

    (M, *D) and a mask (*B) with at most M non-zero elements give (*B, *D). An NdArray
    `output` is overwritten.
    """
    return stored_in(output, _bool_scatter(input, mask, output))


class _FindDistinct(FindIndices):
    """Each distinct slice's first position, each slice's number, and each number's count."""

    def __init__(self, axis: int | None, ascending: bool) -> None:
        self.axis, self.ascending = axis, ascending

    def find(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (x,) = inputs
        x = x.astype(np.float32) if x.dtype.kind == "V" else x  # bfloat16 cannot be a record.
        _, first, inverse, counts = np.unique(x, True, True, True, self.axis)
        if self.ascending:
            return first, inverse.ravel(), counts
        order = np.argsort(first)
        return first[order], np.argsort(order)[inverse.ravel()], counts[order]


class Unique(Composite):
    def __init__(self, find: _FindDistinct, wanted: tuple[bool, ...]) -> None:
        self._find = find
        self.flatten, self.axis, self.sorted = find.axis is None, find.axis or 0, find.ascending
        self.with_index, self.with_inverse, self.with_counts = wanted

    def expand(self, inputs: Variables) -> Variables:
        (x,) = inputs
        found = self._find(x)
        values = take_on_axis(
            views.reshape(x, (x.size,)) if self.flatten else x, found[0], self.axis
        )
        wanted = (self.with_index, self.with_inverse, self.with_counts)
        return (values, *(y for y, keep in zip(found, wanted, strict=True) if keep))


@registered("Unique")
def unique(
    x: Variable,
    flatten: bool = True,
    axis: int | None = None,
    sorted: bool = True,
    with_index: bool = False,
    with_inverse: bool = False,
    with_counts: bool = False,
) -> Any:
    """The M distinct elements of `x`, or without `flatten` its distinct slices along `axis`.

    They ascend, or without `sorted` keep the order in which they first occur. Optional results are
    their first positions (M,), each element's position among them, and their counts (M,). The
    values of `x` at this call settle M. A later run that finds another M raises.
    """
    along = None if flatten else as_axis(axis or 0, x.ndim, "unique: axis")
    find = _FindDistinct(along, bool(sorted)).fitted("unique", x)
    return Unique(find, (bool(with_index), bool(with_inverse), bool(with_counts)))(x)
