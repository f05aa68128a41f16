"""A convolution's gradients straight from those of the max pooling that follows it.

Spread out, the pooled gradient would be mostly zeros. These kernels visit those only where
they might meet an inf or a NaN.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.cpu.convolutions import (
    MOST_PARTIAL_SUMS,
    ConvolutionInputGradCpu,
    ConvolutionWeightGradCpu,
    Direct,
    order_of_x,
)
from nnlayers.cpu.epilogue import AppliesEpilogue
from nnlayers.cpu.kernel import CpuKernel, Native, ceil_div, round_up, task_count
from nnlayers.cpu.machine import instruction_set, thread_count
from nnlayers.cpu.windows import window_constants
from nnlayers.functions.convolutions.convolution import ConvolutionPart
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.function import Function, Specs
from nnlayers.graph.spec import Shape, Spec, channels_last
from nnlayers.ir.symbols import least, most
from nnlayers.plan.layout import Layouts

#: At most one gradient in this many may be other than zero.
_LEAST_SPARSITY = 4
#: Pooled pixels that a task takes at a time.
_CHUNK = 32


def from_pooled(pool: Windows, reader: Function, shape: Shape, position: int) -> Function | None:
    """`reader`, with the pooled gradient and the taps in place of its operand at `position`.

    That input has `shape`, and the windows of `pool` must lie inside it.
    """
    if not isinstance(reader, Direct) or reader.groups > 1:
        return None
    if math.prod(pool.stride) < _LEAST_SPARSITY:
        return None
    function: PooledGradient
    if isinstance(reader, ConvolutionWeightGradCpu) and position == 1:
        function = reader._copy(PooledWeightGradCpu)
    elif isinstance(reader, ConvolutionInputGradCpu) and position == 0:
        if shape[0] < thread_count():
            return None
        function = reader._copy(PooledInputGradCpu)
    else:
        return None
    function.pool = pool
    return function


class PooledGradient(Direct, ConvolutionPart):
    """In place of y's gradient, it reads the pooled gradient and the taps."""

    pool: Windows

    def _pooling(self, taps: Spec, vectors: int) -> dict[str, Any]:
        """The constants for a filter that takes `vectors` vectors."""
        groups = ceil_div(vectors, instruction_set().registers - 3)
        pool = {f"POOL_{name}": size for name, size in window_constants(self.pool).items()}
        return {"TAP": taps.dtype, "CHUNK": _CHUNK, "HELD": ceil_div(vectors, groups), **pool}


class PooledInputGrad(PooledGradient):
    def roles_of(self, inputs: Specs, outputs: Specs) -> Specs:
        return outputs[0], inputs[2], inputs[0]


class PooledWeightGrad(PooledGradient):
    def roles_of(self, inputs: Specs, outputs: Specs) -> Specs:
        return inputs[0], outputs[0], inputs[1]


class PooledInputGradCpu(AppliesEpilogue, PooledInputGrad, extension="cpu"):
    def layouts(self, inputs: Specs) -> Layouts:
        last = channels_last(inputs[0].ndim)
        return Layouts([last, last, tuple(range(len(last)))], [last])

    def setup(self, inputs: Specs) -> Specs:
        dy, taps, w = inputs
        dx = Spec((dy.shape[0], w.shape[1], *self.windows.input), dy.dtype)
        lanes, work = instruction_set().lanes(dx.dtype), self.flops(inputs, (dx,))
        width = round_up(w.shape[1], lanes)
        self.kernel = CpuKernel(
            "pooled_input.c",
            {"pack": task_count(w.shape[0], w.size), "convolve": task_count(dx.shape[0], work)},
            dx.dtype,
            work,
            self._finish(3, dx.shape, channels_last(dx.ndim)),
            **(self._constants(dx, w) | self._pooling(taps, self.windows.taps * width // lanes)),
        )
        packed = Spec((w.shape[0], self.windows.taps, width), dx.dtype)
        sums = Spec((thread_count(), *self.windows.spans, width), dx.dtype)
        return dx, packed, sums, Spec((w.shape[0],), np.bool_)


class PooledWeightGradCpu(Native, PooledWeightGrad, extension="cpu"):
    def layouts(self, inputs: Specs) -> Layouts:
        last = channels_last(inputs[0].ndim)
        return Layouts([order_of_x(inputs[0]), last, last], [tuple(range(len(last)))])

    def setup(self, inputs: Specs) -> Specs:
        x, dy, taps = inputs
        dw = Spec((dy.shape[1], x.shape[1], *self.windows.kernel), x.dtype)
        work, filters = self.flops(inputs, (dw,)), dw.shape[0]
        run_taps = self.windows.kernel[-1] if self.windows.dilation[-1] == 1 else 1
        # A short run in a narrower vector crosses fewer cache lines.
        run_bytes = run_taps * x.shape[1] * x.dtype.itemsize
        vector_bytes = min(instruction_set().vector_bytes, 32 if run_bytes <= 32 else 64)
        vectors = self.windows.taps // run_taps * ceil_div(run_bytes, vector_bytes)
        sums = Spec((filters, vectors, vector_bytes // x.dtype.itemsize), x.dtype)

        wanted = task_count(dy.size // _CHUNK, work)
        chunks = ceil_div(dy.size // filters, _CHUNK)
        parts = most(1, least(wanted, MOST_PARTIAL_SUMS // sums.size, chunks // 8))
        blocks = least(filters, ceil_div(wanted, parts))
        phases, padding, padded = self._padding(x)
        phases |= {"convolve": parts * blocks, "unpack": task_count(filters, parts * dw.size)}
        self.kernel = CpuKernel(
            "pooled_weight.c",
            phases,
            dw.dtype,
            work,
            PARTS=parts,
            FILTER_BLOCKS=blocks,
            VECTOR_BYTES=vector_bytes,
            **(self._constants(x, dw) | padding | self._pooling(taps, vectors)),
        )
        return dw, padded, Spec((parts, sums.size), dw.dtype), Spec((parts * blocks,), np.bool_)
