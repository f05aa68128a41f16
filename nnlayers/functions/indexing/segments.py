"""Reducing rows that are sent to trusted indices, by a sum or in other ways."""

from __future__ import annotations

import numpy as np

from nnlayers.functions.indexing.rows import AddRows, take
from nnlayers.functions.reductions.log_sums import shifted_exp, shifted_log
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Elementwise, cast, dtype_for, full, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import INDEX_DTYPE, Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.spec import Shape, Spec, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Int, Kind, argument
from nnlayers.ir.reducers import REDUCERS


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


def unwritten(op: str, shape: Shape, kind: Kind) -> Variable:
    """What the reduction `op` gives where it has no terms."""
    (identity,) = REDUCERS[op].start([kind])
    return full(shape, identity.payload, dtype_for(kind, CONTEXT.get()))


def reduce_rows(op: str, values: Variable, index: Variable, rows: int) -> Variable:
    """Reduces `values[i]` into `y[index[i]]`: (M, D) and (M,) give (`rows`, D).

    On a tie for a "max" or "min", the first term gets the gradient.
    """
    kind = Kind.FLOAT if is_float(values.dtype) or op == "logsumexp" else Kind.INT
    if values.size == 0:
        return unwritten(op, (rows, values.shape[1]), kind)
    if op == "sum":
        y: Variable = AddRows(rows)(values, index)
    elif op == "logsumexp":
        peak = views.detach(reduce_rows("max", values, index, rows))
        y = shifted_log(AddRows(rows)(shifted_exp(values, take(peak, index)), index), peak)
    else:
        wide = CONTEXT.get().wide_dtype if kind is Kind.FLOAT else INDEX_DTYPE
        winners = WinningRows(rows, op == "min")(cast(values, wide), index)
        places = _place_of_winner(winners, positions(winners.shape, 1), width=values.shape[1])
        (identity,), found = REDUCERS[op].start([kind]), argument(1, kind)
        extreme = Elementwise([s.where(argument(0, Kind.INT) < 0, identity, found)], "ExtremeRows")
        y = extreme(winners, take(views.reshape(values, (values.size,)), places))
    return y
