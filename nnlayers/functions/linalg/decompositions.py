"""Inverses, determinants and Cholesky factors. The classes take square matrices (..., N, N)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nnlayers.functions.arrays.matrices import band, square_size
from nnlayers.functions.linalg.products import matmul, swap_last
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.function import Arrays, Function, Gradients, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.plan.fallback import FastReference

__all__ = ["batch_cholesky", "batch_det", "batch_inv", "batch_logdet"]


def _or_nan(routine: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """`routine(x)`, with NaN for just those matrices that it refuses."""
    try:
        return routine(x)
    except np.linalg.LinAlgError:
        return (
            np.full_like(x, np.nan) if x.ndim == 2 else np.stack([_or_nan(routine, m) for m in x])
        )


class Factorisation(FastReference, Function):
    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[0].shape, inputs[0].dtype),)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return inputs[0].size * inputs[0].shape[-1]


class Inverse(Factorisation):
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = _or_nan(np.linalg.inv, inputs[0])

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        transposed = swap_last(outputs[0])
        return (-matmul(matmul(transposed, grads[0]), transposed),)


class Adjugate(Factorisation):
    """The determinant times the inverse, which exists for singular matrices too."""

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        wide = x.astype(float)
        with np.errstate(all="ignore"):
            y[...] = np.linalg.det(wide)[..., None, None] * _or_nan(np.linalg.inv, wide)
        singular = np.isnan(y).any((-2, -1)) & np.isfinite(x).all((-2, -1))
        u, values, vt = np.linalg.svd(wide[singular])
        others = np.where(np.eye(x.shape[-1]), 1, values[:, None]).prod(-1)
        y[singular] = np.linalg.det(u @ vt)[:, None, None] * (vt.mT * others[:, None]) @ u.mT

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (x,), (y,) = grads, inputs, outputs
        inverse = swap_last(Inverse()(x))
        trace = reduce("sum", dy * y, (x.ndim - 2, x.ndim - 1))
        return (trace * inverse - matmul(matmul(swap_last(y), dy), inverse),)


class Determinant(Factorisation):
    """With `log`, the logarithm of its magnitude."""

    def __init__(self, log: bool) -> None:
        self.log = log

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[0].shape[:-2], inputs[0].dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        with np.errstate(all="ignore"):
            y[...] = np.linalg.slogdet(x)[1] if self.log else np.linalg.det(x)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (x,) = grads, inputs
        slope = Inverse()(x) if self.log else Adjugate()(x)
        return (views.reshape(dy, (*dy.shape, 1, 1)) * swap_last(slope),)


class Cholesky(Factorisation):
    """The lower factor, from the lower triangle."""

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = _or_nan(np.linalg.cholesky, inputs[0])

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        # Murray, "Differentiation of the Cholesky decomposition", 2016.
        (dy,), (y,) = grads, outputs
        product, inverse = matmul(swap_last(y), dy), Inverse()(y)
        symmetric = band(product, None, 0) + swap_last(band(product, None, -1))
        return (matmul(matmul(swap_last(inverse), symmetric), inverse) * 0.5,)


def _factorise(function: Factorisation, x: Variable) -> Variable:
    square_size(x)
    with widened():
        result: Variable = function(x)
    return result


@operation("BatchInv")
def batch_inv(x: Variable) -> Variable:
    """The inverse of each matrix of (*B, N, N). A singular one gives NaN."""
    return _factorise(Inverse(), x)


@operation("BatchDet")
def batch_det(x: Variable) -> Variable:
    """The determinant of each matrix: (*B, N, N) gives (*B)."""
    return _factorise(Determinant(log=False), x)


@operation("BatchLogdet")
def batch_logdet(x: Variable) -> Variable:
    """`log(abs(det(x)))`, without overflow: (*B, N, N) gives (*B)."""
    return _factorise(Determinant(log=True), x)


@operation("BatchCholesky")
def batch_cholesky(x: Variable, upper: bool = False) -> Variable:
    """The lower triangular L with `L @ L.T == x`, or with `upper` its transpose, for (*B, N, N).

    Only that triangle of `x` is read, and the gradient is symmetric. A matrix that is not positive
    definite gives NaN.
    """
    square_size(x)
    return swap_last(_factorise(Cholesky(), swap_last(x))) if upper else _factorise(Cholesky(), x)
