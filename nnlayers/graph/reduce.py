"""Reduce: the sum, product, maximum or minimum over some axes."""

from __future__ import annotations

import numpy as np

from nnlayers.graph.elementwise import full
from nnlayers.graph.function import INDEX_DTYPE, Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import broadcast, reshape
from nnlayers.kernels.evaluate import reduce_array
from nnlayers.kernels.operators import REDUCTIONS


class Reduce(Function):
    """`op` over `axes`, which stay with size 1. The result is never under 32 bits.

    Only a sum has a gradient here. `exact` reduces integers as int64.
    """

    roles = (Role.STORED,)

    def __init__(self, op: str, axes: tuple[int, ...], exact: bool = False) -> None:
        self.op, self.axes, self.exact = op, axes, exact

    @property
    def name(self) -> str:
        return self.op.capitalize()

    def setup(self, inputs: Specs) -> Specs:
        shape = (1 if axis in self.axes else n for axis, n in enumerate(inputs[0].shape))
        return (Spec(shape, INDEX_DTYPE if self.exact else self.context.wide_dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        np.copyto(y, reduce_array(self.op, x.astype(y.dtype, copy=False), self.axes))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        smooth = self.op == "sum" and not self.exact
        return (broadcast(grads[0], inputs[0].shape) if smooth else None,)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return inputs[0].size


def reduce(op: str, x: Variable, axes: tuple[int, ...], exact: bool = False) -> Variable:
    """`Reduce` over non-negative `axes`, which may be empty or of size 0."""
    if x.size == 0:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        return full(shape, REDUCTIONS[op].identity, INDEX_DTYPE if exact else None)
    result: Variable = Reduce(op, axes, exact)(x)
    return result


def sum_to(x: Variable, shape: Shape) -> Variable:
    """Undo the broadcast of `shape` to `x.shape`."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != x.shape[axis])
    return reshape(reduce("sum", x, axes) if axes else x, shape)
