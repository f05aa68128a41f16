"""Solvers for large batches, which size each parameter's step by that parameter's norm."""

from __future__ import annotations

import nnlayers.functions as F
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Variables
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.solvers.adam import MomentSolver, moments, weight_so_far
from nnlayers.solvers.solver import Solver

__all__ = ["Lamb", "Lars"]


@elementwise
def _lars_rate(
    lr: Expr, decay: Expr, weight: Expr, gradient: Expr, *, coefficient: float, eps: float
) -> Expr:
    step = gradient + decay * weight
    return lr * s.where(
        weight < eps, 1, coefficient * weight / s.where(step < eps, step + eps, step)
    )


class Lars(Solver):
    """Momentum on `g + decay * w`, at the rate `lr * coefficient * |w| / (|g| + decay * |w|)`.

    A parameter whose norm `|w|` is below `eps` moves at the rate `lr`.
    """

    state_names = ("v",)
    fuses_decay = True

    def __init__(
        self,
        lr: float = 0.001,
        momentum: float = 0.9,
        coefficient: float = 0.001,
        eps: float = 1e-06,
    ) -> None:
        super().__init__(lr=lr, momentum=momentum, coefficient=coefficient, eps=eps)

    @staticmethod
    def rule(*operands: Variable, momentum: float, **settings: float) -> Variables:
        w, g, v, _, lr, decay = operands
        rate = _lars_rate(lr, decay, F.norm(w), F.norm(g), **settings)
        v = v * momentum + rate * (g + decay * w)
        return w - v, v


@elementwise
def _corrections(t: Expr, *, gap1: float, gap2: float, corrects: bool) -> tuple[Expr | int, ...]:
    return tuple(1 / weight_so_far(t, gap) if corrects else 1 for gap in (gap1, gap2))


@elementwise
def _lamb_step(
    w: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    decay: Expr,
    *corrections: Expr,
    gap1: float,
    gap2: float,
    eps: float,
) -> tuple[Expr, Expr, Expr]:
    m, v = moments(g, m, v, gap1, gap2)
    return m * corrections[0] / (s.sqrt(v * corrections[1]) + eps) + decay * w, m, v


@elementwise
def _lamb_rate(lr: Expr, weight: Expr, step: Expr, *, low: float, high: float, eps: float) -> Expr:
    return lr * s.where(step > eps, s.clip(weight, low, high) / step, 1)


class Lamb(MomentSolver):
    """`d = m / (sqrt(v) + eps) + decay * w; w -= eta * clip(norm(w)) * d / norm(d)`.

    `m` and `v` are Adam's, divided by `1 - beta**t` if `bias_correction`. The norm of `w` is
    clipped to [`gamma_l`, `gamma_u`], so a parameter that starts at zero needs `gamma_l > 0`.
    """

    state_names = ("mean", "var")
    fuses_decay = True

    def __init__(
        self,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        gamma_l: float = 0.0,
        gamma_u: float = 10.0,
        eps: float = 1e-06,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(
            eta=eta,
            beta1=beta1,
            beta2=beta2,
            gamma_l=gamma_l,
            gamma_u=gamma_u,
            eps=eps,
            bias_correction=bias_correction,
        )

    @staticmethod
    def rule(
        *operands: Variable,
        gamma_l: float,
        gamma_u: float,
        eps: float,
        bias_correction: bool,
        **gaps: float,
    ) -> Variables:
        w, g, m, v, t, lr, decay = operands
        corrections = _corrections(t, corrects=bias_correction, **gaps)
        step, m, v = _lamb_step(w, g, m, v, decay, *corrections, eps=eps, **gaps)
        rate = _lamb_rate(lr, F.norm(w), F.norm(step), low=gamma_l, high=gamma_u, eps=eps)
        return w - rate * step, m, v
