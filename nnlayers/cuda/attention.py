"""Attention on tensor cores, as sweeps over tiles of the scores and the formulas between them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nnlayers.attention.formula import Normalizer, Weighting
from nnlayers.attention.primitive import Attention, AttentionGradient, scores_shape
from nnlayers.attention.visibility import visibility_of
from nnlayers.cuda import device
from nnlayers.cuda.attention_formulas import dropout_mask
from nnlayers.cuda.attention_kernels import Goal, Parts, Slot, Sweep, Task, least_peak_of
from nnlayers.cuda.attention_tiling import LONGEST_SWEEP, ROWS, Tiling, choose_tiling
from nnlayers.cuda.kernel import ceil_div
from nnlayers.graph import views
from nnlayers.graph.context import Context, widened
from nnlayers.graph.elementwise import cast
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import BUILDER, Specs, Variables
from nnlayers.graph.reduce import reduce, sum_to
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.ir.symbols import least, most

_TYPES = ("bfloat16", "float16", "float32")
_OLDEST_CAPABILITY = 80
_WIDEST_HEAD = 256
#: A head takes a whole tile, so many heads with fewer scores are faster as they are written.
_FEWEST_SCORES, _MOST_TINY_HEADS = 128, 4096
#: A sweep is cut into parts only while each keeps this many tiles.
_FEWEST_TILES = 4
#: Forward keeps dropout's bits for the gradient while they are at most this many times q's bytes.
_MOST_DRAWS = 2
_FLOAT = np.dtype(np.float32)
_FORWARD, _OF_QUERIES, _OF_KEYS = Task(Goal.RESULT), Task(Goal.VECTORS), Task(Goal.VECTORS, True)
_STATISTICS = (Slot.SHIFT, Slot.LOG_TOTAL, Slot.MEAN)
Named = dict[Slot, Variable]


@elementwise
def _decayed(x: Expr, own_peak: Expr, peak: Expr) -> Expr:
    return x * s.exp(own_peak - s.where(peak == -math.inf, 0, peak))


@elementwise
def _normalized(y: Expr, total: Expr, *, masked: bool) -> Expr:
    return s.where((total == 0) & masked, 0, y / total)


class _Sweeps:
    """The launches for one call of attention."""

    def __init__(self, weighting: Weighting, context: Context, inputs: Sequence[Variable]) -> None:
        self.weighting, self.inputs, self.gpu = weighting, inputs, device.gpu_of(context)
        self.shape = scores_shape(inputs)
        self.has_softmax = weighting.normalizer is not Normalizer.NONE
        self.masked = weighting.normalizer is Normalizer.MASKED_SOFTMAX

    def forward(self) -> Named:
        """The result, and what its gradient needs."""
        (q, _, v), (*rows, keys) = self.inputs[:3], self.shape
        parts = self._parts(_FORWARD, rows[:-1]) if self.weighting.is_linear else Parts()
        made = {Slot.FIRST: _partial((*rows, v.shape[-1]), q.dtype, parts)}
        if self.has_softmax:
            made |= dict.fromkeys((Slot.PEAK, Slot.TOTAL), _partial((*rows, 1), _FLOAT, parts))
        draws = Spec((*rows[:-1], ceil_div(keys, 32), rows[-1]), np.uint32)
        is_small = draws.nbytes <= _MOST_DRAWS * q.size * q.dtype.itemsize
        if is_small and dropout_mask(self.weighting) is not None:
            made[Slot.DRAWS] = draws
        found = self._launch(_FORWARD, parts, {}, made)
        return found if parts.number == 1 else found | self._merged(found)

    def gradients(self, dy: Variable, trained: Sequence[int]) -> Variables:
        (q, k, v), by_queries = self.inputs[:3], self._from_forward(dy)
        each_query = Spec((*self.shape[:-1], 1), _FLOAT)
        statistics = dict.fromkeys(_STATISTICS if self.has_softmax else (), each_query)
        found = self._summed(_OF_QUERIES, by_queries, {Slot.FIRST: q}, statistics)
        dq = found.pop(Slot.FIRST)
        by_keys = {i: x for i, x in by_queries.items() if i in (Slot.DY, Slot.DRAWS)} | found
        if least_peak_of(self.weighting, visibility_of(self.weighting)) is not None:
            with widened():
                by_keys[Slot.LOWEST] = reduce("min", by_queries[Slot.PEAK], (q.ndim - 2,))
        dk, dv = self._summed(_OF_KEYS, by_keys, {Slot.FIRST: k, Slot.SECOND: v}).values()
        rest = (self._of_operand(position, by_queries, by_keys) for position in trained)
        return tuple(cast(x, q.dtype) for x in (dq, dk, dv, *rest))

    def _merged(self, parts: Named) -> Named:
        def total_of(x: Variable) -> Variable:
            return sum_to(x, x.shape[1:])

        y, merged = parts[Slot.FIRST], {}
        with widened():
            if self.has_softmax:
                own_peak = parts[Slot.PEAK]
                peak = views.reshape(reduce("max", own_peak, (0,)), own_peak.shape[1:])
                y, total = (total_of(_decayed(x, own_peak, peak)) for x in (y, parts[Slot.TOTAL]))
                merged = {Slot.PEAK: peak, Slot.TOTAL: total}
            y = _normalized(y, total, masked=self.masked) if self.has_softmax else total_of(y)
        return merged | {Slot.FIRST: cast(y, self.inputs[0].dtype)}

    def _from_forward(self, dy: Variable) -> Named:
        # The plan merges this launch with the equal one that gave the result.
        given = self.forward() | {Slot.DY: dy}
        y = given.pop(Slot.FIRST)
        if not self.has_softmax:
            return given
        if self.weighting.is_linear:
            return given | {Slot.Y: y}
        (mean,) = self._summed(Task(Goal.ROW_SUMS), given, {Slot.FIRST: given[Slot.PEAK]}).values()
        return given | {Slot.GIVEN_MEAN: mean}

    def _of_operand(self, position: int, by_queries: Named, by_keys: Named) -> Variable:
        shape, (*heads, queries, keys) = self.inputs[3 + position].shape, self.shape
        is_by_key = shape[-2] == 1 and shape[-1] > 1
        # This gradient may need tiles that forward skipped, for which no dropout bits were kept.
        given = dict(by_keys if is_by_key else by_queries)
        given.pop(Slot.DRAWS, None)
        if min(shape[-2:]) > 1:
            task = Task(Goal.PLACES, trained=position)
            parts = self._parts(task, shape[:-2], fewest_tiles=1)
            made = _partial(shape, _FLOAT, parts if parts.of_heads else Parts())
            (sums,) = self._launch(task, parts, given, {Slot.FIRST: made}).values()
        else:
            each_head = Spec((*heads, 1, keys) if is_by_key else (*heads, queries, 1), _FLOAT)
            task = Task(Goal.ROW_SUMS, is_by_key, position)
            (sums,) = self._summed(task, given, {Slot.FIRST: each_head}).values()
        with widened():
            return sum_to(sums, shape)

    def _summed(
        self,
        task: Task,
        given: Named,
        sums: Mapping[Slot, Spec | Variable],
        others: Mapping[Slot, Spec] = {},
    ) -> Named:
        """Each part of the sweep makes its share of the `sums`, which are then added up."""
        parts = self._parts(task, sums[Slot.FIRST].shape[:-2])
        made = {slot: _partial(y.shape, y.dtype, parts) for slot, y in sums.items()}
        found = self._launch(task, parts, given, made | dict(others))
        with widened():
            return found | {slot: sum_to(found[slot], y.shape) for slot, y in sums.items()}

    def _parts(self, task: Task, heads: Sequence[int], fewest_tiles: int = _FEWEST_TILES) -> Parts:
        """Enough parts to give every processor work, for a result that has these `heads`."""
        tiling, (rows, columns) = self._tiling(task), self.shape[-2:][:: -1 if task.by_keys else 1]
        blocks = math.prod(heads) * ceil_div(rows, ROWS)
        wanted = most(1, self.gpu.processors * tiling.resident // blocks)
        tiles = ceil_div(columns, tiling.columns)
        of_columns = least(wanted, most(1, tiles // fewest_tiles))
        of_heads = least(wanted, math.prod(self.shape[:-2]) // math.prod(heads))
        if of_heads > 2 * of_columns and columns <= LONGEST_SWEEP:
            return Parts(of_heads, True)
        each = least(ceil_div(tiles, of_columns), LONGEST_SWEEP // tiling.columns)
        return Parts(ceil_div(tiles, each))

    def _tiling(self, task: Task) -> Tiling:
        tiling = _tiling_for(task, self.gpu, self.inputs)
        assert tiling is not None
        return tiling

    def _launch(self, task: Task, parts: Parts, given: Named, made: dict[Slot, Spec]) -> Named:
        sweep = Sweep(self.weighting, task, self._tiling(task), parts, list(given), made)
        outputs = BUILDER.get().call(sweep, (*self.inputs, *given.values()))
        return dict(zip(made, outputs, strict=True))


def _partial(shape: Shape, dtype: np.dtype, parts: Parts) -> Spec:
    return Spec(shape, dtype) if parts.number == 1 else Spec((parts.number, *shape), _FLOAT)


def _tiling_for(task: Task, gpu: device.Gpu, inputs: Sequence[Spec | Variable]) -> Tiling | None:
    q, _, v = inputs[:3]
    depth, width = q.shape[-1], v.shape[-1]
    results = {_FORWARD: [width], _OF_QUERIES: [depth], _OF_KEYS: [depth, width]}.get(task, [])
    return choose_tiling(gpu, q.dtype, (depth, width), results, task != _FORWARD)


class AttentionCuda(Attention, extension="cuda", dtypes=_TYPES):
    def accepts(self, inputs: Specs) -> bool:
        (q, _, v), gpu = inputs[:3], device.gpu_of(self.context)
        if gpu.capability < _OLDEST_CAPABILITY or max(q.shape[-1], v.shape[-1]) > _WIDEST_HEAD:
            return False
        *heads, queries, keys = scores_shape(inputs)
        if queries * keys < _FEWEST_SCORES and math.prod(heads) > _MOST_TINY_HEADS:
            return False
        can_cut = self.weighting.is_linear or keys <= LONGEST_SWEEP
        return can_cut and _tiling_for(_OF_KEYS, gpu, inputs) is not None

    def expand(self, inputs: Variables) -> Variables:
        return (_Sweeps(self.weighting, self.context, inputs).forward()[Slot.FIRST],)


class AttentionGradientCuda(AttentionGradient, extension="cuda", dtypes=_TYPES):
    def expand(self, inputs: Variables) -> Variables:
        sweeps = _Sweeps(self.weighting, self.context, inputs[:-1])
        return sweeps.gradients(inputs[-1], self.trained)
