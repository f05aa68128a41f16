"""Scaled dot-product attention."""

from __future__ import annotations

import math

from nnlayers.functions.linalg.products import matmul, swap_last
from nnlayers.functions.losses.softmax import Softmax
from nnlayers.functions.sampling.noise import dropout as drop
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.elementwise import positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Role, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Spec, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["scaled_dot_product_attention"]


@elementwise
def _hide_future(score: Expr, query: Int, key: Int) -> Expr:
    return s.where(key <= query, score, -math.inf)


@elementwise
def _hide_masked(score: Expr, visible: Expr) -> Expr:
    return s.where(visible, score, -math.inf)


@elementwise
def _unless_all_hidden(value: Expr, peak: Expr) -> Expr:
    return s.where(peak == -math.inf, 0, value)


@elementwise
def _penalty(mask: Int) -> Int:
    """Adding a tokenizer's ones and zeros to the scores would hide nothing."""
    what = "an integer mask is added to the scores (to hide keys, pass mask != 0), so its value"
    return s.checked(mask, -(2**63) + 1, 1, what)


def masked_softmax(scores: Variable) -> Variable:
    """Softmax over the last axis, except that a row of -inf gives zeros."""
    peak = reduce("max", scores, (scores.ndim - 1,))
    weights = Softmax(scores.ndim - 1)(_unless_all_hidden(scores, peak))
    result: Variable = _unless_all_hidden(weights, peak)
    return result


def _weights(
    q: Variable, k: Variable, mask: Variable | None, causal: bool, scale: float
) -> Variable:
    scores = matmul(q, swap_last(k)) * scale
    if causal:
        scores = _hide_future(scores, positions(scores.shape, -2), positions(scores.shape, -1))
    if mask is None:
        weights: Variable = Softmax(scores.ndim - 1)(scores)
        return weights
    if mask.dtype == bool:
        return masked_softmax(_hide_masked(scores, mask))
    return masked_softmax(scores + (mask if is_float(mask.dtype) else _penalty(mask)))


class Attention(Composite):
    """Attention of (B, H, T, D) arrays with no mask or dropout, which an extension may fuse."""

    roles = (Role.VALUE,)

    def __init__(self, causal: bool, scale: float) -> None:
        self.causal, self.scale = causal, scale

    def setup(self, inputs: Specs) -> Specs:
        q, _, v = inputs
        return (Spec((*q.shape[:-1], v.shape[-1]), q.dtype),)

    def expand(self, inputs: Variables) -> Variables:
        q, k, v = inputs
        return (matmul(_weights(q, k, None, self.causal, self.scale), v),)


@operation("ScaledDotProductAttention")
def scaled_dot_product_attention(
    q: Variable,
    k: Variable,
    v: Variable,
    mask: Variable | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Variable:
    """`softmax(scale * q @ k.T + mask) @ v`.

    q (B, H, T, D), k (B, H, S, D) and v (B, H, S, E) give (B, H, T, E). `mask` broadcasts to
    (B, H, T, S): a boolean one is true where a key is visible, and any other is added. An integer
    one must not be positive. `causal` hides the keys after each query's position. A query that sees
    no key gives zeros. `scale` defaults to `1 / sqrt(D)`.
    """
    fits = q.ndim == 4 and k.shape[:-1] == v.shape[:-1] and k.shape[:2] == q.shape[:2]
    if not fits or k.shape[3:] != q.shape[3:]:
        raise ValueError(
            "q, k and v must be (B, H, T, D), (B, H, S, D) and (B, H, S, E), got "
            f"{q.shape}, {k.shape} and {v.shape}"
        )
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    if mask is None and not dropout:
        y: Variable = Attention(bool(causal), scale)(q, k, v)
        return y
    if mask is not None:
        mask = views.broadcast(mask, (*q.shape[:-1], k.shape[-2]))
    return matmul(drop(_weights(q, k, mask, causal, scale), dropout), v)
