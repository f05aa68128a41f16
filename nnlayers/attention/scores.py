"""Reads a graph backwards from attention's weights to its first product, as one expression."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from nnlayers.attention.axes import (
    Axis,
    Factor,
    Factors,
    Labelled,
    Labels,
    Mismatch,
    before_view,
    flat,
    joined,
    reshaped,
    unbroadcast,
)
from nnlayers.attention.normalizers import ROW_OPS, over_keys
from nnlayers.functions.linalg.products import MatMul
from nnlayers.functions.losses.softmax import Softmax
from nnlayers.functions.reductions.reduction import Extreme
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Arange, Elementwise
from nnlayers.graph.function import Function
from nnlayers.graph.generated import Generated
from nnlayers.graph.node import Node
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias, View
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import (
    Expr,
    Kind,
    Trees,
    argument,
    arguments_of,
    constant,
    convert,
    kind_of,
    node,
    number,
    substitute,
    typed,
    walk,
)
from nnlayers.notation.run_nest import RunNest

#: The product of a query and a key. The other leaves are "array" and "factor".
PRODUCT = node("product", (), Kind.FLOAT)
_MOST_STEPS = 100


def products_behind(x: Variable) -> tuple[list[Node], bool]:
    """Up to two products that `x` is a formula of, and whether a softmax may lie on the way.

    Every product of a plan is asked this, so it only glances.
    """
    products: list[Node] = []
    stack, seen, has_softmax = [x], {x}, False
    while stack and len(products) < 2 and len(seen) < _MOST_STEPS:
        parent = stack.pop()._parent
        if parent is None:
            continue
        function = parent.function
        if isinstance(function, MatMul) or is_contraction(function):
            products.append(parent)
        elif isinstance(function, (View, Generated, Softmax)):
            smaller = (y for y in parent._sources if y.size < x.size)
            has_softmax = (
                has_softmax or isinstance(function, Softmax) or any(map(_is_peak, smaller))
            )
            sources = [y for y in parent._sources if y.size == x.size and y not in seen]
            seen.update(sources)
            stack += sources
    return products, has_softmax


def is_contraction(function: Function) -> bool:
    """Whether it is a nest's sum that could not become a matrix product."""
    return isinstance(function, RunNest) and bool(function.nest.reduced)


def _is_peak(x: Variable) -> bool:
    while x._parent is not None and isinstance(x._parent.function, View):
        x = x._parent._sources[0]
    function = x._parent and x._parent.function
    return isinstance(function, (Reduce, Extreme)) and function.op == "max"


def unconverted(x: Variable) -> Variable:
    """The reals that `x` is a plain conversion of, or else `x`."""
    parent = x._parent
    if parent is None or not isinstance(parent.function, Elementwise):
        return x
    is_plain = Trees(parent.function.results) == Trees([argument(0)]) and len(parent._sources) == 1
    is_real = is_plain and is_float(x.dtype) and is_float(parent._sources[0].dtype)
    return parent._sources[0] if is_real else x


def behind_views(x: Variable, labels: Labels) -> Labelled:
    """The array that `x` is a view or a conversion of. Reading that one may spare a copy."""
    while (parent := x._parent) is not None and len(parent._sources) == 1:
        function, (source,) = parent.function, parent._sources
        if unconverted(x) is source:
            x = source
        elif (before := before_view(function, source.shape, labels)) is not None:
            x, labels = source, before
        else:
            break
    return Labelled(x, labels)


