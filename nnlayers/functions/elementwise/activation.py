"""Activations. All but `crelu` and `celu` keep the shape of their input."""

from __future__ import annotations

import math

from nnlayers.functions.arrays.shaping import concatenate
from nnlayers.graph import views
from nnlayers.graph.formula import elementwise, formula
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = [
    "celu",
    "crelu",
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "softplus",
    "softsign",
    "swish",
    "tanh",
    "tanh_shrink",
]

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


@formula("ReLU")
def relu(x: Expr, inplace: bool = False) -> Expr:
    """`max(x, 0)`, in the shape of `x`. The gradient at 0 is 0."""
    return s.maximum(x, 0)


@relu.gradient
def _relu_gradient(dy: Expr, x: Expr, inplace: bool) -> Expr:
    # Reads the output, which the next layer keeps anyway.
    return s.where(relu(x) > 0, dy, 0)


@formula("Tanh")
def tanh(x: Expr) -> Expr:
    """`sinh(x) / cosh(x)`, in the shape of `x`."""
    return s.tanh(x)


@formula("Sigmoid")
def sigmoid(x: Expr) -> Expr:
    """`1 / (1 + exp(-x))`, in the shape of `x`."""
    return 1 / (1 + s.exp(-x))


@sigmoid.gradient
def _sigmoid_gradient(dy: Expr, x: Expr) -> Expr:
    y: Expr = sigmoid(x)
    return dy * y * (1 - y)


@formula("GELU")
def gelu(x: Expr, approximate: bool = True) -> Expr:
    """`x * P(X <= x)` for a standard normal X, in the shape of `x`.

    With `approximate` it is `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`.
    """
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


def _gelu_gate(x: Expr, approximate: bool) -> Expr:
    return s.tanh(x * (_SLOPE + _SLOPE * _CUBIC * x**2)) if approximate else s.erf(x * 0.5**0.5)


@gelu.gradient
def _gelu_gradient(dy: Expr, x: Expr, approximate: bool) -> Expr:
    gate = _gelu_gate(x, approximate)
    if not approximate:
        return dy * (0.5 + 0.5 * gate + x * s.exp(-0.5 * x * x) * (0.5 * _SLOPE))
    # This vanishes for a large x, and must do so before x is squared.
    bend = x * (1 - gate * gate)
    return dy * (0.5 + 0.5 * gate + bend * (0.5 * _SLOPE) + bend * x * x * (1.5 * _SLOPE * _CUBIC))


@formula("LeakyReLU")
def leaky_relu(x: Expr, alpha: float = 0.1, inplace: bool = False) -> Expr:
    """`x` above 0, and else `alpha * x`, in the shape of `x`."""
    return s.where(x > 0, x, alpha * x)


@elementwise
def _prelu(x0: Expr, x1: Expr, base_axis: int = 1) -> Expr:
    return s.where(x0 >= 0, x0, x1 * x0)


@operation("PReLU", in_formula=_prelu)
def prelu(x0: Variable, x1: Variable, base_axis: int = 1) -> Variable:
    """`x0` from 0 up, and else `x1 * x0`. `x1` is one slope, or (C,) for the axis `base_axis`."""
    shape = [1] * x0.ndim
    if x1.size != 1:
        axis = as_axis(base_axis, x0.ndim, "base_axis")
        shape[axis] = x0.shape[axis]
        if x1.shape != (shape[axis],):
            raise ValueError(f"x1 has shape {x1.shape}, expected () or ({shape[axis]},)")
    y: Variable = _prelu(x0, views.reshape(x1, shape))
    return y


@formula("ReLU6")
def relu6(x: Expr) -> Expr:
    """`min(max(x, 0), 6)`, in the shape of `x`. The gradient at 0 and at 6 is 0."""
    return s.clip(x, 0, 6)


@formula("ELU")
def elu(x: Expr, alpha: float = 1.0) -> Expr:
    """`x` from 0 up, and else `alpha * (exp(x) - 1)`, in the shape of `x`."""
    return s.where(x >= 0, x, alpha * s.expm1(x))


@formula("SELU")
def selu(x: Expr, scale: float = 1.05070098735548, alpha: float = 1.673263242354377) -> Expr:
    """`scale * x` above 0, and else `scale * alpha * (exp(x) - 1)`, in the shape of `x`."""
    return scale * s.where(x > 0, x, alpha * s.expm1(x))


@elementwise
def _negative_part(x: Expr) -> Expr:
    return s.where(x > 0, 0, -x)


@operation("CReLU")
def crelu(x: Variable, axis: int = 1) -> Variable:
    """`relu(x)` and `relu(-x)` joined along `axis`, whose size doubles. 0 counts as negative."""
    return concatenate(relu(x), _negative_part(x), axis=axis)


@operation("CELU")
def celu(x: Variable, alpha: float = 1.0, axis: int = 1) -> Variable:
    """`elu(x, alpha)` and `elu(-x, alpha)` joined along `axis`, whose size doubles."""
    return concatenate(elu(x, alpha), elu(-x, alpha), axis=axis)


@formula("HardSigmoid")
def hard_sigmoid(x: Expr) -> Expr:
    """`0.2 * x + 0.5` from -2.5 to 2.5, with 0 below and 1 above, in the shape of `x`."""
    return s.where(x < -2.5, 0, s.where(x > 2.5, 1, (x + 2.5) * 0.2))


@formula("HardTanh")
def hard_tanh(x: Expr) -> Expr:
    """`x` from -1 to 1, with -1 below and 1 above, in the shape of `x`. Both ends have slope 1."""
    return s.minimum(1, s.maximum(-1, x))


@elementwise
def _log_one_plus_exp(x: Expr) -> Expr:
    return s.maximum(x, 0) + s.log1p(s.exp(-abs(x)))


@_log_one_plus_exp.gradient
def _log_one_plus_exp_gradient(dy: Expr, x: Expr) -> Expr:
    slope: Expr = sigmoid(x)
    return dy * slope


@formula("SoftPlus")
def softplus(x: Expr, beta: float = 1.0) -> Expr:
    """`log(1 + exp(beta * x)) / beta`, without overflow, in the shape of `x`."""
    y: Expr = _log_one_plus_exp(beta * x)
    return y / beta


@formula("LogSigmoid")
def log_sigmoid(x: Expr) -> Expr:
    """`-log(1 + exp(-x))`, without overflow, in the shape of `x`."""
    y: Expr = _log_one_plus_exp(-x)
    return -y


@formula("SoftSign")
def softsign(x: Expr) -> Expr:
    """`x / (1 + |x|)`, in the shape of `x`."""
    return x / (1 + abs(x))


@softsign.gradient
def _softsign_gradient(dy: Expr, x: Expr) -> Expr:
    # The quotient rule's two terms cancel for a large x.
    return dy / (1 + abs(x)) ** 2


@formula("Swish")
def swish(x: Expr) -> Expr:
    """`x * sigmoid(x)`, in the shape of `x`."""
    gate: Expr = sigmoid(x)
    return x * gate


@formula("Mish")
def mish(x: Expr) -> Expr:
    """`x * tanh(softplus(x))`, in the shape of `x`."""
    return x * s.tanh(_log_one_plus_exp(x))


@formula("TanhShrink")
def tanh_shrink(x: Expr) -> Expr:
    """`x - tanh(x)`, in the shape of `x`."""
    return x - s.tanh(x)
