"""Gradient descent, plain and with momentum."""

from __future__ import annotations

from nnlayers.graph.formula import elementwise
from nnlayers.ir.expression import Expr
from nnlayers.solvers.solver import Solver

__all__ = ["Momentum", "Nesterov", "Sgd", "SgdW"]


class Sgd(Solver):
    """`w -= lr * g`."""

    def __init__(self, lr: float = 0.001) -> None:
        super().__init__(lr=lr)

    @staticmethod
    @elementwise
    def rule(w: Expr, g: Expr, t: Expr, lr: Expr) -> tuple[Expr]:
        return (w - lr * g,)


class Momentum(Solver):
    """`m = momentum * m + lr * g; w -= m`."""

    state_names = ("m",)

    def __init__(self, lr: float = 0.001, momentum: float = 0.9) -> None:
        super().__init__(lr=lr, momentum=momentum)

    @staticmethod
    @elementwise
    def rule(w: Expr, g: Expr, m: Expr, t: Expr, lr: Expr, momentum: float) -> tuple[Expr, Expr]:
        m = momentum * m + lr * g
        return w - m, m


class Nesterov(Solver):
    """`m = momentum * m - lr * g; w += momentum * m - lr * g`."""

    state_names = ("m",)

    def __init__(self, lr: float = 0.001, momentum: float = 0.9) -> None:
        super().__init__(lr=lr, momentum=momentum)

    @staticmethod
    @elementwise
    def rule(w: Expr, g: Expr, m: Expr, t: Expr, lr: Expr, momentum: float) -> tuple[Expr, Expr]:
        m = momentum * m - lr * g
        return w + (momentum * m - lr * g), m


class SgdW(Solver):
    """Momentum, and `w -= learning_rate / lr * wd * w`, where `lr` is the initial rate."""

    state_names = ("m",)
    fuses_decay = _follows_schedule = True

    def __init__(self, lr: float = 0.001, momentum: float = 0.9, wd: float = 0.0001) -> None:
        super().__init__(lr=lr, momentum=momentum, wd=wd)

    @staticmethod
    @elementwise
    def rule(
        w: Expr, g: Expr, m: Expr, t: Expr, lr: Expr, decay: Expr, momentum: float, per_rate: float
    ) -> tuple[Expr, Expr]:
        m = momentum * m + lr * g
        return w - (m + lr * per_rate * decay * w), m
