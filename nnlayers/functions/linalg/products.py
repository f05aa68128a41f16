"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import Arrays, Function, Gradients, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Order, Spec, as_axis, broadcast_shapes
from nnlayers.graph.variable import Variable
from nnlayers.plan.choose import ZeroOnEmpty
from nnlayers.plan.layout import Layouts
from nnlayers.plan.ops import Product

__all__ = ["affine", "batch_matmul"]


class MatMul(Product, ZeroOnEmpty, Function):
    """(M, K) by (K, N), or (B, M, K) by (B, K, N)."""

    def setup(self, inputs: Specs) -> Specs:
        a, b = inputs
        return (Spec((*a.shape[:-1], b.shape[-1]), a.dtype),)

    def layouts(self, inputs: Specs) -> Layouts:
        """Either operand may be transposed, or a window of a larger matrix."""
        c_order: Order = tuple(range(inputs[0].ndim))
        return Layouts([None if leading_stride(x) else c_order for x in inputs], [c_order])

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        np.matmul(inputs[0], inputs[1], out=outputs[0])

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (a, b) = grads, inputs
        return MatMul()(dy, swap_last(b)), MatMul()(swap_last(a), dy)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return 2 * outputs[0].size * inputs[0].shape[-1]


def leading_stride(x: Spec) -> tuple[bool, int] | None:
    """How BLAS reads `x`: whether it is transposed, and the step between its contiguous lines."""
    (rows, columns), (row_step, column_step) = x.shape[-2:], x.strides[-2:]
    if any(step < 0 for step in x.strides):
        return None
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return False, row_step if rows > 1 else columns
    if (row_step == 1 or rows == 1) and (column_step >= rows or columns == 1):
        return True, column_step if columns > 1 else rows
    return None


def swap_last(x: Variable) -> Variable:
    return views.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def matmul(a: Variable, b: Variable) -> Variable:
    """(..., M, K) by (..., K, N). The leading axes broadcast."""
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count = math.prod(batch)
    if math.prod(b.shape[:-2]) == 1:
        a, b = views.reshape(a, (count * rows, depth)), views.reshape(b, (depth, columns))
    else:
        a, b = (
            views.reshape(views.broadcast(x, batch + x.shape[-2:]), (count, *x.shape[-2:]))
            for x in (a, b)
        )
    return views.reshape(MatMul()(a, b), (*batch, rows, columns))


@operation("BatchMatmul")
def batch_matmul(
    a: Variable, b: Variable, transpose_a: bool = False, transpose_b: bool = False
) -> Variable:
    """(..., M, K) by (..., K, N) gives (..., M, N). The leading axes broadcast."""
    if min(a.ndim, b.ndim) < 2:
        raise ValueError(f"a and b need two axes or more, got shapes {a.shape} and {b.shape}")
    return matmul(swap_last(a) if transpose_a else a, swap_last(b) if transpose_b else b)


@operation("Affine")
def affine(
    x: Variable, weight: Variable, bias: Variable | None = None, base_axis: int = 1
) -> Variable:
    """`x @ weight + bias`, with `x` flattened from `base_axis` on.

    (*B, *D) by (prod(D), *L), plus (*L), gives (*B, *L).
    """
    base_axis = as_axis(base_axis, x.ndim, "base_axis")
    batch, depth = x.shape[:base_axis], math.prod(x.shape[base_axis:])
    if weight.ndim < 2 or weight.shape[0] != depth:
        raise ValueError(
            f"weight has shape {weight.shape}, expected ({depth}, ...) for x of shape {x.shape}"
        )
    width = math.prod(weight.shape[1:])
    y = matmul(views.reshape(x, (math.prod(batch), depth)), views.reshape(weight, (depth, width)))
    if bias is not None:
        if bias.size != width:
            raise ValueError(f"bias has shape {bias.shape}, expected {weight.shape[1:]}")
        y = y + cast(views.reshape(bias, (width,)), y.dtype)
    return views.reshape(y, batch + weight.shape[1:])
