"""Functions that move no data: in a plan, each is its input under other strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from nnlayers.graph.function import INDEX_DTYPE, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.spec import Order, Shape, Spec, as_axis, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir.spans import length, sliced, span
from nnlayers.ir.symbols import as_int


class View(Function):
    roles = (Role.STORED,)

    def restride(self, x: Spec) -> tuple[Shape, int] | None:
        """The output's strides and its offset from `x`, or None if `x` must be copied first."""
        raise NotImplementedError


class Alias(View):
    """The same values as a new Variable. With `is_index`, they must arrive with all digits."""

    def __init__(self, blocks_gradient: bool = False, is_index: bool = False) -> None:
        self.blocks_gradient, self.is_index = blocks_gradient, is_index

    def setup(self, inputs: Specs) -> Specs:
        return inputs

    def restride(self, x: Spec) -> tuple[Shape, int]:
        return x.strides, 0

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (None,) if self.blocks_gradient else grads


class Reshape(View):
    """The same elements in C order under `shape`, in which one size may be -1.

    In the user's graph, its output is the storage of its input.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(map(as_int, shape))

    def setup(self, inputs: Specs) -> Specs:
        (x,) = inputs
        known = math.prod(n for n in self.shape if n != -1)
        shape = tuple(x.size // max(known, 1) if n == -1 else n for n in self.shape)
        if self.shape.count(-1) > 1 or any(n < 0 for n in shape) or math.prod(shape) != x.size:
            raise ValueError(f"reshape: x of shape {x.shape} cannot take shape {self.shape}")
        self.shape = shape
        return (Spec(shape, x.dtype),)

    def restride(self, x: Spec) -> tuple[Shape, int] | None:
        axes = [(n, step) for n, step in zip(x.shape, x.strides, strict=True) if n != 1]
        strides, left, step = [], 1, 1
        for n in reversed(self.shape):
            if left == 1 and n > 1:
                left, step = axes.pop()
            while left % n:
                outer, outer_step = axes.pop()
                if outer_step != left * step:
                    return None
                left *= outer
            strides.append(step)
            left, step = left // n, step * n
        return tuple(reversed(strides)), 0

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (reshape(grads[0], inputs[0].shape),)


class Transpose(View):
    """Output axis `i` is input axis `axes[i]`."""

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = tuple(int(axis) for axis in axes)

    def setup(self, inputs: Specs) -> Specs:
        (x,) = inputs
        axes = tuple(as_axis(axis, x.ndim, "transpose: axis") for axis in self.axes)
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"transpose: axes {self.axes} must name each axis of {x.shape} once")
        self.axes = axes
        return (Spec((x.shape[axis] for axis in axes), x.dtype),)

    def restride(self, x: Spec) -> tuple[Shape, int]:
        return tuple(x.strides[axis] for axis in self.axes), 0

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (transpose(grads[0], [self.axes.index(i) for i in range(len(self.axes))]),)


class Broadcast(View):
    """Repeat axes of size 1, and add leading axes, as NumPy does."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(map(as_int, shape))

    def setup(self, inputs: Specs) -> Specs:
        (x,) = inputs
        pairs = zip(x.shape[::-1], self.shape[::-1], strict=False)
        if x.ndim > len(self.shape) or any(n not in (1, m) or m < 0 for n, m in pairs):
            raise ValueError(f"broadcast: x of shape {x.shape} cannot take shape {self.shape}")
        return (Spec(self.shape, x.dtype),)

    def restride(self, x: Spec) -> tuple[Shape, int]:
        return broadcast_strides(x.shape, x.strides, len(self.shape)), 0

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return grads


Region = tuple[range, ...]


def region_strides(region: Region, strides: Shape) -> tuple[Shape, int]:
    pairs = list(zip(region, strides, strict=True))
    return tuple(r.step * step for r, step in pairs), sum(r.start * step for r, step in pairs)


class Window(View):
    """The elements at one range of positions on each axis."""

    def __init__(self, region: Region) -> None:
        self.region = region

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(map(length, self.region), inputs[0].dtype),)

    def restride(self, x: Spec) -> tuple[Shape, int]:
        return region_strides(self.region, x.strides)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (Assemble(inputs[0].shape, (self.region,))(grads[0]),)


class Assemble(Function):
    """An array of `fill`, with each input at its region. The regions must not overlap.

    A plan writes the inputs straight into windows of the output, so this has no `forward`.
    """

    roles = (Role.DATA,)

    def __init__(
        self, shape: Shape, regions: Sequence[Region], fill: float = 0, order: Order | None = None
    ) -> None:
        self.shape, self.regions, self.fill = tuple(shape), tuple(regions), fill
        #: The layout that its reader wants, if that is known; by default it follows the inputs.
        self.order = order

    def setup(self, inputs: Specs) -> Specs:
        dtypes = {x.dtype for x in inputs}
        if any(map(is_float, dtypes)) or not float(self.fill).is_integer():
            return (Spec(self.shape, self.context.dtype),)
        dtype = dtypes.pop()
        fits = not dtypes and 0 <= self.fill <= (1 if dtype.kind == "b" else 127)
        return (Spec(self.shape, dtype if fits else INDEX_DTYPE),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return tuple(Window(region)(grads[0]) for region in self.regions)


def broadcast_strides(shape: Shape, strides: Shape, ndim: int) -> Shape:
    own = (0 if n == 1 else step for n, step in zip(shape, strides, strict=True))
    return (0,) * (ndim - len(shape)) + tuple(own)


def reshape(x: Variable, shape: Sequence[int]) -> Variable:
    result: Variable = x if x.shape == tuple(shape) else Reshape(shape)(x)
    return result


def transpose(x: Variable, axes: Sequence[int]) -> Variable:
    result: Variable = x if list(axes) == list(range(x.ndim)) else Transpose(axes)(x)
    return result


def broadcast(x: Variable, shape: Sequence[int]) -> Variable:
    result: Variable = x if x.shape == tuple(shape) else Broadcast(shape)(x)
    return result


def window(x: Variable, *slices: slice) -> Variable:
    """`x[slices]`; the axes after those stay whole."""
    slices += (slice(None),) * (x.ndim - len(slices))
    result: Variable = Window(tuple(sliced(n, s) for n, s in zip(x.shape, slices, strict=True)))(x)
    return result


def concatenate(parts: Sequence[Variable], axis: int) -> Variable:
    """`parts` joined along `axis`. Their other sizes agree."""
    axis %= parts[0].ndim
    ends = list(itertools.accumulate(x.shape[axis] for x in parts))
    shape = (*parts[0].shape[:axis], ends[-1], *parts[0].shape[axis + 1 :])
    regions = [
        tuple(span(start, end) if i == axis else span(0, n) for i, n in enumerate(shape))
        for start, end in itertools.pairwise([0, *ends])
    ]
    result: Variable = Assemble(shape, regions)(*parts)
    return result


def detach(x: Variable) -> Variable:
    """`x`, with no gradient."""
    result: Variable = Alias(blocks_gradient=True)(x)
    return result


def as_index(x: Variable) -> Variable:
    """`x` as labels or positions, which have no gradient and are never narrowed on the way here."""
    result: Variable = Alias(blocks_gradient=True, is_index=True)(x)
    return result
