"""Draws dropout's large masks in a kernel of their own.

That kernel reads only the generator's state, so it can run beside kernels that wait for memory.
"""

from __future__ import annotations

import math

import numpy as np

from nnlayers.cuda.kernel import VECTOR_BYTES, Kernel, ceil_div, launch_size, read_source
from nnlayers.graph import views
from nnlayers.graph.function import Arrays, Function, Role, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.expression import Expr, Kind
from nnlayers.plan.draws import large_draws
from nnlayers.plan.ops import Graph
from nnlayers.plan.rewrite import Rewrite

#: Fewer are drawn sooner than another kernel is launched.
_FEWEST_DRAWS = 1 << 18


class RandomMask(Function):
    """For a key and a draw, which of `count` numbers from index `first` on are below `limit`."""

    roles = (Role.INDEX,)

    def __init__(self, first: int, count: int, limit: int) -> None:
        self.first, self.count, self.limit = first, count, limit

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((self.count,), bool),)


class RandomMaskCuda(RandomMask, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        source = read_source("random_mask.cuh") + read_source("random_mask.cu")
        size = launch_size(ceil_div(self.count, VECTOR_BYTES))
        self.kernel = Kernel(self.context, source, "random_mask", *size)
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        numbers = map(np.int64, (self.first, self.count, self.limit))
        self.kernel(*inputs, *outputs, *numbers)


def is_random_mask(e: Expr) -> bool:
    """Whether it tests that random bits are below a number, as `Draws.chance` does."""
    if e.op != "less" or e.args[0].op != "philox":
        return False
    limit = e.args[1]
    return limit.op == "number" and limit.kind is Kind.INT and 0 <= limit.payload < 2**32


def draw_masks_apart(graph: Graph) -> Graph:
    draws = large_draws(graph, "cuda", _FEWEST_DRAWS)
    masks = [x for x in draws if is_random_mask(x.formula.values[0]) and x.formula.dtype is None]
    if not masks:
        return graph
    rewrite = Rewrite(graph, native=True)
    for op, formula, _, first in masks:
        (y,), limit = op.outputs, formula.values[0].args[1].payload
        with rewrite.beside(op):
            counter = map(rewrite.variable, op.inputs[:2])
            mask = RandomMask(first, math.prod(y.shape), limit)(*counter)
            rewrite.replace(y, views.reshape(mask, y.shape))
    return rewrite.result()
