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
from nnlayers.graph.elementwise import Arange, Elementwise
from nnlayers.graph.function import Arrays, Function, Role, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.expression import Expr, Kind, argument, substitute, walk
from nnlayers.ir.philox import philox
from nnlayers.plan.ops import Graph, Op
from nnlayers.plan.rewrite import Rewrite

#: Fewer are drawn sooner than another kernel is launched.
_FEWEST_DRAWS = 1 << 10
_OPERATIONS_PER_DRAW = 64
_KEY, _DRAW, _INDEX = (argument(i, Kind.INT) for i in range(3))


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
    draws = [(op, bits) for op in graph.ops if (bits := _bits_in(op)) is not None]
    if not draws:
        return graph
    rewrite = Rewrite(graph, native=True)
    for op, bits in draws:
        assert isinstance(op.function, Elementwise)
        (key, draw, index), (y,) = op.inputs, op.outputs
        first, source = _first_index(bits.args[2]), rewrite.producers.get(index)
        while source and isinstance(source.function, views.Reshape):
            source = rewrite.producers.get(source.inputs[0])
        if first is None or not (source and isinstance(source.function, Arange)):
            continue
        results = substitute(op.function.values, {bits: argument(0, Kind.INT)})
        with rewrite.beside(op):
            words = RandomBits(first, math.prod(y.shape))(*map(rewrite.variable, (key, draw)))
            formula = Elementwise(results, op.function.name, dtype=y.dtype)
            rewrite.replace(y, formula(views.reshape(words, y.shape)))
    return rewrite.result()


def _bits_in(op: Op) -> Expr | None:
    """The random bits of a large formula that reads nothing else, as those of `Draws` do."""
    function = op.function
    if op.extension != "cpu" or not isinstance(function, Elementwise) or len(op.outputs) != 1:
        return None
    shape = op.outputs[0].shape
    if [x.shape for x in op.inputs] != [(), (), shape] or math.prod(shape) < _FEWEST_DRAWS:
        return None
    nodes = list(walk(function.values, stop=lambda e: e.op == "philox"))
    leaves = [e for e in nodes if e.op in ("philox", "argument")]
    is_draw = len(leaves) == 1 and leaves[0].op == "philox"
    is_draw = is_draw and leaves[0].args[0] is _KEY and leaves[0].args[1] is _DRAW
    return leaves[0] if is_draw else None


def _first_index(index: Expr) -> int | None:
    """The constant that `index` adds to the element's position."""
    if index is _INDEX:
        return 0
    adds = index.op == "add" and index.args[0] is _INDEX and index.args[1].op == "constant"
    return int(index.args[1].payload) if adds else None
