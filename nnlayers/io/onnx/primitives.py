"""The ONNX operators for each primitive Function."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlayers.functions.convolutions.convolution import ConvolutionForward, ConvolutionInputGrad
from nnlayers.functions.convolutions.pooling import MaxPool, SpreadToWindows, SumPool
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.functions.indexing.gathering import LastWriter
from nnlayers.functions.indexing.rows import AddRows, TakeRows
from nnlayers.functions.indexing.sorting import ArgSort
from nnlayers.functions.linalg.decompositions import Determinant
from nnlayers.functions.linalg.products import MatMul
from nnlayers.functions.losses.softmax import LogSoftmax, Softmax
from nnlayers.functions.reductions.reduction import ArgExtreme
from nnlayers.functions.reductions.scans import Scan
from nnlayers.graph import views
from nnlayers.graph.elementwise import Arange, Elementwise
from nnlayers.graph.function import Function
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import DType, Shape, Spec, is_float
from nnlayers.io.onnx import formulas
from nnlayers.io.onnx.formulas import keeping_nan, nan_flags, reduced
from nnlayers.io.onnx.sketch import Sketch, Tensor
from nnlayers.ir.expression import arguments_of


class Operand(NamedTuple):
    tensor: Tensor
    shape: Shape
    dtype: DType


#: Takes the sketch, the function, its first output's Spec and its operands.
Rule = Callable[..., Tensor | list[Tensor]]
RULES: dict[type[Function], Rule] = {}

# Runtimes fuse these into the layer before them, which they do not for an equal expression.
_ACTIVATIONS = {"ReLU": "Relu", "Sigmoid": "Sigmoid"}
_BEFORE_THE_FIRST = np.iinfo(np.int64).min


def _translates(*functions: type[Function]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


@_translates(Elementwise)
def _elementwise(sketch: Sketch, f: Elementwise, y: Spec, *inputs: Operand) -> list[Tensor]:
    if f.name in _ACTIVATIONS and len(inputs) == len(f.values) == 1 and is_float(y.dtype):
        return [
            sketch(_ACTIVATIONS[f.name], sketch.cast(inputs[0].tensor, inputs[0].dtype, y.dtype))
        ]
    results = []
    tensors = formulas.translate(sketch, f.values, [(x.tensor, x.dtype) for x in inputs])
    for tree, tensor in zip(f.values, tensors, strict=True):
        if f.dtype is not None:
            tensor = sketch.cast(tensor, formulas.DTYPES[tree.kind], f.dtype)
        reached = np.broadcast_shapes(*(inputs[e.payload].shape for e in arguments_of([tree])))
        whole = reached == y.shape
        results.append(tensor if whole else sketch("Expand", tensor, sketch.constant(y.shape)))
    return results


@_translates(Arange)
def _arange(sketch: Sketch, f: Arange, y: Spec) -> Tensor:
    return sketch.arange(f.size)


@_translates(Reduce)
def _reduce(sketch: Sketch, f: Reduce, y: Spec, x: Operand) -> Tensor:
    values = sketch.cast(x.tensor, x.dtype, y.dtype)
    return reduced(sketch, f.op, values, y.dtype, f.axes) if f.axes else values


@_translates(views.Alias)
def _alias(sketch: Sketch, f: views.Alias, y: Spec, x: Operand) -> Tensor:
    return x.tensor


@_translates(views.Reshape)
def _reshape(sketch: Sketch, f: views.Reshape, y: Spec, x: Operand) -> Tensor:
    return sketch.reshape(x.tensor, y.shape)


@_translates(views.Transpose)
def _transpose(sketch: Sketch, f: views.Transpose, y: Spec, x: Operand) -> Tensor:
    return sketch("Transpose", x.tensor, perm=f.axes)


@_translates(views.Broadcast)
def _broadcast(sketch: Sketch, f: views.Broadcast, y: Spec, x: Operand) -> Tensor:
    return sketch("Expand", x.tensor, sketch.constant(y.shape))


@_translates(views.Window)
def _window(sketch: Sketch, f: views.Window, y: Spec, x: Operand) -> Tensor:
    return _sliced(sketch, x.tensor, x.shape, f.region)


def _sliced(sketch: Sketch, tensor: Tensor, shape: Shape, region: views.Region) -> Tensor:
    cuts = [
        (r.start, r.stop if r.stop >= 0 else _BEFORE_THE_FIRST, axis, r.step)
        if r
        else (0, 0, axis, 1)
        for axis, r in enumerate(region)
        if r != range(shape[axis])
    ]
    return (
        sketch("Slice", tensor, *map(sketch.constant, zip(*cuts, strict=True))) if cuts else tensor
    )


@_translates(views.Assemble)
def _assemble(sketch: Sketch, f: views.Assemble, y: Spec, *inputs: Operand) -> Tensor:
    pieces = [
        (sketch.cast(x.tensor, x.dtype, y.dtype), region)
        for x, region in zip(inputs, f.regions, strict=True)
        if all(region)
    ]
    tensors, regions = [piece[0] for piece in pieces], [piece[1] for piece in pieces]
    if len(pieces) == 1 and all(r.step == 1 for r in regions[0]):
        after = [n - r.stop for n, r in zip(y.shape, regions[0], strict=True)]
        pads = sketch.constant([r.start for r in regions[0]] + after)
        return (
            sketch("Pad", tensors[0], pads, sketch.constant(f.fill, y.dtype))
            if y.ndim
            else tensors[0]
        )
    for axis in range(y.ndim):
        if _line_up(regions, y.shape, axis):
            return sketch("Concat", *tensors, axis=axis)
    places = sketch.reshape(sketch.arange(y.size), y.shape)
    flat = sketch.full([y.size], f.fill, y.dtype)
    for tensor, region in pieces:
        own = _sliced(sketch, places, y.shape, region)
        flat = sketch(
            "ScatterElements", flat, sketch.reshape(own, [-1]), sketch.reshape(tensor, [-1])
        )
    return sketch.reshape(flat, y.shape)


def _line_up(regions: Sequence[views.Region], shape: Shape, axis: int) -> bool:
    """Whether the regions fill `shape`, one after the other along `axis`."""
    ends = [0, *itertools.accumulate(len(region[axis]) for region in regions)]
    expected = [
        tuple(range(*span) if i == axis else range(n) for i, n in enumerate(shape))
        for span in itertools.pairwise(ends)
    ]
    return ends[-1] == shape[axis] > 0 and list(regions) == expected


@_translates(MatMul)
def _matmul(sketch: Sketch, f: MatMul, y: Spec, a: Operand, b: Operand) -> Tensor:
    return sketch("MatMul", a.tensor, b.tensor)


@_translates(Softmax, LogSoftmax)
def _softmax(sketch: Sketch, f: Softmax | LogSoftmax, y: Spec, x: Operand) -> Tensor:
    return sketch(f.name, x.tensor, axis=f.axis)


def _overhang(windows: Windows) -> list[int]:
    """How far the last window reaches past the input on each axis. It may stop short."""
    return [
        (m - 1) * s + d * (k - 1) + 1 - p - n for n, m, k, s, p, d in zip(*windows, strict=True)
    ]


def _geometry(windows: Windows) -> dict[str, Any]:
    after = (max(n, 0) for n in _overhang(windows))
    pads = (*windows.pad, *after)
    return {"kernel_shape": windows.kernel, "strides": windows.stride, "pads": pads}


@_translates(ConvolutionForward)
def _convolution(sketch: Sketch, f: ConvolutionForward, y: Spec, x: Operand, w: Operand) -> Tensor:
    geometry, windows = _geometry(f.windows), f.windows
    # Equal padding at both ends is what runtimes are fastest at.
    if all(
        0 <= p - n < s
        for p, n, s in zip(windows.pad, _overhang(windows), windows.stride, strict=True)
    ):
        geometry["pads"] = windows.pad * 2
    return sketch(
        "Conv", x.tensor, w.tensor, group=f.groups, dilations=windows.dilation, **geometry
    )


@_translates(ConvolutionInputGrad)
def _deconvolution(
    sketch: Sketch, f: ConvolutionInputGrad, y: Spec, x: Operand, w: Operand
) -> Tensor:
    return _spread(sketch, x.tensor, w.tensor, f.windows, f.groups)


@_translates(SpreadToWindows)
def _spread_to_windows(sketch: Sketch, f: SpreadToWindows, y: Spec, x: Operand) -> Tensor:
    ones = sketch.full((y.shape[1], 1, *f.windows.kernel), 1, y.dtype)
    return _spread(sketch, x.tensor, ones, f.windows, y.shape[1])


def _spread(sketch: Sketch, x: Tensor, w: Tensor, windows: Windows, groups: int) -> Tensor:
    y = sketch(
        "ConvTranspose", x, w, group=groups, dilations=windows.dilation, **_geometry(windows)
    )
    missing = [max(-n, 0) for n in _overhang(windows)]
    if not any(missing):
        return y
    return sketch("Pad", y, sketch.constant([0] * (len(missing) + 4) + missing))


def _pooled(
    sketch: Sketch, op: str, x: Operand, windows: Windows, fill: float, **more: int
) -> Tensor:
    geometry, tensor, count = _geometry(windows), x.tensor, len(windows.kernel)
    pads = geometry["pads"]
    if any(p >= k for p, k in zip(pads, windows.kernel * 2, strict=True)):  # ONNX forbids that.
        widths = sketch.constant([0, 0, *pads[:count], 0, 0, *pads[count:]])
        tensor = sketch("Pad", tensor, widths, sketch.constant(fill, x.dtype))
        tensor = sketch("Expand", tensor, sketch.constant([1]))  # Or runtimes fold it back in.
        del geometry["pads"]
    return sketch(op, tensor, **geometry, **more)


@_translates(MaxPool)
def _max_pool(sketch: Sketch, f: MaxPool, y: Spec, x: Operand) -> list[Tensor]:
    taps = sketch(None, reason="it needs the places of pooled maxima")

    def pooled(tensor: Tensor) -> Tensor:
        return _pooled(sketch, "MaxPool", x._replace(tensor=tensor), f.windows, -math.inf)

    return [keeping_nan(sketch, pooled(x.tensor), pooled(nan_flags(sketch, x.tensor))), taps]


@_translates(SumPool)
def _sum_pool(sketch: Sketch, f: SumPool, y: Spec, x: Operand) -> Tensor:
    means = _pooled(sketch, "AveragePool", x, f.windows, 0, count_include_pad=1)
    return sketch("Mul", means, sketch.constant(f.windows.taps, y.dtype))


@_translates(TakeRows)
def _take_rows(sketch: Sketch, f: TakeRows, y: Spec, table: Operand, index: Operand) -> Tensor:
    return sketch("Gather", table.tensor, index.tensor)


@_translates(AddRows)
def _add_rows(sketch: Sketch, f: AddRows, y: Spec, values: Operand, index: Operand) -> Tensor:
    rows = sketch("Expand", sketch.reshape(index.tensor, [-1, 1]), sketch.constant(values.shape))
    zeros = sketch.full(y.shape, 0, y.dtype)
    terms = sketch.cast(values.tensor, values.dtype, y.dtype)
    return sketch("ScatterElements", zeros, rows, terms, reduction="add")


@_translates(LastWriter)
def _last_writer(sketch: Sketch, f: LastWriter, y: Spec, index: Operand) -> Tensor:
    none, writers = sketch.full(y.shape, -1, y.dtype), sketch.arange(index.shape[0])
    return sketch("ScatterElements", none, index.tensor, writers, reduction="max")


@_translates(ArgExtreme)
def _arg_extreme(sketch: Sketch, f: ArgExtreme, y: Spec, x: Operand) -> Tensor:
    index = sketch(f"Arg{f.op.capitalize()}", _keys(sketch, x), axis=-1)
    if not is_float(x.dtype):
        return index
    flags = nan_flags(sketch, x.tensor)
    has_nan = sketch.cast(sketch("ReduceMax", flags, sketch.constant([-1])), np.float32, bool)
    return sketch("Where", has_nan, sketch("ArgMax", flags, axis=-1), index)


def _keys(sketch: Sketch, x: Operand) -> Tensor:
    return x.tensor if is_float(x.dtype) else sketch.cast(x.tensor, x.dtype, np.int64)


@_translates(ArgSort)
def _arg_sort(sketch: Sketch, f: ArgSort, y: Spec, x: Operand) -> Tensor:
    def order_of(keys: Tensor) -> Tensor:
        length = sketch.constant(x.shape[-1:])
        return sketch.several("TopK", 2, keys, length, largest=int(f.descending))[1]

    if not is_float(x.dtype):
        return order_of(_keys(sketch, x))
    # ONNX gives NaN no place in the order. Its sort is stable, so a second one can move them.
    zero = sketch.constant(0, x.dtype)
    first = order_of(sketch("Where", sketch("IsNaN", x.tensor), zero, x.tensor))
    second = order_of(sketch("GatherElements", nan_flags(sketch, x.tensor), first, axis=-1))
    return sketch("GatherElements", first, second, axis=-1)


@_translates(Scan)
def _scan(sketch: Sketch, f: Scan, y: Spec, x: Operand, *factors: Operand) -> Tensor:
    if f.op != "sum":
        return sketch(None, reason="ONNX has no running product")
    return sketch(
        "CumSum",
        sketch.cast(x.tensor, x.dtype, y.dtype),
        sketch.constant(1),
        reverse=int(f.reverse),
    )


@_translates(Determinant)
def _determinant(sketch: Sketch, f: Determinant, y: Spec, x: Operand) -> Tensor:
    if f.log:  # The determinant itself soon overflows.
        return sketch(None, reason="ONNX has no logarithm of a determinant")
    return sketch("Det", x.tensor)
