"""Draws large arrays of random bits in a kernel of their own.

Compilers do not vectorise Philox's wide multiplications well, and a fused kernel would draw the
same bits again in each of its sweeps, and in backward.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from nnlayers.cpu.kernel import CpuKernel, Native, task_count
from nnlayers.cpu.launches import Launch, Words
from nnlayers.graph import views
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.function import Arrays, Function, Role, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.expression import Kind, argument, substitute
from nnlayers.ir.philox import philox
from nnlayers.plan.draws import large_draws
from nnlayers.plan.ops import Graph
from nnlayers.plan.rewrite import Rewrite

#: Fewer are drawn sooner than another kernel is launched.
_FEWEST_DRAWS = 1 << 10
_OPERATIONS_PER_DRAW = 64


class RandomBits(Function):
    """Philox's words for a key, a draw and `count` indices from `first` on."""

    roles = (Role.INDEX,)

    def __init__(self, first: int, count: int) -> None:
        self.first, self.count = first, count

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((self.count,), np.uint32),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        key, draw = inputs
        outputs[0][...] = philox(key, draw, self.first + np.arange(self.count))


class RandomBitsCpu(Native, RandomBits, extension="cpu"):
    def setup(self, inputs: Specs) -> Specs:
        (y,) = super().setup(inputs)
        work = _OPERATIONS_PER_DRAW * y.size
        self._range = Words([self.first, self.count])
        self.kernel = CpuKernel("philox.c", {"draw": task_count(y.size, work)}, y.dtype, work)
        return (y,)

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        yield self.kernel.launch((self._range.array, *inputs, *outputs))


def draw_apart(graph: Graph) -> Graph:
    draws = large_draws(graph, "cpu", _FEWEST_DRAWS)
    if not draws:
        return graph
    rewrite = Rewrite(graph, native=True)
    for op, function, bits, first in draws:
        (key, draw, _), (y,) = op.inputs, op.outputs
        results = substitute(function.values, {bits: argument(0, Kind.INT)})
        with rewrite.beside(op):
            words = RandomBits(first, math.prod(y.shape))(*map(rewrite.variable, (key, draw)))
            formula = Elementwise(results, function.name, dtype=y.dtype)
            rewrite.replace(y, formula(views.reshape(words, y.shape)))
    return rewrite.result()
