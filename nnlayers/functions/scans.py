"""Running sums and products."""

from __future__ import annotations

import math

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import INDEX_DTYPE, Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Spec, as_axis, is_float
from nnlayers.graph.variable import Variable
from nnlayers.kernels.operators import REDUCTIONS

__all__ = ["cumprod", "cumsum"]


class Scan(Function):
    """A recurrence along the middle axis of (outer, length, inner), carried in 64 bits.

    It starts from `y[0] = x[0]`, or with `reverse` from the other end. Then "sum" is
    `y[i] = y[i - 1] + x[i]` and "prod" is `y[i] = y[i - 1] * x[i]`. "linear" takes a second input:
    `y[i] = factor[i] * y[i - 1] + x[i]`. It is the gradient of "prod" and of itself, with no
    division, so zeros need no special case.
    """

    roles = (Role.DATA,)

    def __init__(self, op: str, reverse: bool) -> None:
        self.op, self.reverse = op, reverse

    def setup(self, inputs: Specs) -> Specs:
        (x, *_) = inputs
        #: The type of the running value.
        self._carry = np.dtype(np.float64 if is_float(x.dtype) else np.int64)
        return (Spec(x.shape, x.dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        x, *factors, y = (a[:, ::-1] if self.reverse else a for a in (*inputs, *outputs))
        if self.op != "linear":
            y[...] = (np.cumsum if self.op == "sum" else np.cumprod)(x, 1, self._carry)
            return
        y[:, 0] = carry = x[:, 0].astype(np.float64)
        for i in range(1, x.shape[1]):
            y[:, i] = carry = factors[0][:, i] * carry + x[:, i]

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (y,), back = grads, outputs, not self.reverse
        if self.op == "sum":
            return (Scan("sum", back)(dy),)
        total = Scan("linear", back)(dy, cast(_delayed(inputs[-1], 0, back), dy.dtype))
        if self.op == "prod":
            return (total * _delayed(y, 1, self.reverse),)
        return total, total * _delayed(y, 0, self.reverse)


def _delayed(x: Variable, first: float, reverse: bool) -> Variable:
    """`x` one step later in a scan, which now starts with `first`."""
    outer, length, inner = map(range, x.shape)
    source, target = (length[1:], length[:-1]) if reverse else (length[:-1], length[1:])
    kept = views.Window((outer, source, inner))(x)
    y: Variable = views.Assemble(x.shape, [(outer, target, inner)], first)(kept)
    return y


def scan(
    op: str, x: Variable, axis: int, exclusive: bool = False, reverse: bool = False
) -> Variable:
    """The running "sum" or "prod" along `axis`, never under 32 bits. Integers give int64."""
    axis = as_axis(axis, x.ndim)
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    lines = views.reshape(x if is_float(x.dtype) else cast(x, INDEX_DTYPE), shape)
    with widened():
        if exclusive:
            lines = _delayed(lines, REDUCTIONS[op].identity, reverse)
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
