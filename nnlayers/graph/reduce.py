"""Reduce: the sum, product, maximum or minimum over some axes."""

from __future__ import annotations

import numpy as np

from nnlayers.graph.context import Context
from nnlayers.graph.elementwise import full
from nnlayers.graph.function import INDEX_DTYPE, Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.spec import DType, Shape, Spec, is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import broadcast, reshape
from nnlayers.kernels.evaluate import reduce_array
from nnlayers.kernels.operators import REDUCTIONS


def sum_dtype(dtype: DType, context: Context) -> DType:
    """The type in which values of `dtype` are reduced: int64, or a real of 32 bits at least."""
    return context.wide_dtype if is_float(dtype) else INDEX_DTYPE


class Reduce(Function):
    """`op` over `axes`, which stay with size 1. Only a sum has a gradient here."""

    roles = (Role.STORED,)

    def __init__(self, op: str, axes: tuple[int, ...]) -> None:
        self.op, self.axes = op, axes

    @property
    def name(self) -> str:
        return self.op.capitalize()

    def setup(self, inputs: Specs) -> Specs:
        (x,) = inputs
        shape = (1 if axis in self.axes else n for axis, n in enumerate(x.shape))
        return (Spec(shape, sum_dtype(x.dtype, self.context)),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        np.copyto(y, reduce_array(self.op, x.astype(y.dtype, copy=False), self.axes))

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (broadcast(grads[0], inputs[0].shape) if self.op == "sum" else None,)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return inputs[0].size


def reduce(op: str, x: Variable, axes: tuple[int, ...]) -> Variable:
    """`Reduce` over non-negative `axes`, which may be empty or of size 0."""
    if x.size == 0:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        exact = not is_float(x.dtype) and op in ("sum", "prod")
        return full(shape, REDUCTIONS[op].identity, INDEX_DTYPE if exact else None)
    result: Variable = Reduce(op, axes)(x)
    return result


def sum_to(x: Variable, shape: Shape) -> Variable:
    """Undo the broadcast of `shape` to `x.shape`."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != x.shape[axis])
    return reshape(reduce("sum", x, axes) if axes else x, shape)
