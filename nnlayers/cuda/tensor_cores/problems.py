"""Matrix products and the three parts of a convolution, as one kind of problem."""

from __future__ import annotations

import itertools
import math
from typing import Any, ClassVar, NamedTuple

from nnlayers.cuda import device
from nnlayers.cuda.kernel import VECTOR_BYTES, ceil_div
from nnlayers.functions.convolutions.convolution import (
    ConvolutionForward,
    ConvolutionInputGrad,
    ConvolutionWeightGrad,
)
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.functions.linalg.products import MatMul, leading_stride
from nnlayers.graph.context import Context
from nnlayers.graph.function import Specs
from nnlayers.graph.spec import DType, Shape, Spec, channels_last
from nnlayers.plan.family import shares_kernels

#: A tile takes its operands in lines of this many bytes.
LINE_BYTES = 128
#: Smaller products gain nothing from tiles as large as those of tensor cores.
FEWEST_FLOPS = 1 << 28
_TYPES = ("bfloat16", "half", "tf32")
_OLDEST_CAPABILITY = 80
_LARGEST_EXTENT = 1 << 30
#: Tables of the taps, and of the offsets within a stride, lie in constant memory.
_MOST_TAPS = 1024
_LARGEST_SHIFT = 2**16 - 1


class Gather(NamedTuple):
    """Windows over three axes of channels-last images. Outside `frame` lie zeros."""

    frame: Shape
    #: How many windows there are, where the first starts, and how far apart they lie.
    grid: Shape
    start: Shape
    stride: Shape
    #: Each tap's place in its window.
    shifts: tuple[Shape, ...]


class Operand(NamedTuple):
    """`layers` of `lines` of `inner` contiguous elements."""

    inner: int
    lines: int
    layers: int
    line_stride: int
    layer_stride: int
    along_k: bool
    #: Whether each line starts and ends with a whole vector.
    aligned: bool

    @property
    def reach(self) -> int:
        return self.inner + self.lines * self.line_stride + self.layers * self.layer_stride


class Images(NamedTuple):
    """A result whose rows are pixels. Those at one offset within their `cell` are a batch."""

    extents: Shape
    cell: Shape
    #: For each batch, the filters' tap that each of its windows' taps meets.
    taps: tuple[tuple[int, ...], ...]


class Problem(NamedTuple):
    """`batches` products of (m, k) by (k, n), with k in `steps` of one line."""

    dtype: DType
    batches: int
    m: int
    n: int
    steps: int
    a: Operand
    b: Operand
    #: If given, `a`'s lines are these windows and its layers their taps.
    gather: Gather | None = None
    images: Images | None = None
    #: Whether `a` is the second input.
    swapped: bool = False

    @property
    def depth(self) -> int:
        return LINE_BYTES // self.dtype.itemsize

    @property
    def flops(self) -> int:
        """Those of the padding too."""
        return 2 * self.batches * self.m * self.n * self.steps * self.depth

    @property
    def is_transposed(self) -> bool:
        """Whether the result lies by columns, as the gradient of filters with several taps does."""
        return self.gather is not None and self.images is None


class HasRival:
    """A base for a product or a convolution's part whose stages own kernels may replace."""

    #: Whether a library runs it, so that only a timing can tell which is faster.
    by_library: ClassVar[bool] = False


def has_tensor_cores(context: Context) -> bool:
    """Whether its type and its GPU allow them."""
    return context.type_config in _TYPES and device.gpu_of(context).capability >= _OLDEST_CAPABILITY


def suits_tensor_cores(context: Context, flops: int) -> bool:
    """Our kernels are compiled for one shape, so a family's further shapes do without."""
    return not shares_kernels() and flops >= FEWEST_FLOPS and has_tensor_cores(context)


def large_problem(function: Any, inputs: Specs, result: Spec) -> Problem | None:
    """What `function` computes from arrays that lie as these do, if that suits tensor cores."""
    if not suits_tensor_cores(function.context, function.flops(inputs, (result,))):
        return None
    problem = None
    if isinstance(function, MatMul):
        problem = _matrix_product(*inputs) if result.has_order() else None
    elif isinstance(function, ConvolutionForward | ConvolutionInputGrad | ConvolutionWeightGrad):
        dense = all(x.has_order(channels_last(x.ndim)) for x in (*inputs, result))
        windows = function.windows
        fits = (
            len(windows.kernel) <= 3 and max(windows.taps, math.prod(windows.stride)) <= _MOST_TAPS
        )
        if dense and fits and function.groups == 1:
            problem = _convolution(function, *function.roles_of(inputs, (result,)))
    if problem is None or any(x.dtype != result.dtype for x in inputs):
        return None
    extents = (problem.batches * problem.m, problem.n, problem.steps * problem.depth)
    shifts = itertools.chain(*problem.gather.shifts) if problem.gather else ()
    small = max(extents) < _LARGEST_EXTENT and max(shifts, default=0) <= _LARGEST_SHIFT
    return problem if small and min(problem.m, problem.n) > 1 else None