class ScoreReader:
    """`is_private` says whether nothing needs the value or the gradient of an Alias's result.

    `twins` has Variables to read in place of others that hold the same values.
    """

    def __init__(
        self,
        product: Node,
        keys: Factors,
        is_private: Callable[[Alias, Variable], bool],
        twins: Mapping[Variable, Variable],
    ) -> None:
        self._product, self._keys, self._is_private = product, keys, is_private
        self._twins = twins
        self._known: dict[tuple[Variable, Labels, bool], Expr] = {}
        self._leaves: dict[tuple[Variable, Labels], Expr] = {}
        self._depth = 0
        #: What each "array" leaf reads.
        self.arrays: dict[Expr, Labelled] = {}
        #: The labels of the first product's result.
        self.labels: Labels | None = None
        #: The results of the Aliases that the scores pass through.
        self.aliases: list[Variable] = []

    def read(self, x: Variable, labels: Labels, detached: bool = False) -> Expr:
        """An element of `x`. If `detached`, no gradient reaches what it is made of."""
        x = self._twins.get(x, x)
        key = (x, labels, detached)
        if key not in self._known:
            self._depth += 1
            found = self._inlined(x, labels, detached) if self._depth < _MOST_STEPS else None
            self._depth -= 1
            self._known[key] = self._array(x, labels, detached) if found is None else found
        return self._known[key]

    def _array(self, x: Variable, labels: Labels, detached: bool) -> Expr:
        leaf = node("array", (), kind_of(x.dtype), len(self._leaves))
        leaf = self._leaves.setdefault((x, labels), leaf)
        self.arrays[leaf] = Labelled(x, labels)
        return s.stop_gradient(leaf) if detached else leaf

    def _inlined(self, x: Variable, labels: Labels, detached: bool) -> Expr | None:
        parent = x._parent
        if parent is None:
            return None
        function, sources = parent.function, parent._sources
        if parent is self._product:
            if self.labels not in (None, labels):
                raise Mismatch("it reads the scores in two different orders")
            self.labels = labels
            return s.stop_gradient(PRODUCT) if detached else PRODUCT
        if isinstance(function, Alias):
            if not self._is_private(function, x):
                return None
            value = self.read(sources[0], labels, detached or function.blocks_gradient)
            self.aliases += [x] * reads_product(value)
            return value
        if isinstance(function, View):
            before = before_view(function, sources[0].shape, labels)
            return None if before is None else self.read(sources[0], before, detached)
        if isinstance(function, Arange):
            return _position(labels[0])
        if parent.context.wide_dtype != CONTEXT.get().wide_dtype:
            return None
        if isinstance(function, Elementwise):
            return self._elementwise(function, x, labels, detached)
        if isinstance(function, Softmax) and joined(labels[function.axis]) == self._keys:
            return self._over_keys("softmax", sources[0], labels, detached)
        if isinstance(function, (Reduce, Extreme)) and function.op in ROW_OPS:
            axes = function.axes if isinstance(function, Reduce) else (x.ndim - 1,)
            before = self._before_reduction(sources[0], sorted(axes), labels)
            if before is not None:
                return self._over_keys(function.op, sources[0], before, detached)
        return None

    def _elementwise(
        self, function: Elementwise, x: Variable, labels: Labels, detached: bool
    ) -> Expr | None:
        parent = x._parent
        assert parent is not None
        formula = function.results[parent._position(x)]
        # A skipped tile would check no index.
        checks = any(e.op == "checked" for e in walk([formula]))
        if checks or function.real != CONTEXT.get().wide_dtype:
            return None
        inputs = [self.read(y, unbroadcast(labels, y.shape), detached) for y in parent._sources]
        value = convert(applied_formula(formula, dict(enumerate(inputs))), kind_of(x.dtype))
        ops = {e.op for e in walk([value])}
        is_per_score = {Axis.QUERY, Axis.KEY} <= {factor.axis for factor in flat(labels)}
        # What is the same for all queries or for all keys is cheaper to compute once.
        return value if is_per_score or "product" in ops or "array" not in ops else None

    def _before_reduction(self, source: Variable, axes: list[int], labels: Labels) -> Labels | None:
        """The labels of a reduction's input, if it can be over the keys."""
        sizes = tuple(source.shape[axis] for axis in axes)
        has_keys = any(factor.axis is Axis.KEY for factor in flat(labels))
        if has_keys or not self._keys or self._keys[0].size != math.prod(sizes):
            return None
        found = dict(zip(axes, reshaped((self._keys,), sizes) or (), strict=True))
        return tuple(found.get(axis, factors) for axis, factors in enumerate(labels))

    def _over_keys(self, op: str, x: Variable, labels: Labels, detached: bool) -> Expr | None:
        value = self.read(x, labels, detached)
        return over_keys(op, value) if reads_product(value) and is_float(x.dtype) else None


def applied_formula(e: Expr, inputs: Mapping[int, Expr]) -> Expr:
    """A formula's tree on inputs of known kinds, with its stated gradients."""
    return _applied(Trees([e, *(inputs[x.payload] for x in arguments_of([e]))]))


@functools.lru_cache(1024)
def _applied(trees: Trees) -> Expr:
    e, *inputs = trees
    given = {x.payload: value for x, value in zip(arguments_of([e]), inputs, strict=True)}
    open_leaves = (x for x in arguments_of([e]) if x.kind is Kind.ANY)
    (e,) = typed([e], {x: argument(x.payload, given[x.payload].kind) for x in open_leaves})
    return substitute([e], {x: given[x.payload] for x in arguments_of([e])})[0]


def reads_product(e: Expr) -> bool:
    return any(x is PRODUCT for x in walk([e]))


def _position(factors: Factors) -> Expr:
    """The index along an axis. Its steps are launch arguments, so other sizes share the code."""
    position, step = constant(0), 1
    for factor in reversed(factors):
        position += _index(factor) * (number(step, Kind.INT) if step > 1 else 1)
        step *= factor.size
    return position


def _index(factor: Factor) -> Expr:
    return node("factor", (), Kind.INT, factor)
