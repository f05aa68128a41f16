"""Attention that never stores the scores, and skips those that a causal mask hides."""

from __future__ import annotations

import math
from typing import Any

from nnlayers.cpu.kernel import FLOATS, CpuKernel, Native, ceil_div, round_up, task_count
from nnlayers.cpu.machine import thread_count
from nnlayers.cpu.tiles import choose_tile
from nnlayers.functions.sequence.attention import Attention
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import Function, Gradients, Specs, Variables
from nnlayers.graph.fused import Fused
from nnlayers.graph.spec import Order, Spec, dense_strides
from nnlayers.plan.epilogue import WritesAnywhere
from nnlayers.plan.layout import Layouts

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


class _AttentionKernel(WritesAnywhere, Native):
    causal: bool
    scale: float
    #: How many matrix products it makes, and the kernel's names for its inputs and its results.
    _products: int
    _inputs: tuple[str, ...]
    _results: tuple[str, ...]

    def layouts(self, inputs: Specs) -> Layouts:
        """Reads slices of a packed QKV where they lie."""
        orders = [None if x.strides[-1] == 1 else _HEADS_TOGETHER for x in inputs]
        return Layouts(orders, [_HEADS_TOGETHER] * len(self._results))

    def can_write(self, output: Spec) -> bool:
        """Writes the gradients of a packed QKV where they belong."""
        return output.strides[-1] == 1

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        q, k, _ = inputs[-3:]
        return 2 * self._products * q.size * k.shape[2] // (1 + self.causal)

    def _prepare(self, inputs: Specs, outputs: Specs) -> Specs:
        """Make the kernel, and return the outputs and its scratch."""
        q, k, v = inputs[-3:]
        (batch, heads, queries, depth), keys, width = q.shape, k.shape[2], v.shape[3]
        tile = choose_tile(keys, max(depth, width), q.dtype, most_vectors=4)
        blocks = ceil_div(queries, tile.panel) if len(outputs) == 1 else 1
        work = self.flops(inputs, ())
        laid = [x.strides for x in inputs]
        laid += [dense_strides(y.shape, _HEADS_TOGETHER) for y in outputs]
        named = dict(zip(self._inputs + self._results, laid, strict=True))
        named |= {self._results[i]: y.strides for i, y in self.redirected.items()}
        strides: dict[str, Any] = {
            f"{axis}_{name}": step
            for name, steps in named.items()
            for axis, step in zip(("BATCH", "HEAD", "LINE"), steps, strict=False)
        }
        self.kernel = CpuKernel(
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
        own = 2 * keys * tile.panel + (keys + tile.panel) * widest
        return (*outputs, Spec((thread_count(), own), q.dtype))


class AttentionCpu(_AttentionKernel, Attention, extension="cpu", dtypes=FLOATS):
    _products, _inputs, _results = 2, ("Q", "K", "V"), ("Y",)

    def accepts(self, inputs: Specs) -> bool:
        enough = inputs[0].shape[2] >= _FEWEST_QUERIES and all(x.size for x in inputs)
        return enough and math.isfinite(self.scale)

    def setup(self, inputs: Specs) -> Specs:
        return self._prepare(inputs, super().setup(inputs))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        fused = Fused(_AttentionGradient(self.causal, self.scale), reference=super().backward)
        return fused(grads, inputs, (None,))


class NarrowAttentionCpu(Attention, extension="cpu", dtypes=("bfloat16", "float16")):
    """Under a 16-bit type, the same kernel runs in float32."""

    def expand(self, inputs: Variables) -> Variables:
        with CONTEXT.scope(self.context.widened()):
            y = Attention(self.causal, self.scale)(*inputs)
        return (cast(y, self.context.dtype),)


class AttentionGradientCpu(_AttentionKernel, _AttentionGradient, extension="cpu", dtypes=FLOATS):
    _products, _inputs, _results = 5, ("DY", "Q", "K", "V"), ("DQ", "DK", "DV")

    def setup(self, inputs: Specs) -> Specs:
        return self._prepare(inputs, super().setup(inputs))
