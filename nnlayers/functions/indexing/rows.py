"""Taking rows by index and adding rows at indices: the Functions behind all indexing.

They trust their indices, so pass users' through `scalar.checked` first.
"""

from __future__ import annotations

import math

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Elementwise, cast, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import INDEX_DTYPE, Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import sum_dtype
from nnlayers.graph.spec import Spec, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Int, Kind, argument, kind_of
from nnlayers.ir.reducers import REDUCERS
from nnlayers.plan.choose import ZeroOnEmpty

__all__ = ["embed"]


class TakeRows(Function):
    """`y[i] = table[index[i]]`: (R, D) and (M,) give (M, D). An integer table stays exact."""

    roles = (Role.DATA, Role.INDEX)

    def setup(self, inputs: Specs) -> Specs:
        table, index = inputs
        if table.shape[0] == 0 and index.size:
            raise ValueError("cannot index an axis of size 0")
        return (Spec((index.size, table.shape[1]), table.dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        np.take(inputs[0], inputs[1], axis=0, out=outputs[0], mode="clip")

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        table, index = inputs
        return AddRows(table.shape[0])(grads[0], index), None


class AddRows(ZeroOnEmpty, Function):
    """`y[index[i]] += values[i]`, from zeros: (M, D) and (M,) give (`rows`, D)."""

    roles = (Role.DATA, Role.INDEX)

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def setup(self, inputs: Specs) -> Specs:
        values, _ = inputs
        return (Spec((self.rows, values.shape[1]), sum_dtype(values.dtype, self.context)),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (values, index), (y,) = inputs, outputs
        y[...] = 0
        np.add.at(y, index, values.astype(y.dtype, copy=False))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return TakeRows()(grads[0], inputs[1]), None


class WinningRows(Function):
    """For each element of `y[index[i]] max= values[i]`, the first `i` that attains it, or -1.

    With `least` it is for the minimum. NaN beats all. The values have 32 bits or 64.
    """

    roles = (Role.STORED, Role.INDEX)

    def __init__(self, rows: int, least: bool) -> None:
        self.rows, self.least = rows, least

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((self.rows, inputs[0].shape[1]), INDEX_DTYPE),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (values, index), (winners,), count = inputs, outputs, len(inputs[1])
        best = np.empty(winners.shape, values.dtype)
        best[index] = values
        with np.errstate(invalid="ignore"):
            (np.minimum if self.least else np.maximum).at(best, index, values)
        attains = (values == best[index]) | (values != values)
        winners[...] = count
        np.minimum.at(winners, index, np.where(attains, np.arange(count)[:, None], count))
        winners[winners == count] = -1

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return None, None


@elementwise
def _place_of_winner(winner: Int, column: Int, *, width: int) -> Int:
    return s.maximum(winner, 0) * width + column


def extreme_rows(op: str, values: Variable, index: Variable, rows: int) -> Variable:
    """As AddRows, but the "max" or "min". On a tie, the first term gets the gradient."""
    wide = CONTEXT.get().wide_dtype if is_float(values.dtype) else INDEX_DTYPE
    winners = WinningRows(rows, op == "min")(cast(values, wide), index)
    places = _place_of_winner(winners, positions(winners.shape, 1), width=values.shape[1])
    kind = kind_of(wide)
    extreme = s.where(argument(0, Kind.INT) < 0, REDUCERS[op].start([kind])[0], argument(1, kind))
    found = take(views.reshape(values, (values.size,)), places)
    y: Variable = Elementwise([extreme], "ExtremeRows")(winners, found)
    return y


@elementwise
def checked_index(index: Int, *, size: int, what: str, wraps: bool = False) -> Int:
    """`index`, which must lie in [0, size), or with `wraps` may count from the end."""
    index = s.checked(index, -size if wraps else 0, size, what)
    return s.where(index < 0, index + size, index) if wraps else index


def take(table: Variable, index: Variable) -> Variable:
    """`table[index]` on the first axis, for trusted indices of any shape."""
    rows = views.reshape(table, (table.shape[0], math.prod(table.shape[1:])))
    taken = TakeRows()(rows, views.reshape(index, (index.size,)))
    return views.reshape(taken, index.shape + table.shape[1:])


@operation("Embed")
def embed(x0: Variable, w: Variable) -> Variable:
    """`w[x0]`: indices (*I) into a table (R, *F) give (*I, *F)."""
    if w.ndim == 0:
        raise ValueError("w needs an axis to index, got shape ()")
    return take(w, checked_index(x0, size=w.shape[0], what="embed: index"))
