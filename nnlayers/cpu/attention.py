"""Attention that never stores the scores, and skips those that a causal mask hides."""

from __future__ import annotations

import math

from nnlayers.cpu.kernel import FLOATS, Kernel, Native, ceil_div, round_up, task_count
from nnlayers.cpu.machine import thread_count
from nnlayers.cpu.tiles import choose_tile
from nnlayers.functions.attention import Attention
from nnlayers.graph.function import Function, Gradients, Layouts, Specs, Variables
from nnlayers.graph.fused import Fused
from nnlayers.graph.spec import Order, Spec

# (B, T, H, D) in memory, so that joining the heads moves nothing.
_HEADS_TOGETHER: Order = (0, 2, 1, 3)
#: Queries lie along a vector, so with fewer the plain products are faster.
_FEWEST_QUERIES = 8


class _AttentionGradient(Function):
    """The gradients of q, k and v, from the result's gradient and those three."""

    def __init__(self, causal: bool, scale: float) -> None:
        self.causal, self.scale = causal, scale

    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(x.shape, x.dtype) for x in inputs[1:])


class _EitherWay(Native):
    causal: bool
    scale: float
    #: How many matrix products it makes, and how many results.
    _products: int
    _results: int

    def layouts(self, inputs: Specs) -> Layouts:
        """Reads slices of a packed QKV where they lie."""
        orders = [None if x.strides[-1] == 1 else _HEADS_TOGETHER for x in inputs]
        return Layouts(orders, [_HEADS_TOGETHER] * self._results)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        q, k, _ = inputs[-3:]
        return 2 * self._products * q.size * k.shape[2] // (1 + self.causal)

    def _prepare(self, inputs: Specs) -> Spec:
        """Make the kernel, and return its scratch."""
        q, k, v = inputs[-3:]
        (batch, heads, queries, depth), keys, width = q.shape, k.shape[2], v.shape[3]
        tile = choose_tile(keys, max(depth, width), q.dtype, most_vectors=4)
        blocks = ceil_div(queries, tile.panel) if self._results == 1 else 1
        work = self.flops(inputs, ())
        strides = {
            f"{axis}_{name}": step
            for name, x in zip(("V", "K", "Q", "DY"), reversed(inputs), strict=False)
            for axis, step in zip(("BATCH", "HEAD", "LINE"), x.strides, strict=False)
        }
        self.kernel = Kernel(
            "attention.c",
            {"attend": task_count(batch * heads * blocks, work // 8)},
            q.dtype,
            work,
            BATCH=batch,
            HEADS=heads,
            QUERIES=queries,
            KEYS=keys,
            DEPTH=depth,
            WIDTH=width,
            CAUSAL=self.causal,
            SCALE=float(self.scale),
            **(strides | tile.constants),
        )
        widest = round_up(max(depth, width), tile.panel)
        return Spec((thread_count(), 2 * keys * tile.panel + (keys + tile.panel) * widest), q.dtype)


class AttentionCpu(_EitherWay, Attention, extension="cpu", dtypes=FLOATS):
    _products, _results = 2, 1

    def accepts(self, inputs: Specs) -> bool:
        enough = inputs[0].shape[2] >= _FEWEST_QUERIES and all(x.size for x in inputs)
        return enough and math.isfinite(self.scale)

    def setup(self, inputs: Specs) -> Specs:
        return (*super().setup(inputs), self._prepare(inputs))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        fused = Fused(_AttentionGradient(self.causal, self.scale), reference=super().backward)
        return fused(grads, inputs, (None,))


class AttentionGradientCpu(_EitherWay, _AttentionGradient, extension="cpu", dtypes=FLOATS):
    _products, _results = 5, 3

    def setup(self, inputs: Specs) -> Specs:
        return (*super().setup(inputs), self._prepare(inputs))
