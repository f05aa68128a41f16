"""Running sums and products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.function import Gradients, Specs, Variables
from nnlayers.graph.generated import Generated, broadcasting_kernel, position_along
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import sum_dtype
from nnlayers.graph.spec import Spec, as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Kind, argument, kind_of
from nnlayers.ir.kernel import Access, Axis, KernelIR
from nnlayers.ir.reducers import SCANS, reduced
from nnlayers.ir.spans import sliced, span

__all__ = ["cumprod", "cumsum"]


class Scan(Generated):
    """A recurrence along the middle axis of (outer, length, inner), carried in 64 bits.

    It starts from `y[0] = x[0]`, or with `reverse` from the other end. Then "sum" is
    `y[i] = y[i - 1] + x[i]` and "prod" is `y[i] = y[i - 1] * x[i]`. "linear" takes a second input:
    `y[i] = factor[i] * y[i - 1] + x[i]`. It is the gradient of "prod" and of itself, with no
    division, so zeros need no special case.
    """

    def __init__(self, op: str, reverse: bool) -> None:
        self.op, self.reverse = op, reverse

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[0].shape, sum_dtype(inputs[0].dtype, self.context)),)

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        terms = [argument(0, kind_of(arrays[-1].dtype))]
        if self.op == "linear":  # The first factor has nothing to multiply, even if it is inf.
            terms.insert(0, s.where(argument(2, Kind.INT) > 0, argument(1), 0))
        running, real = reduced(SCANS[self.op], *terms)[-1:], np.dtype(np.float64)
        step = [position_along(1, 3)] * (self.op == "linear")
        kernel = broadcasting_kernel(arrays[0].shape, arrays, running, real, [1], Axis.SCAN, step)
        if not self.reverse:
            return kernel

        def backwards(x: Access) -> Access:
            outer, along, inner = x.strides
            return x._replace(strides=(outer, -along, inner), offset=(kernel.shape[1] - 1) * along)

        loads, stores = (tuple(map(backwards, side)) for side in (kernel.loads, kernel.stores))
        return replace(kernel, loads=loads, stores=stores)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (y,), back = grads, outputs, not self.reverse
        if self.op == "sum":
            return (Scan("sum", back)(dy),)
        total = Scan("linear", back)(dy, _delayed(inputs[-1], 0, back))
        if self.op == "prod":
            return (total * _delayed(y, 1, self.reverse),)
        return total, total * _delayed(y, 0, self.reverse)


def _delayed(x: Variable, first: float, reverse: bool) -> Variable:
    """`x` one step later in a scan, which now starts with `first`."""
    outer, _, inner = (span(0, n) for n in x.shape)
    early, late = (sliced(x.shape[1], part) for part in (slice(-1), slice(1, None)))
    source, target = (late, early) if reverse else (early, late)
    kept = views.Window((outer, source, inner))(x)
    y: Variable = views.Assemble(x.shape, [(outer, target, inner)], first)(kept)
    return y


def scan(
    op: str, x: Variable, axis: int, exclusive: bool = False, reverse: bool = False
) -> Variable:
    """The running "sum" or "prod" along `axis`, never under 32 bits. Integers give int64."""
    axis = as_axis(axis, x.ndim)
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    with widened():
        lines = views.reshape(x, shape)
        if exclusive:
            lines = _delayed(lines, SCANS[op].identity[0], reverse)
        return views.reshape(Scan(op, bool(reverse))(lines), x.shape)


@operation("CumSum")
def cumsum(
    x: Variable, axis: int | None = None, exclusive: bool = False, reverse: bool = False
) -> Variable:
    """`y[i] = x[0] + ... + x[i]` along `axis`, by default the first, in the shape of `x`.

    `exclusive` leaves `x[i]` itself out, and `reverse` starts from the other end.
    """
    return scan("sum", x, axis or 0, exclusive, reverse)


@operation("CumProd")
def cumprod(
    x: Variable, axis: int | None = None, exclusive: bool = False, reverse: bool = False
) -> Variable:
    """`y[i] = x[0] * ... * x[i]` along `axis`, by default the first, in the shape of `x`.

    `exclusive` leaves `x[i]` itself out, and `reverse` starts from the other end.
    """
    return scan("prod", x, axis or 0, exclusive, reverse)
