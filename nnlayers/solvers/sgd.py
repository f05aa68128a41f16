"""Gradient descent, plain and with momentum."""

from __future__ import annotations

from nnlayers.graph.formula import elementwise
from nnlayers.kernels.expression import Expr
from nnlayers.solvers.solver import Solver

__all__ = ["Momentum", "Sgd"]


class Sgd(Solver):
    """`w -= lr * g`."""

    def __init__(self, lr: float = 0.001) -> None:
        super().__init__(lr)

    @staticmethod
    @elementwise
    def _rule(w: Expr, g: Expr, t: Expr, lr: Expr) -> tuple[Expr]:
        return (w - lr * g,)


class Momentum(Solver):
    """`m = momentum * m + lr * g; w -= m`."""

    _state_names = ("m",)

    def __init__(self, lr: float = 0.001, momentum: float = 0.9) -> None:
        super().__init__(lr, momentum=momentum)

    @staticmethod
    @elementwise
    def _rule(w: Expr, g: Expr, m: Expr, t: Expr, lr: Expr, momentum: float) -> tuple[Expr, Expr]:
        m = momentum * m + lr * g
        return w - m, m
