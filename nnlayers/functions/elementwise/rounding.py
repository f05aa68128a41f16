"""Steps. Each keeps the shape of its input, and passes its gradient straight through."""

from __future__ import annotations

from nnlayers.graph.formula import formula
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = ["ceil", "floor", "round", "sign"]


@formula("Floor")
def floor(x: Expr) -> Expr:
    """The greatest integer not above `x`, in the shape of `x`. The gradient is taken as 1."""
    return s.straight_through(s.floor(x), x)


@formula("Ceil")
def ceil(x: Expr) -> Expr:
    """The least integer not below `x`, in the shape of `x`. The gradient is taken as 1."""
    return s.straight_through(s.ceil(x), x)


@formula("Round")
def round(x: Expr) -> Expr:
    """The nearest integer, halves away from zero, in the shape of `x`.

    The gradient is taken as 1.
    """
    whole = s.trunc(x)
    away = whole + s.where(x < 0, -1, 1)
    return s.straight_through(s.where(abs(x - whole) >= 0.5, away, whole), x)


@formula("Sign")
def sign(x: Expr, alpha: float = 1) -> Expr:
    """1 above 0, -1 below it, and `alpha` at 0, in the shape of `x`.

    NaN stays NaN. The gradient is taken as 1.
    """
    return s.straight_through(s.where(x > 0, 1, s.where(x < 0, -1, s.where(x == 0, alpha, x))), x)
