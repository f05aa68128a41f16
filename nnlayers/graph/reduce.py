"""Reduce: the sum, product, maximum or minimum over some axes."""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.graph.context import Context
from nnlayers.graph.elementwise import full
from nnlayers.graph.function import INDEX_DTYPE, Arrays, Gradients, Specs, Variables
from nnlayers.graph.generated import Generated, broadcasting_kernel
from nnlayers.graph.spec import DType, Shape, Spec, is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import broadcast, reshape
from nnlayers.ir.expression import argument, kind_of
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.reducers import REDUCERS, reduced


def sum_dtype(dtype: DType, context: Context) -> DType:
    """The type in which values of `dtype` are reduced: int64, or a real of 32 bits at least."""
    return context.wide_dtype if is_float(dtype) else INDEX_DTYPE


class Reduce(Generated):
    """`op` over `axes`, which stay with size 1. Only a sum has a gradient here."""

    def __init__(self, op: str, axes: tuple[int, ...]) -> None:
        self.op, self.axes = op, axes

    @property
    def name(self) -> str:
        return self.op.capitalize()

    def setup(self, inputs: Specs) -> Specs:
        (x,) = inputs
        shape = (1 if axis in self.axes else n for axis, n in enumerate(x.shape))
        return (Spec(shape, sum_dtype(x.dtype, self.context)),)

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        results = reduced(REDUCERS[self.op], argument(0, kind_of(arrays[1].dtype)))
        return broadcasting_kernel(
            arrays[0].shape, arrays, results, self.context.wide_dtype, self.axes
        )

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        y[...] = REDUCERS[self.op].numpy(self.axes, x.astype(y.dtype, copy=False))[0]

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (broadcast(grads[0], inputs[0].shape) if self.op == "sum" else None,)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return inputs[0].size


def reduce(op: str, x: Variable, axes: tuple[int, ...]) -> Variable:
    """`Reduce` over non-negative `axes`, which may be empty or of size 0."""
    if x.size == 0:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        exact = not is_float(x.dtype) and op in ("sum", "prod")
        return full(shape, REDUCERS[op].identity[0], INDEX_DTYPE if exact else None)
    result: Variable = Reduce(op, axes)(x)
    return result


def sum_to(x: Variable, shape: Shape) -> Variable:
    """Undo the broadcast of `shape` to `x.shape`."""
    if x.ndim == len(shape) and x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != x.shape[axis])
    return reshape(reduce("sum", x, axes) if axes else x, shape)
