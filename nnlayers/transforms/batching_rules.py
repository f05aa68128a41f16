"""For each primitive, how to compute it for all samples of a `vmap` at once.

A rule takes the Function and a Batch for each input, of which at least one is mapped. It returns
each output's samples in turn, under any shape, or None if it does not cover this call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nnlayers.functions.convolutions import pooling
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionWeightGrad,
)
from nnlayers.functions.indexing.gathering import LastWriter
from nnlayers.functions.indexing.rows import AddRows, TakeRows
from nnlayers.functions.indexing.segments import WinningRows
from nnlayers.functions.indexing.sorting import ArgSort
from nnlayers.functions.linalg.decompositions import Adjugate, Cholesky, Determinant, Inverse
from nnlayers.functions.linalg.products import MatMul
from nnlayers.functions.losses.softmax import Softmax
from nnlayers.functions.normalization.normalize import Moments
from nnlayers.functions.reductions.reduction import ArgExtreme, Extreme
from nnlayers.functions.reductions.scans import Scan
from nnlayers.functions.sequence.rnn_cells import Recurrence
from nnlayers.functions.signal.fft import Fourier
from nnlayers.functions.vision.nms import Suppress
from nnlayers.functions.vision.roi_align import PoolRegions, SpreadRegions
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Elementwise, cast, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Function
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Int
from nnlayers.transforms.batch import Batch, unmerged
from nnlayers.transforms.sample_gradients import SampleWeightGrads

Rule = Callable[..., Variable | Sequence[Variable] | None]
R = TypeVar("R", bound=Rule)

#: By the exact class, since a subclass may compute something else.
RULES: dict[type[Function], Rule] = {}


def rule(*classes: type[Function]) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(classes, function))
        return function

    return register


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


@rule(views.Alias, ArgExtreme, Extreme, ArgSort)
@rule(Fourier, Inverse, Adjugate, Determinant, Cholesky)
def _with_any_leading_axes(function: Function, x: Batch) -> Any:
    return function(x.value)


@rule(Scan, Suppress, pooling.MaxPool, pooling.SumPool)
@rule(pooling.SpreadToTaps, pooling.PickTaps, pooling.SpreadToWindows)
def _with_a_batch_axis(function: Function, *inputs: Batch) -> Any:
    return function(*(x.merged() for x in inputs))


@rule(Elementwise)
def _elementwise(function: Elementwise, *inputs: Batch) -> Any:
    ndim = max(len(x.shape) for x in inputs)
    return function(*(x.aligned(ndim) for x in inputs))


@rule(Reduce)
def _reduce(function: Reduce, x: Batch) -> Any:
    return Reduce(function.op, _shifted(function.axes))(x.value)


@rule(Softmax)
def _softmax(function: Softmax, x: Batch) -> Any:
    return Softmax(function.axis + 1)(x.value)


@rule(Moments)
def _moments(function: Moments, x: Batch) -> Any:
    return Moments(_shifted(function.axes))(x.value)


@rule(views.Reshape)
def _reshape(function: views.Reshape, x: Batch) -> Any:
    return x.value


@rule(views.Transpose)
def _transpose(function: views.Transpose, x: Batch) -> Any:
    return views.transpose(x.value, [0, *(axis % len(x.shape) + 1 for axis in function.axes)])


@rule(views.Broadcast)
def _broadcast(function: views.Broadcast, x: Batch) -> Any:
    return views.broadcast(x.aligned(len(function.shape)), (x.size, *function.shape))


@rule(views.Window)
def _window(function: views.Window, x: Batch) -> Any:
    return views.Window((range(x.size), *function.region))(x.value)


@rule(views.Assemble)
def _assemble(function: views.Assemble, *parts: Batch) -> Any:
    size = parts[0].size
    regions = [(range(size), *region) for region in function.regions]
    assemble = views.Assemble((size, *function.shape), regions, function.fill)
    return assemble(*(part.stacked() for part in parts))


@rule(MatMul)
def _matmul(function: MatMul, a: Batch, b: Batch) -> Any:
    rows, columns = len(a.shape) - 2, len(a.shape) - 1
    if not b.mapped:
        return unmerged(function(a.merged(rows), b.value), rows, a.size)
    if not a.mapped:
        return unmerged(function(a.value, b.merged(columns)), columns, a.size)
    if a.shape[-1] == 1:  # As a formula, an outer product fuses with whatever reads it.
        return cast(a.value, CONTEXT.get().dtype) * cast(b.value, CONTEXT.get().dtype)
    return function(a.value, b.value) if rows == 0 else function(a.merged(), b.merged())


@rule(ConvolutionForward, ConvolutionInputGrad)
def _convolution(function: ConvolutionForward | ConvolutionInputGrad, x: Batch, w: Batch) -> Any:
    if not w.mapped:
        return function(x.merged(), w.value)
    grouped = type(function)(function.windows, function.groups * x.size)
    return unmerged(grouped(x.merged(1), w.merged()), 1, x.size)


@rule(ConvolutionWeightGrad)
def _weight_gradient(function: ConvolutionWeightGrad, x: Batch, dy: Batch) -> Any:
    return SampleWeightGrads(function.windows, function.groups, x.size)(x.merged(), dy.merged())


@rule(Recurrence)
def _recurrence(function: Recurrence, projected: Batch, weight: Batch, *states: Batch) -> Any:
    if weight.mapped:
        return None
    outputs = function(projected.merged(1), weight.value, *(state.merged() for state in states))
    # Time comes before the batch in all but the last states.
    return [unmerged(y, int(y.ndim > 2), weight.size) for y in outputs]


@elementwise
def _moved_on(index: Int, sample: Int, *, step: int) -> Int:
    return index + sample * step


def _merged_index(index: Batch, rows: int) -> Variable:
    """Each sample's indices (M,) into its own `rows` rows, as indices into those of all."""
    moved = _moved_on(index.value, positions((index.size, 1), 0), step=rows)
    return views.reshape(moved, (moved.size,))


@rule(TakeRows)
def _take_rows(function: TakeRows, table: Batch, index: Batch) -> Any:
    if not table.mapped:
        return function(table.value, index.merged())
    return function(table.merged(), _merged_index(index, table.shape[0]))


@rule(AddRows)
def _add_rows(function: AddRows, values: Batch, index: Batch) -> Any:
    add_rows = AddRows(function.rows * index.size)
    return add_rows(values.merged(), _merged_index(index, function.rows))


@elementwise
def _moved_back(writer: Int, sample: Int, *, step: int) -> Int:
    return s.where(writer < 0, writer, writer - sample * step)


@rule(LastWriter)
def _last_writer(function: LastWriter, index: Batch) -> Any:
    writer = LastWriter(function.rows * index.size)(_merged_index(index, function.rows))
    writer = unmerged(writer, 0, index.size)
    return _moved_back(writer, positions(writer.shape, 0), step=index.shape[0])


@rule(WinningRows)
def _winning_rows(function: WinningRows, values: Batch, index: Batch) -> Any:
    merged = WinningRows(function.rows * index.size, function.least)
    winners = unmerged(merged(values.merged(), _merged_index(index, function.rows)), 0, index.size)
    return _moved_back(winners, positions(winners.shape, 0), step=index.shape[0])


@rule(PoolRegions, SpreadRegions)
def _regions(function: PoolRegions | SpreadRegions, x: Batch, image: Batch, corners: Batch) -> Any:
    images, bins = ((x.size * shape[0], *shape[1:]) for shape in (function.images, function.bins))
    merged = type(function)(images, bins, function.samples)
    return merged(x.merged(), _merged_index(image, function.images[0]), corners.merged())
