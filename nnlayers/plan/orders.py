"""Which order of axes a generated function's result should have."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import Order, Spec, dense_strides, order_of
from nnlayers.graph.views import View
from nnlayers.ir.symbols import estimate, most
from nnlayers.plan.ops import Graph, Value
from nnlayers.plan.stage import Ref

#: An innermost axis is worth keeping there if it is at least this long.
_SHORTEST_RUN = 8


def prevailing_order(inputs: Sequence[Ref], ndim: int, by_rows: bool = False) -> Order | None:
    """The order of the largest input that spans every axis. C order wins a tie only `by_rows`."""
    if ndim < 2:
        return None
    whole = [ref for ref in inputs if len(ref.shape) == ndim and ref.size == math.prod(ref.shape)]
    orders = {ref: [axis for axis in order_of(ref.strides) if ref.shape[axis] > 1] for ref in whole}
    if all(order == sorted(order) for order in orders.values()):
        return tuple(range(ndim)) if whole else None
    largest = most(0, *(ref.size for ref in whole))
    if any(ref.size > largest for ref in inputs):
        return None
    whole = [ref for ref in whole if ref.size == largest]
    ref = max(whole, key=lambda ref: (orders[ref] == sorted(orders[ref])) == by_rows)
    longer = iter(orders[ref])  # Axes of size 1 say nothing, so they keep their places.
    return tuple(next(longer) if n > 1 else axis for axis, n in enumerate(ref.shape))


def commonest_order(pieces: Sequence[Ref]) -> Order | None:
    """The order in which most of the pieces' elements lie. On a tie, C order loses."""
    votes: Counter[Order] = Counter()
    for ref in pieces:
        if order := prevailing_order([ref], len(ref.shape)):
            votes[order] += ref.size
    return max(votes, key=lambda order: (votes[order], list(order) != sorted(order)), default=None)


def reduced_by_rows(graph: Graph) -> set[Value]:
    """The values that formulas connect to a reduction over their last axis alone."""
    rows = {
        op.inputs[0]
        for op in graph.ops
        if isinstance(op.function, Reduce) and op.function.axes == (len(op.inputs[0].shape) - 1,)
    }
    formulas = [op for op in graph.ops if isinstance(op.function, Elementwise)] if rows else []
    for op in (*reversed(formulas), *formulas):
        whole = [x for x in op.inputs + op.outputs if x.shape == op.outputs[0].shape]
        if not rows.isdisjoint(whole):
            rows.update(whole)
    return rows


def order_for_reshape(view: View, x: Spec) -> Order:
    """C order, but with the innermost axis still there if `view` can then do without a copy."""
    plain = tuple(range(x.ndim))
    inner = [
        axis for axis in plain if x.strides[axis] == 1 and estimate(x.shape[axis]) >= _SHORTEST_RUN
    ]
    order = (*(axis for axis in plain if axis not in inner), *inner)
    fits = view.restride(Spec(x.shape, x.dtype, dense_strides(x.shape, order))) is not None
    return order if fits else plain
