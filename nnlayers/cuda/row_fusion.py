"""Fuses gathers of rows, the formulas on them, and the sums or scatters that those end in.

Message passing then stores no message, and a sum of embeddings no embedding.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from nnlayers.cuda.kernel import WARP
from nnlayers.cuda.row_sums import SumRows
from nnlayers.functions.indexing.rows import AddRows, TakeRows
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import Shape, Spec, dense_strides, is_float
from nnlayers.graph.views import Reshape, View, broadcast_strides
from nnlayers.ir.affine import Affine, address
from nnlayers.ir.expression import (
    Expr,
    Kind,
    argument,
    arguments_of,
    convert,
    kind_of,
    substitute,
)
from nnlayers.ir.row_sum import Place, Row, RowSum
from nnlayers.plan.ops import Graph, Op, Value
from nnlayers.plan.rewrite import Rewrite, is_formula

#: How many views and formulas may lie between a gather and its sum.
_DEEPEST = 16
#: The most terms that one thread adds up: with `_MANY_OUTPUTS`, and with fewer.
_MOST_TERMS, _FEW_TERMS = 4096, 128
#: So many outputs keep the GPU busy however long each takes.
_MANY_OUTPUTS = 1 << 16


def fuse_rows(graph: Graph) -> Graph:
    moves = [op for op in graph.ops if isinstance(op.function, (TakeRows, AddRows))]
    moves = [op for op in moves if op.extension == "cuda" and is_float(op.outputs[0].dtype)]
    if not moves:
        return graph
    rewrite = Rewrite(graph, native=True)
    # A gather that something else reads is stored anyway, and then fuses with its other readers.
    ends = {
        op: sums
        for op in moves
        if isinstance(op.function, TakeRows) and (sums := _ends_of(rewrite, op.outputs[0]))
    }
    for op in dict.fromkeys([*(op for sums in ends.values() for op in sums), *moves]):
        if _is_sum(op) and op.inputs[0] in rewrite.producers:
            terms = _Terms(rewrite, op, ends)
            if (total := terms.total()) is not None:
                with rewrite.beside(op):
                    call = SumRows(total, op.outputs[0].shape)
                    rewrite.replace(op.outputs[0], call(*map(rewrite.variable, terms.inputs)))
    return rewrite.result()


def _is_sum(op: Op) -> bool:
    function = op.function
    if isinstance(function, AddRows):  # The order of atomic additions varies.
        adds = not function.context.deterministic
    else:
        adds = isinstance(function, Reduce) and function.op == "sum"
    return adds and op.extension == "cuda" and op.outputs[0].dtype == function.context.wide_dtype


def _ends_of(rewrite: Rewrite, x: Value, depth: int = 0) -> list[Op]:
    """The sums that `x` reaches through views and formulas, or none if it goes elsewhere too."""
    ends = []
    for op in dict.fromkeys(rewrite.readers[x]):
        if _is_sum(op):
            ends.append(op)
            continue
        passes = isinstance(op.function, View) or (
            is_formula(op) and rewrite.only_reader(op.outputs[0])
        )
        later = _ends_of(rewrite, op.outputs[0], depth + 1) if passes and depth < _DEEPEST else []
        if not later:
            return []
        ends += later
    return ends


class _Terms:
    """What the sum `op` adds up, in terms of `inputs`. It computes the `gathers` for itself."""

    def __init__(self, rewrite: Rewrite, op: Op, gathers: Collection[Op]) -> None:
        self.rewrite, self.op, self.gathers = rewrite, op, gathers
        x = op.inputs[0]
        # A scatter's rows may be several axes taken as one, which the formula has apart.
        while isinstance(op.function, AddRows) and self._is_reshaped(x):
            x = rewrite.producers[x].inputs[0]
        self.extents = x.shape
        self.inputs: list[Value] = []
        self._loads: list[tuple[int, Place]] = []
        self._at = [Affine.variable(v) if n > 1 else Affine() for v, n in enumerate(x.shape)]
        self._flat = address(self._at, dense_strides(x.shape))
        self._value = self._expression(op.inputs[0], self._flat, True, 0)

    def _is_reshaped(self, x: Value) -> bool:
        op = self.rewrite.producers.get(x)
        return op is not None and isinstance(op.function, Reshape) and len(op.inputs[0].shape) > 2

    def total(self) -> RowSum | None:
        """None if it cannot run as one kernel, or would gain nothing."""
        size, (y,) = math.prod(self.extents), self.op.outputs
        has_gather = any(place.row for _, place in self._loads)
        expands = all(2 * math.prod(x.shape) <= size for x in self.inputs)
        if not size or not (has_gather or expands):
            return None
        if isinstance(self.op.function, AddRows):
            target = self._in_row(self.op.inputs[0], self._flat, self.op.inputs[1])
        elif has_gather:
            target = Place(_broadcast(self._at, y))
        else:
            return None
        if target is None:
            return None
        in_rows = [x for x in (target, *(place for _, place in self._loads)) if x.row]
        columns = [v for v, step in in_rows[0].at.terms if step == 1]
        if not columns or any(x.row and x.row.at.coefficient(columns[0]) for x in in_rows):
            return None
        value = convert(self._value, Kind.FLOAT)
        total = RowSum(self.extents, columns[0], tuple(self._loads), value, target)
        terms = total.count(total.summed) // (WARP if total.column in total.summed else 1)
        is_spread = size // total.count(total.summed) >= _MANY_OUTPUTS
        return total if terms <= (_MOST_TERMS if is_spread else _FEW_TERMS) else None

    def _expression(self, x: Value, flat: Affine, is_private: bool, depth: int) -> Expr:
        """The element of `x` at `flat`. With `is_private`, only this sum needs what reads `x`."""
        op, at = self.rewrite.producers.get(x), _subscripts(flat, x.shape, self.extents)
        is_private = is_private and self.rewrite.only_reader(x) is not None
        if op in self.gathers and op and (place := self._in_row(x, flat, op.inputs[1])):
            return self._load(op.inputs[0], place)
        if op is None or at is None or depth > _DEEPEST:
            return self._load(x, Place(flat))
        function = op.function
        if isinstance(function, View):
            (source,) = op.inputs
            layout = function.restride(Spec(source.shape, source.dtype))
            assert layout is not None, "any view of a dense array has strides"
            strides, offset = layout
            return self._expression(source, address(at, strides) + offset, is_private, depth + 1)
        if isinstance(function, Elementwise) and is_private and self._can_compute(op, function):
            operands = {}
            for e in arguments_of(function.values):
                source = op.inputs[e.payload]
                operands[e] = self._expression(source, _broadcast(at, source), True, depth + 1)
            return substitute(function.values, operands)[0]
        return self._load(x, Place(flat))

    def _can_compute(self, op: Op, function: Elementwise) -> bool:
        """Whether a formula gives one real for each term, in this sum's arithmetic."""
        (y, *others), context = op.outputs, self.op.function.context
        is_real = is_float(y.dtype) and function.real == context.wide_dtype
        same_place = function.context.memory is context.memory
        return (
            is_real and same_place and not others and math.prod(y.shape) == math.prod(self.extents)
        )

    def _in_row(self, rows: Value, flat: Affine, index: Value) -> Place | None:
        at = _subscripts(flat, rows.shape, self.extents)
        return None if at is None else Place(at[1], Row(self._input(index), at[0], rows.shape[1]))

    def _input(self, x: Value) -> int:
        if x not in self.inputs:
            self.inputs.append(x)
        return self.inputs.index(x)

    def _load(self, x: Value, place: Place) -> Expr:
        load = self._input(x), place
        if load not in self._loads:
            self._loads.append(load)
        return argument(self._loads.index(load), kind_of(x.dtype))


def _broadcast(at: Sequence[Affine], x: Value) -> Affine:
    """Which element of `x` broadcasts to the subscripts `at`."""
    return address(at, broadcast_strides(x.shape, dense_strides(x.shape), len(at)))


def _subscripts(flat: Affine, shape: Shape, extents: Sequence[int]) -> list[Affine] | None:
    """The subscripts of the element `flat` in C order, if they are affine."""
    at, rest = [], flat
    for n, stride in zip(shape, dense_strides(shape), strict=True):
        own = Affine.of(((v, c // stride) for v, c in rest.terms if c % stride == 0))
        at.append(own + rest.offset // stride)
        rest -= at[-1] * stride
        low, high = at[-1].span(extents)
        if low < 0 or high >= n:
            return None
    return at
