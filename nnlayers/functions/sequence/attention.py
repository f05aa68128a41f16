"""Scaled dot-product attention. It is a composition, which `nnlayers.attention` fuses."""

from __future__ import annotations

import math
import numbers

from nnlayers.functions.linalg.products import matmul, swap_last
from nnlayers.functions.losses.softmax import Softmax
from nnlayers.functions.sampling.noise import dropout as drop
from nnlayers.graph import views
from nnlayers.graph.elementwise import positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int
from nnlayers.ir.symbols import least

__all__ = ["scaled_dot_product_attention"]


@elementwise
def _hide_future(score: Expr, query: Int, key: Int) -> Expr:
    return s.where(key <= query, score, -math.inf)


@elementwise
def _hide_distant(score: Expr, query: Int, key: Int, *, window: int) -> Expr:
    return s.where(abs(query - key) < window, score, -math.inf)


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


def _by_groups(a: Variable, b: Variable) -> Variable:
    """(B, H, T, X) by (B, K, X, Y). The heads that share one of `b` are the rows of one product."""
    (batch, heads, steps, depth), groups = a.shape, b.shape[1]
    rows = views.reshape(a, (batch, groups, heads // max(groups, 1) * steps, depth))
    return views.reshape(matmul(rows, b), (batch, heads, steps, b.shape[3]))


def _weights(scores: Variable, mask: Variable | None, causal: bool, window: int | None) -> Variable:
    queries, keys = scores.shape[2:]
    if causal:
        scores = _hide_future(scores, positions(scores.shape, 2), positions(scores.shape, 3))
    if window is not None:
        where = positions(scores.shape, 2), positions(scores.shape, 3)
        scores = _hide_distant(scores, *where, window=least(window, queries + keys))
    if mask is None and (window is None or queries < keys + window):
        weights: Variable = Softmax(3)(scores)
        return weights
    if mask is not None and mask.dtype == bool:
        scores = _hide_masked(scores, views.broadcast(mask, scores.shape))
    elif mask is not None:
        added = mask if is_float(mask.dtype) else _penalty(mask)
        scores = scores + views.broadcast(added, scores.shape)
    return masked_softmax(scores)


@operation("ScaledDotProductAttention")
def scaled_dot_product_attention(
    q: Variable,
    k: Variable,
    v: Variable,
    mask: Variable | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
) -> Variable:
    """`softmax(scale * q @ k.T + mask) @ v`.

    q (B, H, T, D), k (B, K, S, D) and v (B, K, S, E) give (B, H, T, E). Each `H / K` consecutive
    heads of q share one of k and v. `mask` broadcasts to (B, H, T, S): a boolean one is true where
    a key is visible, and any other is added. An integer one must not be positive. `causal` hides
    the keys after each query's position, and `window=n` those n or more positions from it. A query
    that sees no key gives zeros. `scale` defaults to `1 / sqrt(D)`.
    """
    fits = q.ndim == 4 and k.shape[:-1] == v.shape[:-1] and k.shape[:1] == q.shape[:1]
    if not fits or k.shape[3:] != q.shape[3:]:
        raise ValueError(
            "q, k and v must be (B, H, T, D), (B, K, S, D) and (B, K, S, E), got "
            f"{q.shape}, {k.shape} and {v.shape}"
        )
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise ValueError(f"the {q.shape[1]} heads of q cannot share the {k.shape[1]} of k evenly")
    if window is not None and (not isinstance(window, numbers.Integral) or window < 1):
        raise ValueError(f"window must be a positive integer or None, got {window!r}")
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    weights = _weights(_by_groups(q, swap_last(k)) * scale, mask, causal, window)
    return _by_groups(drop(weights, dropout), v)
