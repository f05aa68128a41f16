"""Trigonometric and hyperbolic functions. Angles are in radians."""

from __future__ import annotations

from nnlayers.graph.formula import formula
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "sin",
    "sinc",
    "sinh",
    "tan",
]


@formula("Sin")
def sin(x: Expr) -> Expr:
    """The sine, in the shape of `x`."""
    return s.sin(x)


@formula("Cos")
def cos(x: Expr) -> Expr:
    """The cosine, in the shape of `x`."""
    return s.cos(x)


@formula("Tan")
def tan(x: Expr) -> Expr:
    """The tangent, in the shape of `x`."""
    return s.tan(x)


@formula("ASin")
def asin(x: Expr) -> Expr:
    """The inverse sine, in the shape of `x`."""
    return s.asin(x)


@formula("ACos")
def acos(x: Expr) -> Expr:
    """The inverse cosine, in the shape of `x`."""
    return s.acos(x)


@formula("ATan")
def atan(x: Expr) -> Expr:
    """The inverse tangent, in the shape of `x`."""
    return s.atan(x)


@formula("Sinh")
def sinh(x: Expr) -> Expr:
    """`(exp(x) - exp(-x)) / 2`, in the shape of `x`."""
    return s.sinh(x)


@formula("Cosh")
def cosh(x: Expr) -> Expr:
    """`(exp(x) + exp(-x)) / 2`, in the shape of `x`."""
    return s.cosh(x)


@formula("ASinh")
def asinh(x: Expr) -> Expr:
    """The inverse of `sinh`, in the shape of `x`."""
    return s.asinh(x)


@formula("ACosh")
def acosh(x: Expr) -> Expr:
    """The inverse of `cosh`, in the shape of `x`."""
    return s.acosh(x)


@formula("ATanh")
def atanh(x: Expr) -> Expr:
    """The inverse of `tanh`, in the shape of `x`."""
    return s.atanh(x)


@formula("ATan2")
def atan2(x0: Expr, x1: Expr) -> Expr:
    """The angle of the point `(x1, x0)`, from -pi to pi, broadcast.

    At the origin the gradient is 0.
    """
    return s.atan2(x0, x1)


@atan2.gradient
def _atan2_gradient(dy: Expr, x0: Expr, x1: Expr) -> tuple[Expr, Expr]:
    square = x0 * x0 + x1 * x1
    scale = s.where(square == 0, 0, dy / square)
    return scale * x1, -scale * x0


@formula("Sinc")
def sinc(x: Expr) -> Expr:
    """`sin(x) / x`, and 1 at 0, in the shape of `x`."""
    # Near 0 the quotient's derivatives cancel to noise, and those of the series do not.
    square = x * x
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    near = abs(x) < 0.1
    return s.where(near, series, s.sin(x) / s.where(near, 1, x))
