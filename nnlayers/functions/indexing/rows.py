"""Taking rows by index and adding rows at indices: the two Functions behind all indexing.

Both trust their indices, so pass users' through `scalar.checked` first.
"""

from __future__ import annotations

import math

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import sum_dtype
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Int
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