def _operand(x: Spec, extents: Shape, strides: Shape, along_k: bool) -> Operand:
    """`extents` and `strides` are given from the lines' elements outwards."""
    (inner, lines, layers), (line_stride, layer_stride) = extents, strides
    layers = layers if layer_stride else 1
    steps = [n * x.dtype.itemsize for n in (inner, line_stride, layer_stride * (layers > 1))]
    aligned = math.gcd(x.alignment, *steps) % VECTOR_BYTES == 0
    return Operand(inner, lines, layers, line_stride, layer_stride * (layers > 1), along_k, aligned)


def _matrix_product(a: Spec, b: Spec) -> Problem | None:
    operands = []
    for x, k_is_last in ((a, True), (b, False)):
        if (found := leading_stride(x)) is None:
            return None
        transposed, line_stride = found
        batches, rows, columns = (1, *x.shape)[-3:]
        extents = (rows, columns, batches) if transposed else (columns, rows, batches)
        strides = line_stride, (0, *x.strides)[-3]
        operands.append(_operand(x, extents, strides, along_k=k_is_last != transposed))
    batches, m, k = (1, *a.shape)[-3:]
    return Problem(a.dtype, batches, m, b.shape[-1], _steps(k, a), operands[0], operands[1])


def _steps(k: int, x: Spec) -> int:
    return ceil_div(k * x.dtype.itemsize, LINE_BYTES)


def _convolution(
    part: ConvolutionForward | ConvolutionInputGrad | ConvolutionWeightGrad,
    x: Spec,
    w: Spec,
    y: Spec,
) -> Problem:
    windows, (maps, channels), count = part.windows.in_3d(), w.shape[:2], x.shape[0]
    taps, pixels = windows.taps, y.size // maps
    pointwise = windows.input == windows.output and not any(windows.pad)
    pointwise = pointwise and taps == max(windows.stride) == 1

    def rows_of(array: Spec, lines: int, along_k: bool) -> Operand:
        return _operand(array, (array.shape[1], lines, 1), (array.shape[1], 0), along_k)

    def filters(along_k: bool) -> Operand:
        return _operand(w, (channels, maps, taps), (taps * channels, channels), along_k)

    if isinstance(part, ConvolutionWeightGrad):
        image, dy, steps = rows_of(x, pixels, False), rows_of(y, pixels, False), _steps(pixels, x)
        if pointwise:
            return Problem(x.dtype, 1, maps, channels, steps, dy, image, swapped=True)
        m = taps * _steps(channels, x) * LINE_BYTES // x.dtype.itemsize
        return Problem(x.dtype, 1, m, maps, steps, image, dy, _forward_windows(windows)[0])

    forward = isinstance(part, ConvolutionForward)
    gather, images = _forward_windows(windows) if forward else _backward_windows(windows)
    source, n, m = (
        x if forward else y,
        maps if forward else channels,
        count * math.prod(gather.grid),
    )
    steps = max(map(len, images.taps)) * _steps(source.shape[1], source)
    plain = Problem(
        x.dtype, len(images.taps), m, n, steps, rows_of(source, m, True), filters(forward)
    )
    return plain if pointwise else plain._replace(gather=gather, images=images)


def _forward_windows(windows: Windows) -> tuple[Gather, Images]:
    reaches = (range(0, k * d, d) for k, d in zip(windows.kernel, windows.dilation, strict=True))
    start, shifts = tuple(-p for p in windows.pad), tuple(itertools.product(*reaches))
    gather = Gather(windows.input, windows.output, start, windows.stride, shifts)
    return gather, Images(windows.output, (1, 1, 1), (tuple(range(windows.taps)),))


def _backward_windows(windows: Windows) -> tuple[Gather, Images]:
    """Input `j * stride + offset` meets output `j + move` through the taps of that offset."""
    cell = itertools.product(*map(range, windows.stride))
    moves: dict[Shape, dict[int, Shape]] = {offsets: {} for offsets in cell}
    for tap, place in enumerate(itertools.product(*map(range, windows.kernel))):
        axes = zip(place, windows.dilation, windows.pad, windows.stride, strict=True)
        back, offsets = zip(*(divmod(k * d - p, s) for k, d, p, s in axes), strict=True)
        moves[offsets][tap] = tuple(-n for n in back)
    in_turn = [move for own in moves.values() for move in own.values()]
    start = tuple(map(min, zip(*in_turn, strict=True)))
    shifts = tuple(tuple(a - b for a, b in zip(move, start, strict=True)) for move in in_turn)
    grid = tuple(map(ceil_div, windows.input, windows.stride))
    gather = Gather(windows.output, grid, start, (1, 1, 1), shifts)
    return gather, Images(windows.input, windows.stride, tuple(map(tuple, moves.values())))
