"""Rewrites the readers of a max pooling's spread gradient to work from the pooled gradient.

A formula that is linear in that gradient, as every activation's backward is, keeps its zeros. So
it is applied to the pooled gradient and to its other operands' values at the chosen taps.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nnlayers.cpu.pooled import PooledInputGradCpu, from_pooled
from nnlayers.cpu.pooling import MaxPoolCpu, PickTapsCpu, SpreadToTapsCpu, SpreadToWindowsCpu
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.elementwise import Elementwise, copier
from nnlayers.graph.function import Function
from nnlayers.graph.keys import Key
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.views import Broadcast, Reshape
from nnlayers.ir.expression import Expr, argument, constant, is_constant, walk
from nnlayers.plan.ops import Graph, Op, Value


class _Sparse(NamedTuple):
    """A gradient that is `pooled` at the `taps` of the `pool`'s windows, and elsewhere zero."""

    pool: Windows
    pooled: Value
    taps: Value
    #: What the formulas make of zeros, if they might multiply them by inf or NaN.
    residue: Value | None = None


class _Dependence(enum.IntEnum):
    """How an expression depends on the gradient."""

    NONE = 0
    LINEAR = 1  # With finite factors.
    SCALED = 2  # Linear, with factors that come from arrays.
    OTHER = 3


def _dependence(result: Expr, gradients: Collection[int]) -> _Dependence:
    found: dict[Expr, _Dependence] = {}
    for e in walk([result]):
        dependent = [x for x in e.args if found[x]]
        others = [x for x in e.args if not found[x]]
        found[e] = max((found[x] for x in dependent), default=_Dependence.NONE)
        if e.op == "argument" and e.payload in gradients:
            found[e] = _Dependence.LINEAR
        elif not dependent or e.op == "neg":
            continue
        elif e.op in ("add", "sub") or (e.op == "where" and not found[e.args[0]]):
            if not all(found[x] or is_constant(x, 0) for x in e.args[-2:]):
                found[e] = _Dependence.OTHER
        elif others and (e.op == "mul" or (e.op == "div" and found[e.args[0]])):
            factor = others[0]
            known = factor.op in ("constant", "number") and 0 < abs(factor.payload) < 1e30
            found[e] = max(found[e], _Dependence.LINEAR if known else _Dependence.SCALED)
        else:
            found[e] = _Dependence.OTHER
    return found[result]


