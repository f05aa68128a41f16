"""Writes the gradients of an array's slices into one array, in place of adding padded copies."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from nnlayers.graph.elementwise import add, cast
from nnlayers.graph.spec import is_float
from nnlayers.graph.views import Assemble, Region
from nnlayers.ir.spans import span
from nnlayers.ir.symbols import least, most
from nnlayers.plan.ops import Graph, Op, Value
from nnlayers.plan.rewrite import Rewrite

#: A piece is tried in so many layers, which bounds the time that overlapping slices take.
_OPEN_LAYERS = 16


def join_slices(graph: Graph, native: bool) -> Graph:
    if sum(map(_pads_with_zeros, graph.ops)) < 2:
        return graph
    rewrite = Rewrite(graph, native)
    for last, terms in rewrite.sums():
        layers, others = _layered(rewrite, last, terms)
        if len(layers) + len(others) == len(terms):
            continue
        (y,) = last.outputs
        with rewrite.beside(last):
            wholes = [
                Assemble(y.shape, layer.regions)(*map(rewrite.variable, layer.pieces))
                for layer in layers
            ]
            total = functools.reduce(add, [*wholes, *map(rewrite.variable, others)])
            rewrite.replace(y, cast(total, y.dtype))
    return rewrite.result()


def _pads_with_zeros(op: Op) -> bool:
    function = op.function
    if not isinstance(function, Assemble) or function.fill or function.order:
        return False
    return 0 < sum(math.prod(x.shape) for x in op.inputs) < math.prod(function.shape)


class _Layer:
    """Pieces that do not overlap."""

    def __init__(self) -> None:
        self.pieces: list[Value] = []
        self.regions: list[Region] = []
        #: Slices are mostly taken in order, so that one look at this box settles an overlap.
        self._box: Region | None = None

    def has_room(self, region: Region) -> bool:
        if self._box is None or _are_apart(region, self._box):
            return True
        return all(_are_apart(region, taken) for taken in reversed(self.regions))

    def add(self, piece: Value, region: Region) -> None:
        self.pieces.append(piece)
        self.regions.append(region)
        self._box = tuple(map(_hull, region, self._box or region))


def _layered(
    rewrite: Rewrite, last: Op, terms: Sequence[Value]
) -> tuple[list[_Layer], list[Value]]:
    """The pieces of the terms that are padded with zeros, in few layers, and the other terms."""
    layers: list[_Layer] = []
    others = []
    for term in terms:
        op = rewrite.producers.get(term)
        fits = is_float(term.dtype) and np.can_cast(term.dtype, last.outputs[0].dtype)
        if not (op and _pads_with_zeros(op) and rewrite.only_reader(term) and fits):
            others.append(term)
            continue
        assert isinstance(op.function, Assemble)
        pieces = {r: x for r, x in zip(op.function.regions, op.inputs, strict=True) if all(r)}
        layer = next((x for x in layers[-_OPEN_LAYERS:] if all(map(x.has_room, pieces))), None)
        if layer is None:
            layers.append(layer := _Layer())
        for region, piece in pieces.items():
            layer.add(piece, region)
    return layers, others


def _hull(a: range, b: range) -> range:
    ends = a[0], a[-1], b[0], b[-1]
    return span(least(*ends), most(*ends) + 1)


def _are_apart(a: Region, b: Region) -> bool:
    """True only if they share no element: on some axis they lie apart, or interleave."""
    return any(
        most(r[0], r[-1]) < least(s[0], s[-1])
        or most(s[0], s[-1]) < least(r[0], r[-1])
        or (r.start - s.start) % math.gcd(r.step, s.step)
        for r, s in zip(a, b, strict=True)
    )
