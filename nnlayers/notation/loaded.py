"""Subscripts that are elements of other arrays. Reads become gathers, and writes scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from nnlayers.functions.indexing.rows import checked_index, take
from nnlayers.functions.indexing.segments import reduce_rows
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.formula import elementwise
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import (
    Expr,
    FormulaError,
    Int,
    Kind,
    argument,
    constant,
    kind_of,
    substitute,
    walk,
    wrap,
)
from nnlayers.ir.printing import show
from nnlayers.ir.reducers import REDUCERS
from nnlayers.notation.sizing import Sizing
from nnlayers.notation.statement import (
    Bound,
    Statement,
    element,
    index,
    is_loaded,
    nodes,
    tidy,
)

if TYPE_CHECKING:
    from nnlayers.notation.interpreter import Interpreter


@elementwise
def _position_or_outside(position: Int, *, size: int) -> Int:
    return s.where((position >= 0) & (position < size), position, -1)


@elementwise
def _row(outer: Int, inner: Int, *, size: int) -> Int:
    return s.where((outer < 0) | (inner < 0), -1, outer * size + inner)


@elementwise
def _inside(row: Int) -> Int:
    return s.maximum(row, 0)


class LoadedSubscripts:
    """Rewrites one sized statement. The arrays that it makes are named by their text."""

    def __init__(self, interpreter: Interpreter, sized: Sizing) -> None:
        self._interpreter, self._sized, self._bounds = interpreter, sized, dict(sized.bounds)

    def gathered(self) -> Sizing:
        """The statement with an affine read in place of each loaded one."""
        statement, conditions = self._sized.statement, list[Expr]()
        replacements = {
            e: self._searched(e, conditions) if e.payload == statement.array else self._taken(e)
            for e in _outermost_elements(statement.value)
            if any(map(is_loaded, e.args))
        }
        if not replacements:
            return self._sized
        (value,) = substitute([statement.value], replacements)
        for condition in conditions:
            (nothing,) = REDUCERS[statement.reduction].start([self._kind_of(value)])
            value = s.where(condition, value, nothing)
        affine = replace(statement, value=value, reads=tuple(_outermost_elements(value)))
        return self._interpreter.sizing(affine, self._bounds)

    def scattered(self, sized: Sizing) -> Variable:
        """The result of the statement, as `gathered` returned it."""
        statement, shape = sized.statement, sized.shape
        target, (whole, indices) = statement.target, self._split(statement.target)
        sized.check_inside(target, whole)
        at = [*self._from_zero(indices), *(target.args[axis] for axis in whole)]
        sizes = (*(None for _ in indices), *(constant(shape[axis]) for axis in whole))
        terms = replace(statement, target=element(show(target), at), shape=sizes, accumulates=False)
        values = self._interpreter.result(terms, self._bounds)
        picked = [axis for axis in range(len(shape)) if axis not in whole]
        row = self._rows(target, picked, indices, shape, padded=False)
        rows, width = (math.prod(shape[axis] for axis in axes) for axes in (picked, whole))
        values, row = views.reshape(values, (row.size, width)), views.reshape(row, (row.size,))
        order = picked + whole
        y = reduce_rows(statement.reduction, values, row, rows)
        y = views.reshape(y, [shape[axis] for axis in order])
        return views.transpose(y, [order.index(axis) for axis in range(len(shape))])

    def _kind_of(self, value: Expr) -> Kind:
        """The kind of a recurrence's `value`, which its start and its operands decide."""
        statement, arrays = self._sized.statement, self._interpreter.arrays

        def leaf(e: Expr) -> Expr:
            exists = e.payload != statement.array or (statement.accumulates and e.payload in arrays)
            stored = kind_of(arrays[e.payload].dtype) if exists else Kind.INT
            outside = wrap(self._sized.padding(e.payload) or 0).kind
            return argument(0, stored if exists else max(stored, outside))

        (typed,) = substitute([value], {e: leaf(e) for e in _outermost_elements(value)})
        return Kind.FLOAT if statement.reduction == "logsumexp" else max(typed.kind, Kind.INT)

    def _split(self, e: Expr) -> tuple[list[int], list[Expr]]:
        """The axes of `e` that move as whole rows, and the indices on which the others depend."""
        picking = set(nodes("index", [at for at in e.args if at.op != "index"]))
        whole = [a for a, at in enumerate(e.args) if at.op == "index" and at not in picking]
        return whole, [i for i in self._bounds if i in picking]

    def _from_zero(self, indices: Sequence[Expr]) -> list[Expr]:
        return [tidy(i - self._bounds[i].start) for i in indices]

    def _keep(
        self, name: str, array: Variable, at: Sequence[Expr], padding: float | None = None
    ) -> Expr:
        self._interpreter.define(name, array, padding)
        return element(name, at)

    def _taken(self, e: Expr) -> Expr:
        x, padding = self._interpreter.arrays[e.payload], self._sized.padding(e.payload)
        whole, indices = self._split(e)
        self._sized.check_inside(e, whole)
        picked = [axis for axis in range(x.ndim) if axis not in whole]
        row = self._rows(e, picked, indices, x.shape, padding is not None)
        sizes = [math.prod(x.shape[axis] for axis in picked), *(x.shape[axis] for axis in whole)]
        if row.size and not sizes[0]:
            if padding is None:
                raise FormulaError(f"{show(e)} has nothing to read: {e.payload} is {x.shape}")
            return constant(padding)
        table = views.reshape(views.transpose(x, picked + whole), sizes)
        # As an affine read does, it gives the element as it is stored.
        with nullcontext() if is_narrow(x.dtype) else widened():
            taken = take(table, row if padding is None else _inside(row))
        at = self._from_zero(indices)
        value = self._keep(show(e), taken, [*at, *(e.args[axis] for axis in whole)], padding)
        if padding is None:
            return value
        return s.where(self._keep(f"the row of {show(e)}", row, at) >= 0, value, padding)

    def _searched(self, e: Expr, conditions: list[Expr]) -> Expr:
        """A recurrence's own elements cannot be gathered beforehand, so a new index seeks each."""
        at, shape, padded = list(e.args), self._sized.shape, self._sized.padding(e.payload)
        for axis, subscript in enumerate(e.args):
            if is_loaded(subscript):
                indices = [i for i in self._bounds if i in set(nodes("index", [subscript]))]
                position = self._rows(e, [axis], indices, shape, padded is not None)
                name = f"axis {axis} of {show(e)}"
                at[axis] = index(name)
                conditions.append(at[axis] == self._keep(name, position, self._from_zero(indices)))
                self._bounds[at[axis]] = Bound(
                    constant(-(padded is not None)), constant(shape[axis])
                )
        return element(e.payload, at)

    def _rows(
        self, e: Expr, axes: Sequence[int], indices: list[Expr], shape: Sequence[int], padded: bool
    ) -> Variable:
        """For each value of `indices`, where `e` lies in `axes` taken as one, or -1 if `padded`."""
        row: Variable | None = None
        for axis in axes:
            subscript, name = e.args[axis], f"position {axis} of {show(e)}"
            reads = tuple(_outermost_elements(subscript))
            target = element(name, self._from_zero(indices))
            statement = Statement(target, subscript, "sum", False, reads)
            with widened():
                at = self._interpreter.result(statement, {i: self._bounds[i] for i in indices})
            if padded:
                at = _position_or_outside(at, size=shape[axis])
            else:
                at = checked_index(at, size=shape[axis], what=f"{show(e)}: axis {axis}'s subscript")
            row = at if row is None else _row(row, at, size=shape[axis])
        assert row is not None
        return row


def _outermost_elements(value: Expr) -> list[Expr]:
    return [e for e in walk([value], stop=lambda e: e.op == "element") if e.op == "element"]
