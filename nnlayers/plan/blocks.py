"""Runs a large product and the softmax loss behind it in blocks of rows.

Each block's gradient is taken before the next block starts, so the logits are never all held, and
one kernel makes both the loss and their gradient. That needs the loss's own gradient beforehand, as
a sum or a mean gives it. Logits that anything else reads, or that are kept, stay whole.
"""

from __future__ import annotations

import enum
import functools
import math
from contextlib import nullcontext

from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import add, cast
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir.symbols import least
from nnlayers.plan.ops import Graph, Op, Phase, Value
from nnlayers.plan.rewrite import (
    Rewrite,
    called_again,
    is_formula,
    is_matrix_product,
    is_matrix_transpose,
)

#: With fewer rows or bytes, a block's products would leave part of a large GPU idle.
_FEWEST_ROWS, _FEWEST_BYTES = 4096, 128 << 20
_ROW_STEP = 128


class _Kind(enum.Enum):
    """How the blocks of a value make the whole."""

    WIDE = enum.auto()  # As large as the logits, with their rows. It is never put together.
    TRANSPOSED = enum.auto()  # The transpose of such a value.
    NARROW = enum.auto()  # One element for each row.
    STACKED = enum.auto()  # The rows of a product that leaves the blocks.
    SUMMED = enum.auto()  # A sum over the rows, which leaves the blocks.
    LATER = enum.auto()  # It needs all blocks.


_LARGE = (_Kind.WIDE, _Kind.TRANSPOSED)


def work_in_blocks(graph: Graph, native: bool) -> Graph:
    large = [op.outputs[0] for op in graph.ops if is_matrix_product(op) and _most_blocks(op) > 1]
    for logits in large:
        region = _Region(graph, logits)
        if (count := region.block_count()) > 1:
            graph = _Blocks(Rewrite(graph, native), region).build(count)
    return graph


