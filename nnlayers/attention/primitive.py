"""Attention and its gradient, as Functions that store no scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from nnlayers.attention.blocks import Blocks
from nnlayers.attention.formula import Normalizer, Weighting
from nnlayers.functions.linalg.products import matmul, swap_last
from nnlayers.functions.losses.softmax import Softmax
from nnlayers.functions.sequence.attention import masked_softmax
from nnlayers.graph import views
from nnlayers.graph.composite import pull_back_through
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Elementwise, cast, positions
from nnlayers.graph.function import (
    Arrays,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
    takes_missing_grads,
)
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import Expr, Kind, argument, arguments_of, convert, substitute


class _Weighted(Function):
    """`trained` are the operands, by their own positions, whose gradients are made with q's."""

    roles: tuple[Role, ...] = (Role.VALUE,) * 3 + (Role.STORED,)

    def __init__(self, weighting: Weighting, trained: tuple[int, ...] = ()) -> None:
        self.weighting, self.trained = weighting, trained


class Attention(_Weighted):
    """q (..., T, D), k (..., S, D), v (..., S, E) and the weighting's operands give (..., T, E).

    All have the same number of axes, three or more, and none is empty. k and v have size 1 on the
    leading axes along which queries share them. The operands broadcast to (..., T, S).
    """

    def setup(self, inputs: Specs) -> Specs:
        q, _, v = inputs[:3]
        return (Spec((*q.shape[:-1], v.shape[-1]), q.dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        Blocks(self.weighting, inputs).attend(outputs[0])

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        weighting, (dy,) = self.weighting, grads
        smooth = list(filter(weighting.has_gradient, range(len(weighting.operands))))
        trained = tuple(i for i in smooth if i in self.trained)
        dq, dk, dv, *rest = AttentionGradient(weighting, trained)(*inputs, dy)
        found = dict(zip(trained, rest, strict=True))
        # `trained` is a guess. The plan drops these further calls, unless it was wrong.
        for i in (i for i in smooth if i not in trained):
            found[i] = AttentionGradient(weighting, (i,))(*inputs, dy)[-1]
        return dq, dk, dv, *map(found.get, range(len(weighting.operands)))

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        q, _, v = inputs[:3]
        return 2 * math.prod(scores_shape(inputs)) * (q.shape[-1] + v.shape[-1])


class AttentionGradient(_Weighted):
    """The gradients of q, k, v and the trained operands, from Attention's inputs and dy.

    It computes the scores again.
    """

    def __init__(self, weighting: Weighting, trained: tuple[int, ...]) -> None:
        super().__init__(weighting, trained)
        self.roles = (*[Role.VALUE] * 3, *[Role.STORED] * len(weighting.operands), Role.VALUE)

    @property
    def wanted(self) -> list[int]:
        """The position of each output's input."""
        return [0, 1, 2, *(3 + i for i in self.trained)]

    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(inputs[i].shape, inputs[0].dtype) for i in self.wanted)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        Blocks(self.weighting, inputs[:-1], self.trained).differentiate(inputs[-1], outputs)

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        def reference(*operands: Variable) -> Gradients:
            attend = functools.partial(composed, self.weighting)
            gradients = pull_back_through(attend, operands[:-1], operands[-1:])
            return tuple(gradients[i] for i in self.wanted)

        return pull_back_through(reference, inputs, grads)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        q, _, v = inputs[:3]
        return 2 * math.prod(scores_shape(inputs)) * (3 * q.shape[-1] + 2 * v.shape[-1])


def scores_shape(inputs: Sequence[Spec | Variable]) -> Shape:
    return (*inputs[0].shape[:-1], inputs[1].shape[-2])


def composed(weighting: Weighting, *inputs: Variable) -> Variables:
    """Attention from functions that store the scores, and have gradients of every order."""
    (q, k, v), shape = inputs[:3], scores_shape(inputs)
    weights = mapped(weighting, weighting.score, inputs, matmul(q, swap_last(k)))
    weights = views.broadcast(weights, shape)
    if weighting.normalizer is Normalizer.SOFTMAX:
        weights = Softmax(len(shape) - 1)(weights)
    elif weighting.normalizer is Normalizer.MASKED_SOFTMAX:
        weights = masked_softmax(weights)
    weights = views.broadcast(mapped(weighting, weighting.weight, inputs, weights), shape)
    # The fusing pass does not look behind an Alias, so this is not fused again.
    return (matmul(views.Alias()(weights), v),)


def mapped(
    weighting: Weighting, formula: Expr, inputs: Variables, value: Variable | None = None
) -> Variable:
    """A formula in the terms of `weighting`, with size 1 on the axes on which it is constant."""
    shape = scores_shape(inputs)
    arrays = {e: positions(shape, axis) for axis, e in enumerate(weighting.indices)}
    arrays |= dict(zip(weighting.operands, inputs[3:], strict=True))
    # An array of integers may be trained too, so it is converted where that has a gradient.
    exact = [e for e in weighting.operands if e.kind is not Kind.FLOAT]
    reals = {convert(e, Kind.FLOAT): argument(-e.payload) for e in exact}
    for e, real in zip(exact, reals.values(), strict=True):
        arrays[real] = cast(arrays[e], CONTEXT.get().wide_dtype)
    (formula,) = substitute([formula], reals)
    leaves = arguments_of([formula])
    results = substitute([formula], {e: argument(i, e.kind) for i, e in enumerate(leaves)})
    y: Variable = Elementwise(results, "Score")(*(arrays.get(e, value) for e in leaves))
    return views.reshape(y, y.shape or (1,) * len(shape))