def skip_zeros(graph: Graph) -> Graph:
    """The rewritten graph. It still holds dead ops, which the caller removes."""
    if not any(isinstance(op.function, SpreadToTapsCpu) for op in graph.ops):
        return graph
    return replace(graph, ops=tuple(_Rewriter(graph).ops))


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.ops: list[Op] = []
        self._sparse: dict[Value, _Sparse] = {}
        self._made: dict[Any, Value] = {}
        self._maxima = {
            (op.inputs[0], op.outputs[1]): op.outputs[0]
            for op in graph.ops
            if isinstance(op.function, MaxPoolCpu)
        }
        #: Gradients that are known by their pooled form at no cost, or that a convolution reads so.
        self._worthwhile: set[Value] = set()
        for op in graph.ops:
            self._op = op
            self._follow()
            self.ops.append(op)
        # Only now is it known whether a sum has a convolution beside it.
        ops, self.ops = self.ops, []
        for op in ops:
            self._op = op
            if not self._rewrite():
                self.ops.append(op)

    def _follow(self) -> None:
        """Note whether the op's result is sparse, or its operand is worth reading as such."""
        op, function = self._op, self._op.function
        sparse = {i: self._sparse[x] for i, x in enumerate(op.inputs) if x in self._sparse}
        if isinstance(function, SpreadToTapsCpu):
            pool = function.windows
            inside = all(span <= n for span, n in zip(pool.spans, pool.input, strict=True))
            if inside and not any(pool.pad):
                self._sparse[op.outputs[0]] = _Sparse(pool, *op.inputs)
                self._worthwhile.add(op.outputs[0])
        elif isinstance(function, Elementwise):
            if sparse and len(op.outputs) == 1:
                self._follow_formula(function, sparse)
        else:
            for i, each in sparse.items():
                if from_pooled(each.pool, function, op.inputs[i].shape, i):
                    self._worthwhile.add(op.inputs[i])

    def _follow_formula(self, formula: Elementwise, sparse: dict[int, _Sparse]) -> None:
        inputs, (y,) = self._op.inputs, self._op.outputs
        position, first = next(iter(sparse.items()))
        dependence = _dependence(formula.values[0], sparse)
        alike = all(each.taps is first.taps for each in sparse.values())
        same = y.shape == inputs[position].shape
        same &= y.dtype == first.pooled.dtype == formula.context.dtype
        # Only these can pass through a pooling kernel unchanged.
        movable = all(
            x.dtype == y.dtype or x.dtype.itemsize == 1 or not _varies(x, y) for x in inputs
        )
        if not (_Dependence.NONE < dependence < _Dependence.OTHER and alike and same and movable):
            return
        picked = [
            sparse[i].pooled if i in sparse else self._pick(x, first) for i, x in enumerate(inputs)
        ]
        residue = None
        if dependence is _Dependence.SCALED or any(each.residue for each in sparse.values()):
            zero = self._emit(Elementwise([constant(0.0)], "Constant"))
            zeros = [sparse[i].residue or zero if i in sparse else x for i, x in enumerate(inputs)]
            residue = self._emit(Broadcast(y.shape), self._emit(formula, *zeros))
        self._sparse[y] = first._replace(pooled=self._emit(formula, *picked), residue=residue)

    def _pick(self, x: Value, at: _Sparse) -> Value:
        """The values of the operand `x` at the taps."""
        (y,) = self._op.outputs
        if not _varies(x, y):
            return x
        if (x, at.taps) in self._maxima:
            return self._maxima[x, at.taps]
        whole = self._emit(Broadcast(y.shape), self._cast(x, y))
        return self._cast(self._emit(_native(PickTapsCpu, at.pool), whole, at.taps), x)

    def _cast(self, x: Value, like: Value) -> Value:
        return x if x.dtype == like.dtype else self._emit(copier(x.dtype, like.dtype), x)

    def _rewrite(self) -> bool:
        """Emit what does the op's work from a pooled gradient, if anything can."""
        op = self._op
        for i, x in enumerate(op.inputs):
            if x not in self._worthwhile:
                continue
            pool, pooled, taps, residue = self._sparse[x]
            function: Function | None = op.function
            if not _sums_images(op.function, x.shape):
                function = from_pooled(pool, op.function, x.shape, i)
            if function is None:
                continue
            operands = (pooled,) if function is op.function else (pooled, taps)
            inputs = (*op.inputs[:i], *operands, *op.inputs[i + 1 :])
            (y,) = op.outputs
            partial = y if residue is None else Value(y.shape, y.dtype)
            self.ops.append(replace(op, function=function, inputs=inputs, outputs=(partial,)))
            if residue is not None:
                add = Elementwise([argument(0) + argument(1)], "Add2")
                self._emit(add, partial, self._reach(function, residue), outputs=(y,))
            return True
        return False

    def _reach(self, reader: Function, residue: Value) -> Value:
        """NaN in the elements of `reader`'s result that a NaN in `residue` enters, and else 0."""
        if isinstance(reader, Reduce):
            return self._emit(Reduce("sum", reader.axes), residue)
        if isinstance(reader, PooledInputGradCpu):
            pixels = self._emit(Reduce("sum", (1,)), residue)
            return self._emit(_native(SpreadToWindowsCpu, reader.windows), pixels)
        _, filters, *spatial = residue.shape
        sums = self._emit(Reduce("sum", (0, *range(2, len(residue.shape)))), residue)
        return self._emit(Reshape((filters, 1, *[1] * len(spatial))), sums)

    def _emit(self, call: Function, *inputs: Value, outputs: Sequence[Value] = ()) -> Value:
        op, key = self._op, Key(call)
        if outputs or (key, inputs) not in self._made:
            function = call._copy()
            function.context = op.function.context
            specs = function._definition.setup(
                function, tuple(Spec(x.shape, x.dtype) for x in inputs)
            )
            results = tuple(outputs) or tuple(Value(y.shape, y.dtype) for y in specs)
            self.ops.append(replace(op, function=function, inputs=inputs, outputs=results, key=key))
            self._made[key, inputs] = results[0]
        return self._made[key, inputs]


def _native(kind: Any, windows: Windows) -> Function:
    function: Function = kind._definition(windows)._copy(kind)
    return function


def _varies(x: Value, y: Value) -> bool:
    """Whether the operand `x` differs between the pixels of `y`."""
    return any(n > 1 for n in x.shape[2 - len(y.shape) :])


def _sums_images(function: Function, shape: Shape) -> bool:
    if not isinstance(function, Reduce) or function.op != "sum":
        return False
    return set(function.axes) >= {axis for axis in range(2, len(shape)) if shape[axis] > 1}