def _most_blocks(product: Op) -> int:
    (y,) = product.outputs
    return least(y.shape[0] // _FEWEST_ROWS, _size(y) * y.dtype.itemsize // _FEWEST_BYTES)


def _size(x: Value) -> int:
    return math.prod(x.shape)


class _Region:
    """The ops that can work on some rows of `logits` at a time. It is empty if one cannot."""

    def __init__(self, graph: Graph, logits: Value) -> None:
        self.rows, self.columns = logits.shape
        self.ops: list[Op] = []
        self.kinds: dict[Value, _Kind] = {}
        for op in graph.ops:
            read = [self.kinds.get(x) for x in op.inputs]
            if logits not in op.outputs and not any(read):
                continue
            kind = self._kind_of(op, read) if any(read) else _Kind.WIDE
            self.kinds.update(dict.fromkeys(op.outputs, kind))
            if kind is not _Kind.LATER:
                self.ops.append(op)
            elif any(x in _LARGE for x in read):
                self.ops.clear()
                return
        if any(self.kinds.get(store.copy.inputs[0]) in _LARGE for store in graph.stores):
            self.ops.clear()

    def block_count(self) -> int:
        """Each block holds its own part of every sum, so more blocks do not always save memory."""
        results = [(op, self.kinds[op.outputs[0]]) for op in self.ops]
        if not any(isinstance(op.function, Reduce) and k is _Kind.NARROW for op, k in results):
            return 1
        summed = sum(_size(op.outputs[0]) for op, kind in results if kind is _Kind.SUMMED)
        return min(_most_blocks(self.ops[0]), math.isqrt(self.rows * self.columns // (summed or 1)))

    def rowwise_kind(self, x: Value) -> _Kind:
        if math.prod(x.shape[:-1]) != self.rows:
            return _Kind.LATER
        return {self.columns: _Kind.WIDE, 1: _Kind.NARROW}.get(x.shape[-1], _Kind.LATER)

    def _kind_of(self, op: Op, read: list[_Kind | None]) -> _Kind:
        function, y = op.function, op.outputs[0]
        if op.phase is Phase.UPDATE or not {*read} <= {None, _Kind.NARROW, *_LARGE}:
            return _Kind.LATER
        if is_matrix_product(op):
            if read == [_Kind.WIDE, None]:
                return _Kind.STACKED
            over_rows = read in ([None, _Kind.WIDE], [_Kind.TRANSPOSED, None])
            return _Kind.SUMMED if over_rows else _Kind.LATER
        if is_matrix_transpose(op) and read == [_Kind.WIDE]:
            return _Kind.TRANSPOSED
        if _Kind.TRANSPOSED in read:
            return _Kind.LATER
        if isinstance(function, Reduce) and read == [_Kind.WIDE]:
            if function.op == "sum" and _size(y) == y.shape[-1] == self.columns:
                return _Kind.SUMMED
            return _Kind.NARROW if self.rowwise_kind(y) is _Kind.NARROW else _Kind.LATER
        if isinstance(function, views.Reshape) and y.shape[-1:] != op.inputs[0].shape[-1:]:
            return _Kind.LATER
        is_view = isinstance(function, (views.Broadcast, views.Reshape))
        return self.rowwise_kind(y) if is_view or self.is_rowwise_formula(op) else _Kind.LATER

    def is_rowwise_formula(self, op: Op) -> bool:
        """Whether each operand has all the rows or one, and the result is of an ordinary type."""
        context, y = op.function.context, op.outputs[0]
        ordinary = not is_float(y.dtype) or y.dtype in (context.dtype, context.wide_dtype)
        heights = {math.prod(x.shape[:-1]) for x in op.inputs}
        return is_formula(op) and ordinary and heights <= {1, self.rows}


class _Blocks:
    def __init__(self, rewrite: Rewrite, region: _Region) -> None:
        self.rewrite, self.region = rewrite, region
        self.product = region.ops[0]
        #: The rows of the block that is being built, and its part of each value, as a matrix.
        self._rows = slice(0)
        self._parts: dict[Value, Variable] = {}

    def build(self, count: int) -> Graph:
        region, blocks = self.region, []
        step = -(-region.rows // (count * _ROW_STEP)) * _ROW_STEP
        for start in range(0, region.rows, step):
            self._rows, self._parts = slice(start, min(start + step, region.rows)), {}
            for op in region.ops:
                self._parts[op.outputs[0]] = self._on_block(op)
            blocks.append(self._parts)
        for op in region.ops:
            (y,) = op.outputs
            if region.kinds[y] not in _LARGE:
                self.rewrite.replace(y, self._whole(op, [block[y] for block in blocks]))
        return self.rewrite.result()

    def _on_block(self, op: Op) -> Variable:
        function, kind = op.function, self.region.kinds.get(op.outputs[0])
        y: Variable
        with self.rewrite.beside(self.product, like=op):
            if is_matrix_product(op):
                y = called_again(op)(*self._factors(op))
            elif isinstance(function, Reduce):
                axis = 0 if kind is _Kind.SUMMED else 1
                y = Reduce(function.op, (axis,))(self._part(op.inputs[0]))
            elif isinstance(function, (views.Reshape, views.Broadcast)):
                shape = (self._rows.stop - self._rows.start, op.outputs[0].shape[-1])
                y = views.broadcast(self._part(op.inputs[0]), shape)
            else:
                y = called_again(op)(*map(self._part, op.inputs))
        return y

    def _factors(self, product: Op) -> tuple[Variable, Variable]:
        (a, b), kinds = product.inputs, self.region.kinds
        if kinds[product.outputs[0]] is not _Kind.SUMMED:
            return self._part(a), self.rewrite.variable(b)
        if a in kinds:
            return self._part(a), self._part(b)
        return views.window(self.rewrite.variable(a), slice(None), self._rows), self._part(b)

    def _part(self, x: Value) -> Variable:
        """The block's rows of `x`, or its one row if that is broadcast."""
        if x in self._parts:
            return self._parts[x]
        op, region = self.rewrite.producers.get(x), self.region
        if op and region.rowwise_kind(x) is _Kind.WIDE and region.is_rowwise_formula(op):
            part = self._on_block(op)  # Such as the target, which is as large as the logits.
        else:
            height = math.prod(x.shape[:-1])
            part = views.reshape(self.rewrite.variable(x), (height, _size(x) // height))
            part = part if height == 1 else views.window(part, self._rows)
        return self._parts.setdefault(x, part)

    def _whole(self, op: Op, parts: list[Variable]) -> Variable:
        (y,) = op.outputs
        is_sum = self.region.kinds[y] is _Kind.SUMMED
        # A sum is left to the phase of its reader, with which it can fuse.
        with self.rewrite.beside(op if is_sum else self.product, like=op):
            with widened() if is_sum or y.dtype != op.function.context.dtype else nullcontext():
                whole = functools.reduce(add, parts) if is_sum else views.concatenate(parts, 0)
            return cast(views.reshape(whole, y.shape), y.dtype)
