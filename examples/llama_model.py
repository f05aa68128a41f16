"""The Llama architecture, on frozen weights with low-rank adapters (LoRA)."""

import math
from dataclasses import dataclass

import numpy as np

import nnlayers as nn
import nnlayers.functions as F

ADAPTED = ("q_proj.weight", "v_proj.weight")


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    blocks: int
    heads: int
    key_heads: int
    head_width: int
    eps: float
    #: The angle by which each pair of a head's features turns from one position to the next.
    frequencies: np.ndarray
    longest: int
    tied: bool
    attention_bias: bool
    mlp_bias: bool


class Llama:
    """`weights` are Variables under Hugging Face's names, in the type that their file has."""

    def __init__(self, config, weights):
        self.config, self.weights, self.adapters = config, weights, {}

    def add_adapters(self, rank, rng):
        """Give the query and value projections a trainable term `B @ A`, which starts at zero."""
        for name, weight in self.weights.items():
            if name.endswith(ADAPTED):
                outputs, inputs = weight.shape
                a = rng.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
                for key, values in (("lora_A", a), ("lora_B", np.zeros((outputs, rank)))):
                    adapter = nn.Variable.from_numpy_array(np.float32(values), need_grad=True)
                    self.adapters[name.replace("weight", f"{key}.weight")] = adapter

    def linear(self, x, name):
        y = x @ self.weights[f"{name}.weight"].T
        if f"{name}.bias" in self.weights:
            y = y + self.weights[f"{name}.bias"]
        if f"{name}.lora_A.weight" in self.adapters:
            a, b = (self.adapters[f"{name}.{key}.weight"] for key in ("lora_A", "lora_B"))
            y = y + x @ a.T @ b.T
        return y

    def norm(self, x, name):
        return F.rms_normalization(x, self.weights[f"{name}.weight"], eps=self.config.eps)

    def mlp(self, x, name):
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(F.swish(gate) * up, f"{name}.down_proj")

    def attention(self, x, name, rotation, attend):
        def heads(projection):
            y = self.linear(x, f"{name}.{projection}")
            return y.reshape(*x.shape[:2], -1, self.config.head_width).swapaxes(1, 2)

        q, k = rotate(heads("q_proj"), rotation), rotate(heads("k_proj"), rotation)
        y = attend(q, k, heads("v_proj"))
        return self.linear(y.swapaxes(1, 2).reshape(*x.shape[:2], -1), f"{name}.o_proj")

    def rotation(self, positions):
        """The cosines and sines of rotary embedding, as an array (2, positions, head width / 2)."""
        angles = np.outer(positions, self.config.frequencies)
        return np.float32([np.cos(angles), np.sin(angles)])

    def features(self, tokens, rotation, attend):
        """(batch, length, width) for tokens (batch, length). Each block calls `attend(q, k, v)`."""
        x = F.embed(tokens, self.weights["model.embed_tokens.weight"])
        for block in range(self.config.blocks):
            name = f"model.layers.{block}"
            h = self.norm(x, f"{name}.input_layernorm")
            x = x + self.attention(h, f"{name}.self_attn", rotation, attend)
            x = x + self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        return self.norm(x, "model.norm")

    def logits(self, features):
        return self.linear(features, "model.embed_tokens" if self.config.tied else "lm_head")

    def __call__(self, tokens):
        """For tokens (batch, length), the logits of the token that follows each."""
        rotation = nn.Variable.from_numpy_array(self.rotation(range(tokens.shape[1])))
        return self.logits(self.features(tokens, rotation, causal_attention))


def rotate(x, rotation):
    cos, sin, half = rotation[0], rotation[1], x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return F.concatenate(a * cos - b * sin, b * cos + a * sin)


def causal_attention(q, k, v):
    """Consecutive heads of `q` share one head of `k` and `v`."""
    return F.scaled_dot_product_attention(q, k, v, causal=True)
