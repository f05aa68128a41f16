"""Attention that never stores the scores, and skips the tiles of them that are hidden."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nnlayers.attention.formula import Normalizer, Weighting
from nnlayers.attention.layout import heads_together
from nnlayers.attention.primitive import Attention, AttentionGradient, scores_shape
from nnlayers.cpu.attention_formulas import Formulas
from nnlayers.cpu.kernel import FLOATS, CpuKernel, Native, ceil_div, round_up, task_count
from nnlayers.cpu.launches import Launch, Words
from nnlayers.cpu.machine import thread_count
from nnlayers.cpu.tiles import Tile, choose_tile
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import BUILDER, Arrays, Specs, Variables
from nnlayers.graph.keys import Key
from nnlayers.graph.reduce import sum_to
from nnlayers.graph.spec import Order, Shape, Spec, dense_strides
from nnlayers.graph.views import broadcast_strides
from nnlayers.ir.emit import number_words
from nnlayers.ir.symbols import least, most
from nnlayers.plan.layout import Layouts, WritesAnywhere
from nnlayers.runtime.recent import Recent

#: Queries lie along a vector, so with fewer the plain products are faster. Their scores are few.
_FEWEST_QUERIES = 8
#: A wider one is rather a classifier's weights, of which each thread would pack a copy.
_WIDEST_LONE_HEAD = 512
#: With fewer groups of heads than this, the gradient also shares out each one's queries.
_ENOUGH_GROUPS = 8
_WANTED_ITEMS = 12
_FEWEST_SCORES_PER_PART = 1 << 15
#: The tile suits any long sequence, so that all lengths share one kernel.
_TYPICAL_KEYS = 1200
#: A network's layers have the same ones.
_formulas: Recent[Formulas] = Recent(64)


class _Kernel(WritesAnywhere, Native):
    """All sizes but the features are passed at launch, in `struct sizes`."""

    weighting: Weighting
    #: Into how many shares each head's queries are cut.
    _parts = 1

    def can_write(self, output: Spec) -> bool:
        """Writes the gradients of a packed QKV where they belong."""
        return output.strides[-1] == 1

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        yield self.kernel.launch((self._words.array, *inputs, *outputs))

    def _input_orders(self, inputs: Specs) -> list[Order | None]:
        """Reads slices of a packed QKV where they lie, and operands under any strides."""
        operands = range(3, 3 + len(self.weighting.operands))
        return [
            None if x.strides[-1] == 1 or i in operands else heads_together(inputs[0])
            for i, x in enumerate(inputs)
        ]

    def _prepare(
        self,
        file: str,
        inputs: Specs,
        outputs: Specs,
        orders: Sequence[Order],
        items: int,
        work: int,
        trained: tuple[int, ...] | None = None,
        **constants: int,
    ) -> Specs:
        """Make the kernel, and return the outputs and its scratch."""
        shape, real = scores_shape(inputs), inputs[0].dtype
        depth, width, tile = inputs[0].shape[-1], inputs[2].shape[-1], _tile(inputs)
        laid = [
            self.redirected.get(i) or Spec(y.shape, y.dtype, dense_strides(y.shape, order))
            for i, (y, order) in enumerate(zip(outputs, orders, strict=True))
        ]
        call = self.weighting, inputs, tile.panel, trained
        formulas = _formulas.get(Key(call), lambda: Formulas(*call))
        arrays = [*inputs, *laid]
        # Each array's first stride is that between the parts of a gradient.
        strides = [broadcast_strides(x.shape, x.strides, len(shape) + 1) for x in arrays]
        words = [*shape, self._parts, *itertools.chain(*strides)]
        words += [x.dtype.itemsize for x in arrays]
        self._words = Words(words + number_words(formulas.numbers, real))
        self.kernel = CpuKernel(
            file,
            {"attend": task_count(items, work // 8)},
            real,
            work,
            formulas.source,
            LEADING=len(shape) - 2,
            OPERANDS=len(self.weighting.operands),
            ARRAYS=len(arrays),
            DEPTH=depth,
            WIDTH=width,
            SOFTMAX=self.weighting.normalizer is not Normalizer.NONE,
            MASKED=self.weighting.normalizer is Normalizer.MASKED_SOFTMAX,
            **(tile.constants | formulas.constants | constants),
        )
        keys, widest = shape[-1], round_up(max(depth, width), tile.panel)
        own = formulas.buffers * keys * tile.panel + (keys + tile.panel) * widest
        runs = Spec((thread_count(), keys + 1), np.dtype(np.int64))
        return (*outputs, Spec((thread_count(), own), real), runs)


def _tile(inputs: Specs) -> Tile:
    q, _, v = inputs[:3]
    return choose_tile(_TYPICAL_KEYS, max(q.shape[-1], v.shape[-1]), q.dtype, most_vectors=4)


class _OnCpu(Attention, extension="cpu", dtypes=()):
    def accepts(self, inputs: Specs) -> bool:
        (*heads, queries, depth), width = inputs[0].shape, inputs[2].shape[-1]
        is_dense_layer = math.prod(heads) == 1 and max(depth, width) > _WIDEST_LONE_HEAD
        return queries >= _FEWEST_QUERIES and not is_dense_layer


class AttentionCpu(_Kernel, _OnCpu, extension="cpu", dtypes=FLOATS):
    def layouts(self, inputs: Specs) -> Layouts:
        return Layouts(self._input_orders(inputs), [heads_together(inputs[0])])

    def setup(self, inputs: Specs) -> Specs:
        *leading, queries, _ = inputs[0].shape
        panels = math.prod(leading) * ceil_div(queries, _tile(inputs).panel)
        outputs, orders = super().setup(inputs), self.layouts(inputs).outputs
        work = self.flops(inputs, outputs)
        return self._prepare("attention_forward.c", inputs, outputs, orders, panels, work)


class NarrowAttentionCpu(_OnCpu, extension="cpu", dtypes=("bfloat16", "float16")):
    """Under a 16-bit type, the same kernel runs in float32."""

    def expand(self, inputs: Variables) -> Variables:
        with CONTEXT.scope(self.context.widened()):
            y = Attention(self.weighting, self.trained)(*inputs)
        return (cast(y, self.context.dtype),)


class _PartialGradients(AttentionGradient):
    """The gradients as partial sums: over shares of the queries along one more axis in front, and
    for an operand over any axis that it lacks but its gradient has.
    """

    def setup(self, inputs: Specs) -> Specs:
        scores, (q, k, v) = scores_shape(inputs), inputs[:3]
        operands = [_partial_shape(inputs[i].shape, q) for i in self.wanted[3:]]
        groups = math.prod(map(min, zip(*(x[:-2] for x in (k.shape, *operands)), strict=True)))
        room = least(math.prod(scores) // groups // _FEWEST_SCORES_PER_PART, scores[-2] // 32)
        parts = (
            1 if groups >= _ENOUGH_GROUPS else most(1, least(ceil_div(_WANTED_ITEMS, groups), room))
        )
        # Parts have no queries in common, so a gradient with an axis of those needs no sum.
        shapes = [(1, *q.shape), (parts, *k.shape), (parts, *v.shape)]
        shapes += [(1 if shape[-2] > 1 else parts, *shape) for shape in operands]
        self._parts = parts
        return tuple(Spec(shape, q.dtype) for shape in shapes)


def _partial_shape(operand: Shape, q: Spec) -> Shape:
    """It has the heads if that takes little memory, so that tasks can share those out."""
    # A sum for each query keeps a long sum over all the scores accurate.
    last = (q.shape[-2], 1) if operand[-1] == 1 else operand[-2:]
    is_small = math.prod(last) <= 4 * math.prod(q.shape[-2:])
    return (*(q.shape if is_small else operand)[:-2], *last)


class _GradientInParts(AttentionGradient, extension="cpu", dtypes=FLOATS):
    def expand(self, inputs: Variables) -> Variables:
        parts = BUILDER.get().call(_PartialGradients(self.weighting, self.trained), inputs)
        return tuple(sum_to(y, inputs[i].shape) for i, y in zip(self.wanted, parts, strict=True))


class AttentionGradientCpu(_Kernel, _PartialGradients, extension="cpu", dtypes=FLOATS):
    @property
    def name(self) -> str:
        return AttentionGradient.__name__

    def layouts(self, inputs: Specs) -> Layouts:
        heads = (0, *(axis + 1 for axis in heads_together(inputs[0])))
        orders = [heads] * 3 + [tuple(sorted(heads))] * len(self.trained)
        return Layouts(self._input_orders(inputs), orders)

    def setup(self, inputs: Specs) -> Specs:
        outputs, orders = super().setup(inputs), self.layouts(inputs).outputs
        groups = [min(sizes) for sizes in zip(*(y.shape[1:-2] for y in outputs), strict=True)]
        shared = sum(1 << axis for axis, n in enumerate(groups) if n < inputs[0].shape[axis])
        items, work = self._parts * math.prod(groups), self.flops(inputs, outputs)
        file = "attention_backward.c"
        return self._prepare(
            file, inputs, outputs, orders, items, work, self.trained, SHARED=shared
        )
