"""Finds large arrays of random numbers, which a backend may draw in a kernel of their own."""

from __future__ import annotations

import math
from typing import NamedTuple

from nnlayers.graph import views
from nnlayers.graph.elementwise import Arange, Elementwise
from nnlayers.ir.expression import Expr, Kind, argument, walk
from nnlayers.plan.ops import Graph, Op

_KEY, _DRAW, _INDEX = (argument(i, Kind.INT) for i in range(3))


class Draw(NamedTuple):
    """An op whose `formula` reads only random `bits`. Its first inputs are the key and the draw."""

    op: Op
    formula: Elementwise
    bits: Expr
    #: The index of the first element's bits. The others' follow in order.
    first: int


def large_draws(graph: Graph, extension: str, fewest: int) -> list[Draw]:
    """Those that `Draws` made for `extension`, with `fewest` elements or more."""
    draws = [x for op in graph.ops if op.extension == extension and (x := _as_draw(op, fewest))]
    producers = {y: op for op in graph.ops for y in op.outputs} if draws else {}

    def counts_in_order(draw: Draw) -> bool:
        source = producers.get(draw.op.inputs[2])
        while source and isinstance(source.function, views.Reshape):
            source = producers.get(source.inputs[0])
        return source is not None and isinstance(source.function, Arange)

    return list(filter(counts_in_order, draws))


def _as_draw(op: Op, fewest: int) -> Draw | None:
    function = op.function
    if not isinstance(function, Elementwise) or len(op.outputs) != 1:
        return None
    shape = op.outputs[0].shape
    if [x.shape for x in op.inputs] != [(), (), shape] or math.prod(shape) < fewest:
        return None
    nodes = walk(function.values, stop=lambda e: e.op == "philox")
    leaves = [e for e in nodes if e.op in ("philox", "argument")]
    if len(leaves) != 1 or leaves[0].op != "philox":
        return None
    (key, draw, index), first = leaves[0].args, 0
    if index.op == "add" and index.args[1].op == "constant":
        index, first = index.args[0], int(index.args[1].payload)
    is_plain = key is _KEY and draw is _DRAW and index is _INDEX
    return Draw(op, function, leaves[0], first) if is_plain else None
