"""Fuses attention: a product whose operand is made of another product becomes Attention.

It works while the graph is lowered, so that the gradient is Attention's own. The ops that it
bypasses are already written down, and are dropped with all else that nothing reads.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nnlayers.attention import blocks
from nnlayers.attention.axes import (
    Axis,
    Labelled,
    Labels,
    Mismatch,
    after_view,
    flat,
    unbroadcast,
    whole,
)
from nnlayers.attention.exposure import Exposure
from nnlayers.attention.factoring import with_scale_after, with_weights_before
from nnlayers.attention.match import LEAST_SAVING, Match
from nnlayers.attention.primitive import Attention, scores_shape
from nnlayers.attention.scores import (
    ScoreReader,
    applied_formula,
    is_contraction,
    products_behind,
    reads_product,
    unconverted,
)
from nnlayers.functions.linalg.products import MatMul
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.function import Function, Variables, as_variable
from nnlayers.graph.node import Node
from nnlayers.graph.operation import Operation
from nnlayers.graph.spec import Spec
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import Expr, arguments_of, walk
from nnlayers.ir.symbols import most
from nnlayers.notation.run_nest import RunNest
from nnlayers.plan.choose import Chooser
from nnlayers.plan.decline import has_declined
from nnlayers.plan.ops import Op, Value
from nnlayers.plan.trace import Trace

_NOT_A_PRODUCT = "a nest's sum cannot be made a product of two whole arrays"
_PRODUCTS = ("BatchMatmul", "Einsum")


class _Candidate(NamedTuple):
    """A product whose operand `weights` is made of the product `first`, or a view of its result."""

    first: Node
    weights: Labelled
    values: Labelled
    result: Labels
    #: The Aliases that the result has passed through, with their own results.
    aliases: tuple[tuple[views.Alias, Variable], ...] = ()


class AttentionChooser(Chooser):
    """A Chooser that fuses attention."""

    def __init__(
        self, native: bool, load_foreign: Callable[[Variable], Value], trace: Trace
    ) -> None:
        super().__init__(native, load_foreign)
        self._fuses = "simplify" not in trace.job.options.skip
        #: Whether attention may span several of the user's nodes, which must then stay linked.
        self.looks_across_nodes = self._fuses and any(map(_may_give_scores, trace.nodes))
        #: For each Alias that stands for a Variable of the user's, that Variable.
        self.results: dict[Variable, Variable] = {}
        self._exposure = Exposure(trace, self.results)
        #: By their results, the candidates that a later division may still normalize.
        self._candidates: dict[Variable, _Candidate] = {}
        #: For a reshape of Attention's result, that result.
        self._unshaped: dict[Variable, Variable] = {}
        #: Why the latest product was not fused, or None if it was.
        self._last_miss: str | None = ""

    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if not (self._fuses and self.primal):
            return super().call(function, inputs)
        if type(function) is MatMul:
            return (self._product(function, self._current(inputs)),)
        if isinstance(function, RunNest) and _may_be_weighted_sum(function, self._current(inputs)):
            return self._weighted_sum(function, self._current(inputs))
        if not any(type(x) is Variable and x in self._candidates for x in inputs):
            return super().call(function, inputs)
        if isinstance(function, views.View):
            return (self._view(function, *self._current(inputs)),)
        if isinstance(function, Elementwise):
            with contextlib.suppress(Mismatch):
                return (self._quotient(function, self._current(inputs)),)
        return super().call(function, inputs)

    def _current(self, inputs: Sequence[Any]) -> Variables:
        return tuple(self.state.get(x, x) for x in map(as_variable, inputs))

    def _reshaped(self, y: Variable, shape: Sequence[int]) -> Variable:
        """Straight from the result, since joining its batch and heads on the way would copy it."""
        (result,) = self.apply(views.Reshape(shape), (y,))
        self._unshaped[result] = y
        return result

    def _product(self, function: MatMul, inputs: Variables) -> Variable:
        a, b = inputs
        missed, reason = None, ""
        for side, x in enumerate(inputs) if a.size and b.size else ():
            products, has_softmax = products_behind(x)
            if len(products) > 1 and has_softmax:
                reason = reason or "the scores come from more than one product"
            if len(products) == 1 and (has_softmax or _may_pay(products[0], x, inputs[1 - side])):
                candidate = _Candidate(products[0], *_labelled(a, b, side))
                try:
                    fused = self._reshaped(self._fused(candidate), (*a.shape[:-1], b.shape[-1]))
                except Mismatch as error:
                    missed = missed or candidate
                    # Two dense layers are no near miss.
                    reason = reason or (str(error) if has_softmax or x.ndim > 2 else "")
                else:
                    self._candidates[fused], self._last_miss = candidate, None
                    return fused
        self._last_miss = reason
        (y,) = self._explained(function, inputs, reason)
        if missed is not None:
            self._candidates[y] = missed
        return y

    def _weighted_sum(self, function: RunNest, inputs: Variables) -> Variables:
        """A nest's sum that is no plain product. It is cut up only if that lets it fuse."""
        self._last_miss = _NOT_A_PRODUCT
        y = with_weights_before(function.nest, inputs)
        if y is not None and self._last_miss is None:
            return (y,)
        return self._explained(function, inputs, self._last_miss or "")

    def _explained(self, product: Function, inputs: Sequence[Any], reason: str) -> Variables:
        """The product as it was written. Its op carries the `reason`, as any copies of that do."""
        start = len(self.ops)
        outputs = super().call(product, inputs)
        for i, op in enumerate(self.ops[start:] if reason else (), start):
            if isinstance(op.function, type(product)):
                vars(op.function)["_near_miss"] = reason
                self.ops[i] = self._op(op.function, op.extension, op.inputs, op.outputs, op.key)
        return outputs

    def _op(self, function: Function, *parts: Any) -> Op:
        """A near miss goes into the op's origin, which `dump` shows."""
        op = super()._op(function, *parts)
        if reason := vars(function).get("_near_miss"):
            name = f"{op.origin.name} [not fused as attention: {reason}]"
            return replace(op, origin=op.origin._replace(name=name))
        return op

    def _view(self, view: views.View, x: Variable) -> Variable:
        if isinstance(view, views.Reshape) and x in self._unshaped:
            y = self._reshaped(self._unshaped[x], view.shape)
        else:
            (y,) = self.apply(view, (x,))
        candidate = self._candidates.get(x)
        if candidate is not None and isinstance(view, views.Alias):
            self._candidates[y] = candidate._replace(aliases=(*candidate.aliases, (view, y)))
        elif candidate is not None and (labels := after_view(view, y.shape, candidate.result)):
            self._candidates[y] = candidate._replace(result=labels)
        return y

    def _quotient(self, function: Elementwise, inputs: Variables) -> Variable:
        """Fuses the division of a candidate's result by something that the scores give."""
        formula = function.results[0]
        is_division = formula.op == "div" and formula.args[0].op == "argument"
        dividend = inputs[formula.args[0].payload] if is_division else None
        if dividend is None or dividend not in self._candidates:
            raise Mismatch("it is no division of the result")
        candidate, context = self._candidates[dividend], CONTEXT.get()
        if function._prepared(context, inputs)[2] != (Spec(dividend.shape, context.dtype),):
            raise Mismatch("the division changes the result's shape or type")
        if not all(self._exposure.is_private(*pair) for pair in candidate.aliases):
            raise Mismatch("the dividend is kept")

        def divisor(reader: ScoreReader) -> Expr:
            used = {e.payload for e in arguments_of(formula.args[1:])}
            labels = {i: unbroadcast(candidate.result, inputs[i].shape) for i in used}
            if any(factor.axis is Axis.WIDTH for x in labels.values() for factor in flat(x)):
                raise Mismatch("the divisor differs between features")
            values = {i: reader.read(inputs[i], labels[i]) for i in used}
            value = applied_formula(formula.args[1], values)
            if not reads_product(value):
                raise Mismatch("the divisor is not a normalizer")
            return value

        return self._reshaped(self._fused(candidate, divisor), dividend.shape)

    def _fused(
        self, candidate: _Candidate, divisor: Callable[[ScoreReader], Expr] | None = None
    ) -> Variable:
        first, weights, values, result, aliases = candidate
        written = first
        twins: dict[Variable, Variable] = {}
        if isinstance(first.function, RunNest):
            first, twins = self._as_product(first, first.function)
        keys = tuple(factor for factor in flat(weights.labels) if factor.axis is Axis.KEY)
        if not keys:
            raise Mismatch("it has only one key")
        if not _suits_this_type(first):
            raise Mismatch("its first product is made in another type")
        reader = ScoreReader(first, keys, self._exposure.is_private, twins)
        detached = any(alias.blocks_gradient for alias, _ in aliases)
        if detached:
            values = values._replace(array=views.detach(values.array))
        expression = reader.read(*weights, detached)
        if divisor is not None:
            expression /= divisor(reader)
        arrays = [reader.arrays[e].array for e in walk([expression]) if e.op == "array"]
        self._check_independent(written, arrays)
        self._exposure.check_unshared(reader.aliases + [x for _, x in aliases], self.origin.node)
        if not reads_product(expression):
            raise Mismatch("its weights do not depend on the scores")
        match = Match(first, reader, expression, values, result)
        if not match.pays:
            raise Mismatch("it has no softmax, and its scores are too few to be worth it")
        with self.isolated({}):  # The arrays are read as they were, even if overwritten since.
            return match.build(self._attend, self._seems_trained)

    def _as_product(self, first: Node, function: RunNest) -> tuple[Node, dict[Variable, Variable]]:
        """The matrix product in a nest's sum, and for that sum, an equal one that is made of it."""
        (written,) = first.outputs
        with self.isolated({}):
            twin = with_scale_after(function.nest, first._sources)
        products = [] if twin is None else products_behind(twin)[0]
        if twin is None or [isinstance(x.function, MatMul) for x in products] != [True]:
            raise Mismatch(_NOT_A_PRODUCT)
        # Under 16 bits a nest makes such a sum in float32, but only for the sake of its result.
        if first.context != CONTEXT.get() and self._origins[written].node != self.origin.node:
            raise Mismatch("its first product is made in another type")
        return products[0], {written: twin}

    def _seems_trained(self, x: Variable) -> bool:
        return self._exposure.seems_trained(x, self._origins.get(x, self.origin).node)

    def _attend(self, call: Attention, inputs: Sequence[Variable]) -> Variable:
        context = CONTEXT.get()
        chain = self.chain(context)
        function, specs, _ = call._prepared(context, tuple(inputs))
        if chain[0] == "numpy":
            if math.prod(scores_shape(specs)) <= blocks.BLOCK_SCORES:
                raise Mismatch("its scores fit in one block")
        elif not any(
            not has_declined(f, specs) and f.accepts(specs) for f in function._candidates(chain)
        ):
            raise Mismatch(f"no {chain[0]} kernel takes these shapes, types and formulas")
        y: Variable = call(*inputs)
        return y

    def _check_independent(self, first: Node, arrays: Sequence[Variable]) -> None:
        """An array that is made of the scores would have them stored after all."""
        for x in arrays:
            if first in ordered_nodes([x], first._serial):
                name = self._origins.get(x, self.origin).name
                if x in self.results:
                    raise Mismatch(f"the result of {name} is kept")
                raise Mismatch(f"{name} is neither a formula nor a normalizer over the keys")


