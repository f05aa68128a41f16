"""Subscripts that are elements of other arrays. Reads become gathers, and writes scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nnlayers.functions.indexing.rows import AddRows, checked_index, extreme_rows, take
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int, constant, substitute, walk
from nnlayers.ir.printing import show
from nnlayers.ir.reducers import REDUCERS
from nnlayers.notation.sizing import Sizing
from nnlayers.notation.statement import (
    Bound,
    Bounds,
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
        self._interpreter, self._sized = interpreter, sized
        self._statement, self._bounds = sized.statement, dict(sized.bounds)
        self.in_reads = any(any(map(is_loaded, e.args)) for e in self._statement.reads)
        self.in_target = any(map(is_loaded, self._statement.target.args))

    def gathered(self) -> tuple[Statement, Bounds]:
        """The statement with an affine read in place of each loaded one."""
        statement, replacements, conditions = self._statement, {}, list[Expr]()
        for e in _outermost_elements(statement.value):
            if any(map(is_loaded, e.args)):
                own = e.payload == statement.array
                replacements[e] = self._searched(e, conditions) if own else self._taken(e)
        (value,) = substitute([statement.value], replacements)
        for condition in conditions:
            value = s.where(condition, value, REDUCERS[statement.reduction].identity[0])
        reads = tuple(_outermost_elements(value))
        return replace(statement, value=value, reads=reads), self._bounds

    def scattered(self) -> Variable:
        """The result of the statement, whose reads are affine."""
        statement, shape = self._statement, self._sized.shape
        target, whole, indices = statement.target, *self._split(statement.target)
        at = [*self._from_zero(indices), *(target.args[axis] for axis in whole)]
        sizes = [*(None for _ in indices), *(constant(shape[axis]) for axis in whole)]
        terms = replace(statement, target=element(show(target), at), shape=tuple(sizes))
        values = self._interpreter.result(replace(terms, accumulates=False), self._bounds)
        picked = [axis for axis in range(len(shape)) if axis not in whole]
        row = self._rows(target, picked, indices, shape, padded=False)
        rows, width = (math.prod(shape[axis] for axis in axes) for axes in (picked, whole))
        if not row.size * width:
            return full(shape, REDUCERS[statement.reduction].identity[0])
        flat = views.reshape(values, (row.size, width)), views.reshape(row, (row.size,))
        if statement.reduction == "sum":
            y = AddRows(rows)(*flat)
        else:
            y = extreme_rows(statement.reduction, *flat, rows)
        order = picked + whole
        y = views.reshape(y, [shape[axis] for axis in order])
        return views.transpose(y, [order.index(axis) for axis in range(len(shape))])

    def _split(self, e: Expr) -> tuple[list[int], list[Expr]]:
        """The axes of `e` that move as whole rows, and the indices on which the others depend."""
        picking = set(nodes("index", [at for at in e.args if at.op != "index"]))
        whole = [a for a, at in enumerate(e.args) if at.op == "index" and at not in picking]
        return whole, [i for i in self._bounds if i in picking]

    def _from_zero(self, indices: Sequence[Expr]) -> list[Expr]:
        return [tidy(i - self._bounds[i].start) for i in indices]

    def _keep(self, name: str, array: Variable, at: Sequence[Expr]) -> Expr:
        self._interpreter.arrays[name] = array
        return element(name, at)

    def _taken(self, e: Expr) -> Expr:
        x, padding = self._interpreter.arrays[e.payload], self._sized.padding(e.payload)
        whole, indices = self._split(e)
        picked = [axis for axis in range(x.ndim) if axis not in whole]
        row = self._rows(e, picked, indices, x.shape, padding is not None)
        if padding is not None and x.size == 0:
            return constant(padding)
        sizes = [math.prod(x.shape[axis] for axis in picked), *(x.shape[axis] for axis in whole)]
        table = views.reshape(views.transpose(x, picked + whole), sizes)
        taken, at = take(table, row if padding is None else _inside(row)), self._from_zero(indices)
        self._sized.check_inside(e, whole)
        value = self._keep(show(e), taken, [*at, *(e.args[axis] for axis in whole)])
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
