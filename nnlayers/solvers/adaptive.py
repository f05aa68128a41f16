"""Solvers that divide the gradient by its recent size: Adagrad, Adadelta and RMSprop."""

from __future__ import annotations

from nnlayers.graph.formula import elementwise
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.solvers.solver import Solver

__all__ = ["Adadelta", "Adagrad", "RMSprop", "RMSpropGraves"]


def _averaged(old: Expr, new: Expr, decay: float) -> Expr:
    return decay * old + (1 - decay) * new


class Adagrad(Solver):
    """`v += g ** 2; w -= lr * g / (sqrt(v) + eps)`."""

    state_names = ("v",)

    def __init__(self, lr: float = 0.01, eps: float = 1e-08) -> None:
        super().__init__(lr=lr, eps=eps)

    @staticmethod
    @elementwise
    def rule(w: Expr, g: Expr, v: Expr, t: Expr, lr: Expr, eps: float) -> tuple[Expr, Expr]:
        v = v + g * g
        return w - lr * g / (s.sqrt(v) + eps), v


class Adadelta(Solver):
    """`d = g * sqrt((E[d ** 2] + eps) / (E[g ** 2] + eps)); w -= lr * d`.

    `E` is a moving average, and `E[d ** 2]` that of the earlier steps.
    """

    state_names = ("e_sqr_grad", "e_sqr_delta")

    def __init__(self, lr: float = 1.0, decay: float = 0.95, eps: float = 1e-06) -> None:
        super().__init__(lr=lr, decay=decay, eps=eps)

    @staticmethod
    @elementwise
    def rule(
        w: Expr, g: Expr, v: Expr, steps: Expr, t: Expr, lr: Expr, decay: float, eps: float
    ) -> tuple[Expr, Expr, Expr]:
        v = _averaged(v, g * g, decay)
        delta = g * s.sqrt((steps + eps) / (v + eps))
        return w - lr * delta, v, _averaged(steps, delta * delta, decay)


class RMSprop(Solver):
    """`v = decay * v + (1 - decay) * g ** 2; w -= lr * g / (sqrt(v) + eps)`."""

    state_names = ("v",)

    def __init__(self, lr: float = 0.001, decay: float = 0.9, eps: float = 1e-08) -> None:
        super().__init__(lr=lr, decay=decay, eps=eps)

    @staticmethod
    @elementwise
    def rule(
        w: Expr, g: Expr, v: Expr, t: Expr, lr: Expr, decay: float, eps: float
    ) -> tuple[Expr, Expr]:
        v = _averaged(v, g * g, decay)
        return w - lr * g / (s.sqrt(v) + eps), v


class RMSpropGraves(Solver):
    """`d = momentum * d - lr * g / sqrt(E[g ** 2] - E[g] ** 2 + eps); w += d`.

    `E` is a moving average.
    """

    state_names = ("n", "g", "d")

    def __init__(
        self, lr: float = 0.0001, decay: float = 0.95, momentum: float = 0.9, eps: float = 0.0001
    ) -> None:
        super().__init__(lr=lr, decay=decay, momentum=momentum, eps=eps)

    @staticmethod
    @elementwise
    def rule(
        w: Expr,
        g: Expr,
        v: Expr,
        m: Expr,
        d: Expr,
        t: Expr,
        lr: Expr,
        decay: float,
        momentum: float,
        eps: float,
    ) -> tuple[Expr, ...]:
        v, m = _averaged(v, g * g, decay), _averaged(m, g, decay)
        # Rounding can take the variance of a steady gradient below zero.
        d = momentum * d - lr * g / s.sqrt(s.maximum(v - m * m, 0) + eps)
        return w + d, v, m, d
