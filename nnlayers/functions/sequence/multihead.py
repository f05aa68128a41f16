"""Multi-head attention with its projections, and rotary position embedding."""

from __future__ import annotations

import math

import numpy as np

from nnlayers.functions.arrays.shaping import broadcast, concatenate, reshape, transpose
from nnlayers.functions.arrays.slicing import pad
from nnlayers.functions.linalg.products import affine, batch_matmul
from nnlayers.functions.losses.softmax import softmax
from nnlayers.functions.sampling.noise import dropout as drop
from nnlayers.functions.sequence.attention import masked_softmax, scaled_dot_product_attention
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import Arange
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Gradients, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = ["multi_head_attention", "rotary_embedding"]


def check_sequences(query: Variable, key: Variable, value: Variable) -> None:
    ranks = {query.ndim, key.ndim, value.ndim}
    if ranks != {3} or key.shape[:2] != value.shape[:2] or query.shape[1] != key.shape[1]:
        raise ValueError(
            "multi_head_attention: query, key and value must be (T, B, _), (S, B, _) and "
            f"(S, B, _), got {query.shape}, {key.shape} and {value.shape}"
        )


def _heads(x: Variable, count: int, extra: Variable | None = None) -> Variable:
    """(T, B, E), and then the step `extra`, as (B, heads, T, E / heads)."""
    if extra is not None:
        x = concatenate(x, broadcast(extra, (1, *x.shape[1:])), axis=0)
    if count < 1 or x.shape[2] % count:
        raise ValueError(f"multi_head_attention: {count} heads cannot share {x.shape[2]} features")
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (1, 2, 0, 3))


@elementwise
def _hidden_where(padded: Expr) -> Expr:
    return s.where(padded, -math.inf, 0)


@elementwise
def _hidden_unless(visible: Expr) -> Expr:
    return s.where(visible, 0, -math.inf)


def _joint_mask(
    query: Variable, key: Variable, additive: Variable | None, padding: Variable | None
) -> Variable | None:
    """What to add to the scores (B, heads, T, S)."""
    (steps, batch, _), keys = query.shape, key.shape[0]
    for name, given, rows in (
        ("additive_mask", additive, steps),
        ("key_padding_mask", padding, batch),
    ):
        if given is not None and given.shape != (rows, keys):
            raise ValueError(
                f"multi_head_attention: {name} has shape {given.shape}, expected {(rows, keys)}"
            )
    if additive is not None and additive.dtype == bool:
        additive = _hidden_unless(additive)
    padding = padding and reshape(_hidden_where(padding), (batch, 1, 1, keys))
    return additive + padding if additive and padding else additive or padding


def multi_head_attention(
    query: Variable,
    key: Variable,
    value: Variable,
    num_heads: int,
    q_weight: Variable,
    k_weight: Variable,
    v_weight: Variable,
    out_weight: Variable,
    q_bias: Variable | None = None,
    k_bias: Variable | None = None,
    v_bias: Variable | None = None,
    out_bias: Variable | None = None,
    attn_bias_k: Variable | None = None,
    attn_bias_v: Variable | None = None,
    dropout: float = 0.0,
    additive_mask: Variable | None = None,
    key_padding_mask: Variable | None = None,
) -> tuple[Variable, Variable]:
    """Attention between affine maps of the inputs, in `num_heads` heads, and an affine map of that.

    query (T, B, _), key and value (S, B, _) give the output (T, B, _) and the attention weights
    (B * num_heads, T, S). `additive_mask` (T, S) is added to the scores, or if boolean is true
    where a key is visible. `key_padding_mask` (B, S) is non-zero where a key is hidden.
    `attn_bias_k` and `attn_bias_v`, (1, 1, _), are one more key and value, always visible.
    """
    check_sequences(query, key, value)
    if (attn_bias_k is None) != (attn_bias_v is None):
        raise ValueError("multi_head_attention: give both attn_bias_k and attn_bias_v, or neither")
    q = _heads(affine(query, q_weight, q_bias, base_axis=2), num_heads)
    k = _heads(affine(key, k_weight, k_bias, base_axis=2), num_heads, attn_bias_k)
    v = _heads(affine(value, v_weight, v_bias, base_axis=2), num_heads, attn_bias_v)
    mask = _joint_mask(query, key, additive_mask, key_padding_mask)
    if mask is not None and attn_bias_k is not None:
        mask = pad(mask, (0, 1))

    scores = batch_matmul(q, k, transpose_b=True) * q.shape[3] ** -0.5
    weights = softmax(scores) if mask is None else masked_softmax(scores + mask)
    if dropout:
        weights = drop(weights, dropout)
        mixed = batch_matmul(weights, v)
    else:  # This may be one kernel, and the weights are computed only for whoever reads them.
        mixed = scaled_dot_product_attention(q, k, v, mask)
    joined = reshape(transpose(mixed, (2, 0, 1, 3)), (*query.shape[:2], num_heads * v.shape[3]))
    by_head = reshape(weights, (query.shape[1] * num_heads, *weights.shape[2:]))
    return affine(joined, out_weight, out_bias, base_axis=2), by_head


@elementwise
def _turns(position: Expr, frequency: Expr) -> tuple[Expr, Expr]:
    return s.cos(position * frequency), s.sin(position * frequency)


@elementwise
def _rotated(x: Expr, partner: Expr, cosine: Expr, sine: Expr) -> Expr:
    return x * cosine + partner * sine


class _Rotate(Composite):
    """Rotates the pairs along `axis`, of size 2. Its gradient, the inverse, is one kernel too."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def expand(self, inputs: Variables) -> Variables:
        x, cosine, sine = inputs
        partner = views.window(x, *(slice(None),) * (x.ndim + self.axis), slice(None, None, -1))
        return (_rotated(x, partner, cosine, sine),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        _, cosine, sine = inputs
        with widened():
            sine = -sine
        return _Rotate(self.axis)(grads[0], cosine, sine), None, None


@operation("RotaryEmbedding")
def rotary_embedding(
    x: Variable, positions: Variable | None = None, base: float = 10000.0, interleaved: bool = False
) -> Variable:
    """Turn feature pair `i` of x (..., T, D) by the angle `position * base ** (-2 * i / D)`.

    The pairs are `(i, i + D / 2)`, or if `interleaved`, `(2 * i, 2 * i + 1)`. `positions`
    broadcasts to (..., T) and has no gradient; the default is 0, 1, ... T - 1.
    """
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ValueError(f"x must be (..., steps, features) with even features, got {x.shape}")
    if not base > 0:
        raise ValueError(f"base must be positive, got {base}")
    half = x.shape[-1] // 2
    where = Arange(x.shape[-2])() if positions is None else views.as_index(positions)
    sizes = zip(where.shape[::-1], x.shape[-2::-1], strict=False)
    if where.ndim >= x.ndim or any(n not in (1, m) for n, m in sizes):
        raise ValueError(f"positions of shape {where.shape} must broadcast to {x.shape[:-1]}")
    # A negative angle for the first of each pair gives its sine the sign that it needs.
    frequencies = np.outer([-1, 1], float(base) ** (-np.arange(half) / half))
    frequencies = frequencies.T if interleaved else frequencies
    with widened():
        cosine, sine = _turns(views.reshape(where, (*where.shape, 1, 1)), frequencies)
    pairs = views.reshape(x, (*x.shape[:-1], *frequencies.shape))
    return views.reshape(_Rotate(-1 if interleaved else -2)(pairs, cosine, sine), x.shape)
