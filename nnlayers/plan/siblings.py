"""Merges the products of one input with several weights, and then those of their gradients.

`x @ a` and `x @ b` become windows of `x @ [a b]`. That makes `da @ a.T + db @ b.T` the one product
`[da db] @ [a b].T`, and `x.T @ da` and `x.T @ db` windows of `x.T @ [da db]`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from nnlayers.graph.elementwise import add, cast
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Reshape, View, concatenate, reshape, transpose, window
from nnlayers.plan.ops import Graph, Op, Product, Value
from nnlayers.plan.rewrite import Rewrite, are_alike, called_again, is_formula, is_matrix_product

#: A smaller product may apply any formula as it stores, which a window of a merged one cannot.
_FEWEST_ROWS = 1024
#: Windows that start at multiples of this many elements suit every kernel's vector loads.
_COLUMN_STEP = 8
#: Enough for a bias, a reshape, an activation in a few steps, and the product with the other half.
_GATE_LENGTH = 8
_LEFT, _RIGHT = 0, 1


def merge_siblings(graph: Graph, native: bool) -> Graph:
    families: dict[Hashable, list[Op]] = defaultdict(list)
    for op in filter(is_matrix_product, graph.ops):
        families[op.inputs[_LEFT], op.phase, op.recompute, op.function.context].append(op)
    several = (ops for ops in families.values() if len(ops) > 1)
    large = [ops for ops in several if ops[0].inputs[_LEFT].shape[0] >= _FEWEST_ROWS]
    if not large:
        return graph
    merger = _Merger(graph, native)
    for siblings in large:
        merger.merge(siblings)
    return merger.rewrite.result()


def _pays(siblings: Sequence[Op]) -> bool:
    """Whether merging moves fewer bytes, even if the weights and the gradients must be copied.

    Each product that goes spares two reads of the input, and a write and a read of its gradient.
    """
    rows, depth = siblings[0].inputs[_LEFT].shape
    width = sum(op.outputs[0].shape[1] for op in siblings)
    return 4 * (len(siblings) - 1) * rows * depth >= 2 * (rows + depth) * width


class _Merger:
    def __init__(self, graph: Graph, native: bool) -> None:
        self.rewrite = rewrite = Rewrite(graph, native)
        self._order = {op: position for position, op in enumerate(graph.ops)}
        self._weights = _weights(graph)
        self._before_products = _before_products(graph, rewrite)
        self._sums = {x: (last, terms) for last, terms in rewrite.sums() for x in terms}
        #: By a matrix, whether it is transposed, and a side: the products that read it so.
        self._products: dict[tuple[Value, bool, int], list[Op]] = defaultdict(list)
        for op in filter(is_matrix_product, graph.ops):
            for side, x in enumerate(op.inputs):
                self._products[(*rewrite.untransposed(x), side)].append(op)
        self._replaced: set[Op] = set()

    def merge(self, siblings: Sequence[Op]) -> None:
        siblings = [
            op
            for op in siblings
            if op.inputs[_RIGHT] in self._weights and op.outputs[0].shape[1] % _COLUMN_STEP == 0
        ]
        gains = len(siblings) > 1 and (_pays(siblings) or self._are_gated(siblings))
        if not gains or not self._claim(siblings):
            return
        with self.rewrite.beside(siblings[0]):
            weights = self._joined(op.inputs[_RIGHT] for op in siblings)
        self._as_windows(siblings, weights, _RIGHT, siblings[0])
        back = self._readers([op.inputs[_RIGHT] for op in siblings], _RIGHT, transposed=True)
        if back and (gradients := self._as_one_term(back, weights)):
            self._merge_weight_gradients([op.inputs[_LEFT] for op in back], gradients)

    def _are_gated(self, siblings: Sequence[Op]) -> bool:
        """Whether they are a pair that meets in one loop, which writes both gradients in place."""
        first, *others = (op.outputs[0] for op in siblings)
        if [y.shape for y in others] != [first.shape]:
            return False
        return not self._loop_after(first).isdisjoint(self._loop_after(others[0]))

    def _loop_after(self, x: Value) -> set[Op]:
        """The formulas and reshapes that follow `x` closely, and in its phase."""
        found: set[Op] = set()
        values, phase = [x], self.rewrite.producers[x].phase
        for _ in range(_GATE_LENGTH):
            readers = {op for y in values for op in self.rewrite.readers[y] if op.phase is phase}
            found |= (
                ops := {op for op in readers if is_formula(op) or isinstance(op.function, Reshape)}
            )
            values = [y for op in ops for y in op.outputs]
        return found

    def _claim(self, ops: Sequence[Op]) -> bool:
        """Whether none of `ops` has been replaced yet. If so, the caller must replace them."""
        if are_free := self._replaced.isdisjoint(ops) and len(set(ops)) == len(ops):
            self._replaced.update(ops)
        return are_free

    def _joined(self, values: Iterable[Value]) -> Variable:
        return concatenate(list(map(self.rewrite.variable, values)), -1)

    def _readers(self, matrices: Sequence[Value], side: int, transposed: bool) -> list[Op]:
        """For each matrix, the one product that has it on `side`. Empty unless all have one."""
        views = map(self.rewrite.untransposed, matrices)
        found = [self._products[x, swapped != transposed, side] for x, swapped in views]
        alike = all(len(ops) == 1 and are_alike(ops[0], found[0][0]) for ops in found)
        return [ops[0] for ops in found] if alike else []

    def _as_windows(self, products: Sequence[Op], joined: Variable, side: int, place: Op) -> None:
        """Replaces `products`, whose operands on `side` are `joined`, and the others the same."""
        rewrite = self.rewrite
        operands = list(map(rewrite.variable, place.inputs))
        operands[side] = joined
        with rewrite.beside(place):
            y = called_again(place)(*operands)
        followers = self._common_epilogue(products, side)
        last = followers or products
        with rewrite.beside(place, like=last[0]):
            if followers:
                biases = zip(*(op.inputs[1:] for op in followers), strict=True)
                y = called_again(followers[0])(y, *map(self._joined, biases))
            start = 0
            for old in (op.outputs[0] for op in last):
                part = slice(start, start := start + old.shape[side])
                rewrite.replace(old, window(y, *[slice(None)] * side, part))

    def _common_epilogue(self, products: Sequence[Op], side: int) -> list[Op]:
        """The formulas that follow `products`, if those are one bias or conversion for all."""
        followers: list[Op] = []
        for (y,) in (op.outputs for op in products):
            op = self.rewrite.only_reader(y)
            if not (op and is_formula(op) and op.inputs[0] is y and op.phase is products[0].phase):
                return []
            followers.append(op)
            if op.key != followers[0].key or not are_alike(op, followers[0]):
                return []
            for x in op.inputs[1:]:
                is_bias = x in self._weights and (x.shape, x.dtype) == (y.shape[1:], y.dtype)
                if not (is_bias and side == _RIGHT and are_alike(op, products[0])):
                    return []
        return followers

    def _as_one_term(self, products: Sequence[Op], weights: Variable) -> Variable | None:
        """Replaces the sum of `products`, and returns their left operands side by side."""
        rewrite, outputs = self.rewrite, [self._reshaped(op.outputs[0]) for op in products]
        if outputs[0] not in self._sums or not all(map(rewrite.only_reader, outputs)):
            return None
        last, terms = self._sums[outputs[0]]
        if not set(outputs) <= set(terms) or not self._claim([*products, last]):
            return None
        place = max(products, key=self._order.__getitem__)
        with rewrite.beside(place):
            gradients = self._joined(op.inputs[_LEFT] for op in products)
            merged = called_again(place)(gradients, transpose(weights, (1, 0)))
        with rewrite.beside(last):
            others = (rewrite.variable(x) for x in terms if x not in outputs)
            (y,) = last.outputs
            rewrite.replace(
                y, cast(functools.reduce(add, others, reshape(merged, y.shape)), y.dtype)
            )
        return gradients

    def _reshaped(self, x: Value) -> Value:
        """`x` after the reshapes that alone read it."""
        while (op := self.rewrite.only_reader(x)) and isinstance(op.function, Reshape):
            (x,) = op.outputs
        return x

    def _merge_weight_gradients(self, gradients: Sequence[Value], joined: Variable) -> None:
        for side in (_LEFT, _RIGHT):
            products = self._readers(gradients, side, transposed=side == _LEFT)
            inputs = {self.rewrite.untransposed(op.inputs[1 - side]) for op in products}
            # One that a product waits for may be what another of them waits for.
            independent = self._before_products.isdisjoint(products)
            if len(inputs) == 1 and independent and self._claim(products):
                place = max(products, key=self._order.__getitem__)
                with self.rewrite.beside(place):
                    operand = transpose(joined, (1, 0)) if side == _LEFT else joined
                self._as_windows(products, operand, side, place)


def _weights(graph: Graph) -> set[Value]:
    """The user's arrays, with their views and conversions. No product comes before them."""
    weights = set(graph.loads)
    for op in graph.ops:
        converts = is_formula(op) and len(op.inputs) == 1
        if (converts or isinstance(op.function, View)) and op.inputs[0] in weights:
            weights.add(op.outputs[0])
    return weights


def _before_products(graph: Graph, rewrite: Rewrite) -> set[Op]:
    """The ops that a product in the same phase waits for."""
    found: set[Op] = set()
    for op in reversed(graph.ops):
        if isinstance(op.function, Product) or op in found:
            producers = map(rewrite.producers.get, op.inputs)
            found.update(other for other in producers if other and other.phase is op.phase)
    return found
