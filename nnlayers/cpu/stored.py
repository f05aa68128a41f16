"""Lets products and lookups read an array as it is stored, in place of a converted copy of it."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from nnlayers.cpu.matmul import MatMulCpu, multiplies_pairs
from nnlayers.cpu.rows import TakeRowsCpu
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.keys import Key
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.spec import is_float
from nnlayers.graph.views import Transpose, View
from nnlayers.ir.expression import argument
from nnlayers.plan.ops import Graph, Op, Value


def read_as_stored(graph: Graph) -> Graph:
    """The rewritten graph. It still holds the conversions, which the caller removes if dead."""
    rewriter = _Rewriter(graph)
    return replace(graph, ops=tuple(rewriter.ops)) if rewriter.changed else graph


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.ops: list[Op] = []
        self.changed = False
        #: The user's arrays and views of them.
        self._stored = set(graph.loads)
        #: For the conversion of such a value, or a view of that: the conversion, then the views.
        self._converted: dict[Value, tuple[Op, ...]] = {}
        #: For the conversion of any bfloat16 value, that value.
        self._bfloat16: dict[Value, Value] = {}
        for op in graph.ops:
            self._follow(op)
            if self._rewrite_product(op) or self._rewrite_lookup(op):
                self.changed = True
            else:
                self.ops.append(op)

    def _follow(self, op: Op) -> None:
        if len(op.inputs) != 1:
            return
        (x,) = op.inputs
        if isinstance(op.function, View):
            if x in self._stored:
                self._stored.add(op.outputs[0])
            elif x in self._converted:
                self._converted[op.outputs[0]] = (*self._converted[x], op)
        elif _converts_reals(op):
            if x in self._stored:
                self._converted[op.outputs[0]] = (op,)
            if x.dtype.name == "bfloat16":
                self._bfloat16[op.outputs[0]] = x

    def _rewrite_product(self, op: Op) -> bool:
        """The kernel widens its right operand, so a large one on the left changes sides."""
        if not isinstance(op.function, MatMulCpu) or op.outputs[0].dtype != np.float32:
            return False
        (a, b), (y,) = op.inputs, op.outputs
        if self._is_widened(a) and _size(a) > _size(b) + _size(y):
            operands = (self._swap(op, b), self._swap(op, self._unconverted(op, a)))
            self._swap(op, self._add(op, operands, _swapped(y)), y)
        elif self._is_widened(b):
            b = self._unconverted(op, b)
            pairs = a in self._bfloat16 and b.dtype.name == "bfloat16" and multiplies_pairs(a.shape)
            self._add(op, (self._bfloat16[a] if pairs else a, b), y)
        else:
            return False
        return True

    def _rewrite_lookup(self, op: Op) -> bool:
        """Converts the rows that are taken, if they are fewer than the table's."""
        if not isinstance(op.function, TakeRowsCpu) or op.inputs[0] not in self._converted:
            return False
        (table, index), (y,) = op.inputs, op.outputs
        if _size(y) >= _size(table):
            return False
        stored = self._unconverted(op, table)
        rows = self._add(op, (stored, index), Value(y.shape, stored.dtype))
        self._add(_beside(op, self._converted[table][0]), (rows,), y)
        return True

    def _is_widened(self, x: Value) -> bool:
        return x in self._converted and is_narrow(self._converted[x][0].inputs[0].dtype)

    def _unconverted(self, reader: Op, x: Value) -> Value:
        conversion, *views = self._converted[x]
        (stored,) = conversion.inputs
        for view in views:
            viewed = Value(view.outputs[0].shape, stored.dtype)
            stored = self._add(_beside(reader, view), (stored,), viewed)
        return stored

    def _swap(self, reader: Op, x: Value, y: Value | None = None) -> Value:
        last = len(x.shape) - 1
        transpose = Transpose([*range(last - 1), last, last - 1])
        key = Key(transpose)
        transpose.context = reader.function.context
        return self._add(replace(reader, function=transpose, key=key), (x,), y or _swapped(x))

    def _add(self, op: Op, inputs: tuple[Value, ...], y: Value) -> Value:
        self.ops.append(replace(op, function=op.function._copy(), inputs=inputs, outputs=(y,)))
        return y


def _converts_reals(op: Op) -> bool:
    function, (x,), y = op.function, op.inputs, op.outputs[0]
    if not isinstance(function, Elementwise) or op.extension != "cpu":
        return False
    plain = len(function.results) == 1 and function.results[0] is argument(0)
    return plain and is_float(x.dtype) and is_float(y.dtype) and x.shape == y.shape


def _beside(reader: Op, op: Op) -> Op:
    """`op`, in the phase and for the node of `reader`."""
    return replace(reader, function=op.function, extension=op.extension, key=op.key)


def _size(x: Value) -> int:
    return math.prod(x.shape)


def _swapped(x: Value) -> Value:
    return Value((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype)
