"""Arithmetic on Variables, which broadcast, and on a Variable and a number."""

from __future__ import annotations

from nnlayers.graph.formula import formula
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr

__all__ = [
    "abs",
    "add2",
    "add_scalar",
    "div2",
    "exp",
    "log",
    "mul2",
    "mul_scalar",
    "pow2",
    "pow_scalar",
    "r_div_scalar",
    "r_pow_scalar",
    "r_sub_scalar",
    "sub2",
    "where",
]


@formula("Add2")
def add2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 + x1`, broadcast."""
    return x0 + x1


@formula("Sub2")
def sub2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 - x1`, broadcast."""
    return x0 - x1


@formula("Mul2")
def mul2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 * x1`, broadcast."""
    return x0 * x1


@formula("Div2")
def div2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 / x1`, broadcast."""
    return x0 / x1


@formula("Pow2")
def pow2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 ** x1`, broadcast."""
    return x0**x1


@formula("AddScalar")
def add_scalar(x: Expr, val: float = 1, inplace: bool = False) -> Expr:
    """`x + val`, in the shape of `x`."""
    return x + val


@formula("MulScalar")
def mul_scalar(x: Expr, val: float = 1, inplace: bool = False) -> Expr:
    """`x * val`, in the shape of `x`."""
    return x * val


@formula("PowScalar")
def pow_scalar(x: Expr, val: float = 1, inplace: bool = False) -> Expr:
    """`x ** val`, in the shape of `x`."""
    return x**val


pow_scalar._fixes = lambda value: value in (-2, -1, 0, 0.5, 1, 2, 3, 4)  # These need no `pow`.


@formula("RSubScalar")
def r_sub_scalar(x: Expr, val: float = 1) -> Expr:
    """`val - x`, in the shape of `x`."""
    return val - x


@formula("RDivScalar")
def r_div_scalar(x: Expr, val: float = 1) -> Expr:
    """`val / x`, in the shape of `x`."""
    return val / x


@formula("RPowScalar")
def r_pow_scalar(x: Expr, val: float = 1) -> Expr:
    """`val ** x`, in the shape of `x`."""
    return val**x


@formula("Abs")
def abs(x: Expr) -> Expr:
    """`|x|`, in the shape of `x`. The gradient at 0 is 1."""
    return x.__abs__()


@formula("Exp")
def exp(x: Expr) -> Expr:
    """`e ** x`, in the shape of `x`."""
    return s.exp(x)


@formula("Log")
def log(x: Expr) -> Expr:
    """The natural logarithm, in the shape of `x`."""
    return s.log(x)


@formula("Where")
def where(condition: Expr, x_true: Expr, x_false: Expr) -> Expr:
    """`x_true` where `condition` is not 0, and else `x_false`."""
    return s.where(condition, x_true, x_false)