def _may_give_scores(node: Node) -> bool:
    """Whether the user's node may be a product, and its result is larger than both operands."""
    function, sources = node.function, node._sources
    if len(sources) != 2 or not isinstance(function, Composite):
        return False
    if isinstance(function, Operation) and node.name not in _PRODUCTS:
        return False
    return all(node._arrays[0].size > x.size for x in sources)


def _suits_this_type(product: Node) -> bool:
    """Whether making it in the present type narrows nothing. The CPU widens 16-bit operands."""
    context = CONTEXT.get()
    types = ({x.dtype, unconverted(x).dtype} for x in product._sources)
    fits = context.dtype == context.wide_dtype or all(context.dtype in own for own in types)
    return fits and product.context.wide_dtype == context.wide_dtype


def _may_be_weighted_sum(function: RunNest, inputs: Variables) -> bool:
    behind = map(products_behind, inputs if is_contraction(function) else ())
    return any(has_softmax and len(products) == 1 for products, has_softmax in behind)


def _may_pay(first: Node, weights: Variable, values: Variable) -> bool:
    """Without a softmax: rules out most pairs of dense layers before their formulas are read."""
    largest = most(*(x.size for x in (*first._sources, values)))
    is_plain = weights.ndim == 2 and weights.shape[0] != weights.shape[1]
    return weights.size >= largest * (LEAST_SAVING if is_plain else 1)


def _labelled(a: Variable, b: Variable, side: int) -> tuple[Labelled, Labelled, Labels]:
    """The weights, the values and the result's labels, if the weights are on that `side`."""
    batch = [whole(Axis.BATCH, n) for n in a.shape[:-2]]
    outer = (Axis.WIDTH, Axis.QUERY) if side else (Axis.QUERY, Axis.WIDTH)
    rows, columns = whole(outer[0], a.shape[-2]), whole(outer[1], b.shape[-1])
    keys = whole(Axis.KEY, a.shape[-1])
    left, right = Labelled(a, (*batch, rows, keys)), Labelled(b, (*batch, keys, columns))
    weights, values = (right, left) if side else (left, right)
    return weights, values, (*batch, rows, columns)
