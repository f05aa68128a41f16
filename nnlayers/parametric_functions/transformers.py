"""Multi-head attention and the Transformer, on sequences of shape (steps, batch, features)."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import nnlayers.functions as F
from nnlayers.functions.sequence.multihead import check_sequences
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.initializer import Rng
from nnlayers.parameter import Initializer, parameter_scope
from nnlayers.parametric_functions.linear import affine
from nnlayers.parametric_functions.normalization import layer_normalization
from nnlayers.parametric_functions.scoping import (
    Initializers,
    Transform,
    parametric_function_api,
    trainable,
)
from nnlayers.parametric_functions.weights import glorot, or_default

__all__ = ["multi_head_attention", "transformer", "transformer_decode", "transformer_encode"]


@parametric_function_api("multi_head_attention")
def multi_head_attention(
    query: Variable,
    key: Variable,
    value: Variable,
    num_heads: int = 12,
    dropout: float = 0.0,
    k_embed_dim: int | None = None,
    v_embed_dim: int | None = None,
    out_dim: int | None = None,
    rng: Rng = None,
    with_bias: bool = True,
    add_attn_bias: bool = False,
    additive_mask: Variable | None = None,
    key_padding_mask: Variable | None = None,
    fix_parameters: bool = False,
    param_init: Initializers = None,
) -> tuple[Variable, Variable]:
    """`F.multi_head_attention` with its weights and biases as parameters of the same names.

    `k_embed_dim` defaults to the query's features, `v_embed_dim` to the value's, and `out_dim` to
    `v_embed_dim`. `param_init` maps a parameter's name to its initializer.
    """
    check_sequences(query, key, value)
    keys, values = k_embed_dim or query.shape[2], v_embed_dim or value.shape[2]
    sizes = {
        "q": (query.shape[2], keys),
        "k": (key.shape[2], keys),
        "v": (value.shape[2], values),
        "out": (values, out_dim or values),
    }

    def parameter(name: str, shape: Shape, default: Initializer = None) -> Variable:
        initializer = or_default((param_init or {}).get(name), default)
        return trainable(name, shape, initializer, fix_parameters)

    q, k, v, out = (parameter(f"{n}_weight", size, glorot(*size, rng)) for n, size in sizes.items())
    extras: dict[str, Variable] = {}
    if with_bias:
        extras |= {f"{n}_bias": parameter(f"{n}_bias", size[1:]) for n, size in sizes.items()}
    if add_attn_bias:
        for name, size in (("attn_bias_k", keys), ("attn_bias_v", values)):
            extras[name] = parameter(name, (1, 1, size), glorot(1, size, rng))
    return F.multi_head_attention(
        query,
        key,
        value,
        num_heads,
        q,
        k,
        v,
        out,
        dropout=dropout,
        additive_mask=additive_mask,
        key_padding_mask=key_padding_mask,
        **extras,
    )


class _Block(NamedTuple):
    """What the sublayers of one encoder or decoder layer share."""

    prefix: str
    embed_dim: int
    num_heads: int
    dropout: float
    rng: Rng
    add_attn_bias: bool
    fixed: bool

    def _dropped(self, x: Variable) -> Variable:
        return F.dropout(x, self.dropout) if self.dropout else x

    def added(self, number: int, x: Variable, change: Variable) -> Variable:
        if x.shape[2] != self.embed_dim:
            raise ValueError(f"embed_dim is {self.embed_dim}, but the input has shape {x.shape}")
        name = f"{self.prefix}_layer_norm{number}"
        y: Variable = layer_normalization(
            x + self._dropped(change), (0, 1), fix_parameters=self.fixed, name=name
        )
        return y

    def attend(
        self,
        name: str,
        x: Variable,
        memory: Variable,
        additive: Variable | None,
        padding: Variable | None,
    ) -> Variable:
        return multi_head_attention(
            x,
            memory,
            memory,
            self.num_heads,
            self.dropout,
            self.embed_dim,
            self.embed_dim,
            rng=self.rng,
            add_attn_bias=self.add_attn_bias,
            additive_mask=additive,
            key_padding_mask=padding,
            fix_parameters=self.fixed,
            name=name,
        )[0]

    def feed_forward(self, x: Variable, width: int, activation: Transform) -> Variable:
        dense = partial(affine, base_axis=2, fix_parameters=self.fixed, rng=self.rng)
        hidden = (activation or F.relu)(dense(x, width, name=f"{self.prefix}_affine1"))
        return dense(self._dropped(hidden), self.embed_dim, name=f"{self.prefix}_affine2")


@parametric_function_api("transformer_encode")
def transformer_encode(
    src: Variable,
    embed_dim: int,
    num_heads: int,
    dim_feedforward: int = 2048,
    dropout: float = 0.1,
    activation: Transform = None,
    src_additive_mask: Variable | None = None,
    src_key_padding_mask: Variable | None = None,
    rng: Rng = None,
    add_attn_bias: bool = False,
    fix_parameters: bool = False,
) -> Variable:
    """One encoder layer: self-attention, then two affine layers, by default with ReLU between.

    Each of the two is added to its input, and the sum normalised. The shape stays that of `src`.
    """
    block = _Block("enc", embed_dim, num_heads, dropout, rng, add_attn_bias, fix_parameters)
    masks = (src_additive_mask, src_key_padding_mask)
    x = block.added(1, src, block.attend("src_self_attn", src, src, *masks))
    return block.added(2, x, block.feed_forward(x, dim_feedforward, activation))


@parametric_function_api("transformer_decode")
def transformer_decode(
    tgt: Variable,
    memory: Variable,
    embed_dim: int,
    num_heads: int,
    dim_feedforward: int = 2048,
    dropout: float = 0.1,
    activation: Transform = None,
    tgt_additive_mask: Variable | None = None,
    memory_additive_mask: Variable | None = None,
    tgt_key_padding_mask: Variable | None = None,
    memory_key_padding_mask: Variable | None = None,
    rng: Rng = None,
    add_attn_bias: bool = False,
    fix_parameters: bool = False,
) -> Variable:
    """One decoder layer: as `transformer_encode`, with attention to `memory` in the middle."""
    block = _Block("dec", embed_dim, num_heads, dropout, rng, add_attn_bias, fix_parameters)
    masks = (tgt_additive_mask, tgt_key_padding_mask)
    x = block.added(1, tgt, block.attend("tgt_self_attn", tgt, tgt, *masks))
    masks = (memory_additive_mask, memory_key_padding_mask)
    x = block.added(2, x, block.attend("tgt_memory_attn", x, memory, *masks))
    return block.added(3, x, block.feed_forward(x, dim_feedforward, activation))


@parametric_function_api("transformer")
def transformer(
    src: Variable,
    tgt: Variable,
    embed_dim: int = 512,
    num_heads: int = 8,
    num_encoder_layers: int = 6,
    num_decoder_layers: int = 6,
    dim_feedforward: int = 2048,
    dropout: float = 0.1,
    activation: Transform = None,
    src_additive_mask: Variable | None = None,
    tgt_additive_mask: Variable | None = None,
    memory_additive_mask: Variable | None = None,
    src_key_padding_mask: Variable | None = None,
    tgt_key_padding_mask: Variable | None = None,
    memory_key_padding_mask: Variable | None = None,
    rng: Rng = None,
    add_attn_bias: bool = False,
    fix_parameters: bool = False,
) -> Variable:
    """Encoder layers on `src` (S, B, E), then decoder layers on `tgt` (T, B, E): (T, B, E).

    The layers' scopes are `encoder00`, `encoder01`, ... and `decoder00`, ...
    """
    sizes = (embed_dim, num_heads, dim_feedforward, dropout, activation)
    rest = (rng, add_attn_bias, fix_parameters)
    for i in range(num_encoder_layers):
        with parameter_scope(f"encoder{i:02}"):
            src = transformer_encode(src, *sizes, src_additive_mask, src_key_padding_mask, *rest)
    masks = (tgt_additive_mask, memory_additive_mask, tgt_key_padding_mask, memory_key_padding_mask)
    for i in range(num_decoder_layers):
        with parameter_scope(f"decoder{i:02}"):
            tgt = transformer_decode(tgt, src, *sizes, *masks, *rest)
    return tgt
