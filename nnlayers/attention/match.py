"""Match: two products and the formulas between them, rebuilt as calls of Attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnlayers.attention import formula
from nnlayers.attention.axes import (
    Axis,
    Factor,
    Grid,
    Labelled,
    Labels,
    Mismatch,
    flat,
    size_of,
    whole,
)
from nnlayers.attention.normalizers import split_at_softmax, with_softmaxes
from nnlayers.attention.primitive import Attention
from nnlayers.attention.scores import PRODUCT, ScoreReader, behind_views
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full
from nnlayers.graph.node import Node
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import (
    Expr,
    Kind,
    apply,
    constant,
    convert,
    node,
    number,
    substitute,
    walk,
)
from nnlayers.ir.symbols import least, most

#: Calls Attention on its inputs, or raises Mismatch if no kernel takes them.
Attend = Callable[[Attention, Sequence[Variable]], Variable]
#: Without a softmax, a batch or a mask, the scores must be this many times as large as q and k.
LEAST_SAVING = 16
#: The kernels take as long for fewer features.
_FEWEST_FEATURES = 32
_SMOOTH_ON_INTEGERS = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where")


class Match:
    """The second product is `weights @ values`, and `weights` has the given expression."""

    def __init__(
        self, product: Node, reader: ScoreReader, weights: Expr, values: Labelled, result: Labels
    ) -> None:
        self.weights, self.result = with_softmaxes(weights), result
        nodes = walk([self.weights])
        self.arrays = {e: reader.arrays[e] for e in nodes if e.op == "array"}
        self.q, self.k = _queries_and_keys(product, reader.labels)
        self.v = behind_views(*values)
        labelled = (self.q, self.k, self.v, *self.arrays.values())
        factors = [factor for x in labelled for factor in flat(x.labels)]
        factors += [e.payload for e in nodes if e.op == "factor"]
        self.grid = grid = Grid([*factors, *flat(result), *flat(values.labels)])
        keyed = grid.parts(flat(self.k.labels + self.v.labels))
        free = [factor for factor in grid.along(Axis.QUERY) if factor not in keyed]
        # If each query has keys of its own, each is a head with one query.
        query = tuple(sorted(free, key=lambda factor: factor.size)[-1:])
        others = [f for f in (*grid.along(Axis.BATCH), *grid.along(Axis.QUERY)) if f not in query]
        #: The labels of the primitive's axes. It wants one leading axis at least.
        self.leading: Labels = tuple((factor,) for factor in others) or ((),)
        self.scores: Labels = (*self.leading, query, grid.along(Axis.KEY))
        self.shared = tuple(size_of(f for f in axis if f in keyed) for axis in self.leading)
        self.depth, self.width = grid.along(Axis.DEPTH), grid.along(Axis.WIDTH)

    def build(self, attend: Attend, seems_trained: Callable[[Variable], bool]) -> Variable:
        """The elements of the result in order, under any shape."""
        grid, (*leading, queries, keys) = self.grid, self.scores
        sizes = list(map(size_of, (*leading, queries, self.depth)))
        q = views.broadcast(grid.arranged(self.q, (*leading, queries, self.depth)), sizes)
        k, v = (
            views.broadcast(
                grid.arranged(x, (*leading, keys, features)),
                (*self.shared, size_of(keys), size_of(features)),
            )
            for x, features in ((self.k, self.depth), (self.v, self.width))
        )
        arrays = {e: grid.arranged(x, self.scores) for e, x in self.arrays.items()}
        frozen = {e for e, x in self.arrays.items() if not seems_trained(x.array)}
        indices = {e: self._index(e.payload) for e in walk([self.weights]) if e.op == "factor"}
        (weights,) = substitute([_smooth_on_integers(self.weights)], indices)

        def weighted_sum(weights: Expr, values: Variable) -> Variable:
            leaves = [e for e in walk([weights]) if e in arrays]
            operands = {e: formula.operand(q.ndim, i, e.kind) for i, e in enumerate(leaves)}
            (weights,) = substitute([weights], operands)
            weighting = formula.Weighting(*split_at_softmax(weights, PRODUCT), q.ndim)
            trained = tuple(i for i, e in enumerate(leaves) if e not in frozen)
            return attend(
                Attention(weighting, trained), (q, k, values, *(arrays[e] for e in leaves))
            )

        # Any other sum over the keys is attention too, whose values are ones.
        while sums := [e for e in walk([weights]) if e.op == "sum"]:
            total = node("total", (), Kind.FLOAT, len(arrays))
            with widened():
                arrays[total] = weighted_sum(sums[0].args[0], full((*k.shape[:-1], 1), 1))
            (weights,) = substitute([weights], {sums[0]: total})
        y = Labelled(weighted_sum(weights, v), (*leading, queries, self.width))
        return grid.transposed(y, self.result)

    @property
    def pays(self) -> bool:
        """Whether it is more than two dense layers, which are faster as two products."""
        nodes = walk([self.weights])
        if any(e.op.endswith("softmax") for e in nodes):
            return True
        queries, keys = map(size_of, self.scores[-2:])
        features = most(size_of(self.depth), size_of(self.width))
        by_position = {e.payload.axis for e in nodes if e.op == "factor"}
        is_random = any(e.op == "philox" for e in nodes)
        if self.grid.along(Axis.BATCH) or ({Axis.QUERY, Axis.KEY} <= by_position and not is_random):
            return least(queries, keys) >= features
        return queries * keys >= LEAST_SAVING * (queries + keys) * most(features, _FEWEST_FEATURES)

    def _index(self, factor: Factor) -> Expr:
        """The index of `factor`, from those of the primitive's axes."""
        if factor.axis is Axis.KEY:
            key = formula.index(len(self.scores) - 1) // factor.step
            return key if factor.span == size_of(self.scores[-1]) else key % factor.size
        total = constant(0)
        for part in self.grid.parts([factor]):
            step = part.step // factor.step
            index = formula.index(self.scores.index((part,)))
            total += index * (number(step, Kind.INT) if step > 1 else 1)
        return total


def _queries_and_keys(product: Node, labels: Labels | None) -> tuple[Labelled, Labelled]:
    assert labels is not None
    (a, b), (*batch, rows, columns) = product._sources, labels
    depth = whole(Axis.DEPTH, a.shape[-1])
    left = behind_views(a, (*batch, rows, depth))
    right = behind_views(b, (*batch, depth, columns))
    for q, k in ((left, right), (right, left)):
        if all(factor.axis is not Axis.KEY for factor in flat(q.labels)):
            return q, k
    raise Mismatch("the second product sums over an axis that both operands of the first have")


def _smooth_on_integers(root: Expr) -> Expr:
    """Arrays of integers may be trained. This gives them gradients through integer arithmetic."""

    def as_real(e: Expr) -> Expr:
        if e.kind is not Kind.INT or e.op not in _SMOOTH_ON_INTEGERS:
            return convert(e, Kind.FLOAT)
        condition = e.args[: e.op == "where"]
        return apply(e.op, *condition, *map(as_real, e.args[len(condition) :]))

    conversions = (e for e in walk([root]) if e.op == "convert" and e.kind is Kind.FLOAT)
    smooth = {
        e: s.straight_through(e, as_real(e.args[0]))
        for e in conversions
        if e.args[0].op in _SMOOTH_ON_INTEGERS and any(x.op == "array" for x in walk([e]))
    }
    return substitute([root], smooth)[0]
