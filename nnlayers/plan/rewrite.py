"""Rewrite: lets a pass replace some ops by others, which it builds as a layer would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.function import BUILDER, Function
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Transpose, transpose
from nnlayers.ir.expression import argument
from nnlayers.plan.choose import Chooser
from nnlayers.plan.ops import Graph, Op, Product, Store, Value
from nnlayers.plan.simplify import remove_dead

_SUM = argument(0) + argument(1)


class Rewrite:
    """`producers` and `readers` describe the graph as it was given."""

    def __init__(self, graph: Graph, native: bool) -> None:
        self.graph = graph
        self.producers = {y: op for op in graph.ops for y in op.outputs}
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        for op in (*graph.ops, *(store.copy for store in graph.stores)):
            for x in op.inputs:
                self.readers[x].append(op)
        self._chooser = Chooser(native, _refuse_constant)
        self._inserted: dict[Op, list[Op]] = defaultdict(list)
        self._replaced: dict[Value, Value] = {}
        self._rereads: dict[tuple[Op, Value], Value] = {}
        self._copies: dict[Value, Op] = {}

    @contextmanager
    def beside(self, op: Op, like: Op | None = None) -> Iterator[None]:
        """Functions that are called inside become ops just before `op`.

        They have the context and origin of `like`, by default of `op` too.
        """
        chooser, like = self._chooser, like or op
        chooser.phase, chooser.origin = op.phase, like.origin
        chooser.primal, chooser.recompute = like.primal, like.recompute
        with BUILDER.scope(chooser), CONTEXT.scope(like.function.context):
            yield
        self._inserted[op] += chooser.ops
        chooser.ops.clear()

    def variable(self, value: Value) -> Variable:
        return self._chooser.symbol(value)

    def replace(self, old: Value, new: Variable) -> None:
        """All who read `old` read `new` instead, which must not depend on it."""
        assert (old.shape, old.dtype) == (new.shape, new.dtype)
        self._replaced[old] = self._chooser.value(new)

    def read_instead(self, reader: Op, old: Value, new: Variable) -> None:
        """As `replace`, for one reader."""
        assert (old.shape, old.dtype) == (new.shape, new.dtype)
        self._rereads[reader, old] = self._chooser.value(new)

    def store_instead(self, old: Value, new: Variable) -> None:
        """A storage that would get `old`, which is replaced too, gets `new` in its own type."""
        self._copies[old] = self._chooser.copy_of(new)

    def only_reader(self, x: Value) -> Op | None:
        """The op that alone reads `x`, once. A store does not count as one."""
        readers = self.readers[x]
        is_op = len(readers) == 1 and all(y in self.producers for y in readers[0].outputs)
        return readers[0] if is_op else None

    def untransposed(self, x: Value) -> tuple[Value, bool]:
        """The matrix of which `x` is a view, and whether that view is its transpose."""
        swapped = False
        while x in self.producers and is_matrix_transpose(self.producers[x]):
            x, swapped = self.producers[x].inputs[0], not swapped
        return x, swapped

    def transposed(self, x: Value) -> Variable:
        matrix, swapped = self.untransposed(x)
        return self.variable(matrix) if swapped else transpose(self.variable(matrix), (1, 0))

    def sums(self) -> Iterator[tuple[Op, list[Value]]]:
        """Each last addition of a tree of them, with the terms of the whole tree."""
        inner: set[Op] = set()
        for last in reversed(self.graph.ops):
            if last in inner or not _is_addition(last):
                continue
            terms, stack = [], list(last.inputs[::-1])
            while stack:
                x = stack.pop()
                op = self.producers.get(x)
                if op and _is_addition(op) and self.only_reader(x) and are_alike(op, last):
                    inner.add(op)
                    stack += op.inputs[::-1]
                else:
                    terms.append(x)
            yield last, terms

    def result(self) -> Graph:
        if not (self._replaced or self._rereads):
            return self.graph
        ops = (op for old in self.graph.ops for op in (*self._inserted.get(old, ()), old))
        stores = tuple(
            Store(slot, self._renamed(self._copies.get(copy.inputs[0], copy)))
            for slot, copy in self.graph.stores
        )
        ordered = _inputs_first(list(map(self._renamed, ops)))
        return remove_dead(Graph(ordered, self.graph.loads, stores))

    def _renamed(self, op: Op) -> Op:
        return op.reading(tuple(self._latest(self._rereads.get((op, x), x)) for x in op.inputs))

    def _latest(self, x: Value) -> Value:
        while x in self._replaced:
            x = self._replaced[x]
        return x


def _refuse_constant(x: Variable) -> NoReturn:
    raise ValueError(f"a rewrite can read only the graph's values, not {x!r}")


def _inputs_first(ops: Sequence[Op]) -> tuple[Op, ...]:
    """`ops` in their order, but each moved up to its first reader, and into that one's phase."""
    waiting = {y: op for op in ops for y in op.outputs}
    ordered: dict[Op, Op] = {}
    for reader in ops:
        stack = [reader]
        while stack:
            if missing := [waiting[x] for x in stack[-1].inputs if x in waiting]:
                stack += missing[::-1]
            elif (op := stack.pop()) not in ordered:
                ordered[op] = op if op.phase <= reader.phase else replace(op, phase=reader.phase)
                for y in op.outputs:
                    del waiting[y]
    return tuple(ordered.values())


def called_again(op: Op) -> Function:
    """The function of `op`, for a call on other inputs, which may suit another extension."""
    return op.function._copy(op.function._definition)


def are_alike(a: Op, b: Op) -> bool:
    """Whether one op can stand for both."""
    same_time = a.phase is b.phase and a.recompute == b.recompute
    return same_time and a.function.context == b.function.context


def is_matrix_product(op: Op) -> bool:
    return isinstance(op.function, Product) and len(op.outputs[0].shape) == 2


def is_matrix_transpose(op: Op) -> bool:
    return isinstance(op.function, Transpose) and op.function.axes == (1, 0)


def is_formula(op: Op) -> bool:
    return isinstance(op.function, Elementwise) and len(op.outputs) == 1


def _is_addition(op: Op) -> bool:
    """Whether `op` adds two arrays of reals, with no broadcast, in its context's type."""
    function = op.function
    if not isinstance(function, Elementwise) or len(op.inputs) != 2 or len(op.outputs) != 1:
        return False
    (a, b), (y,) = op.inputs, op.outputs
    adds = y.dtype == function.context.dtype and function.values[0] is _SUM
    return adds and len(a.shape) == len(b.shape) and a.shape == b.shape
