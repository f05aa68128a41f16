"""Adam and its relatives."""

from __future__ import annotations

from nnlayers.graph.formula import elementwise
from nnlayers.graph.variable import Variable
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr
from nnlayers.solvers.solver import Solver

__all__ = ["Adam"]


@elementwise
def _corrected_rate(lr: Expr, t: Expr, *, gap1: float, gap2: float) -> Expr:
    # From 1 - beta, since beta itself loses most of that gap's digits in float32.
    return lr * s.sqrt(-s.expm1(t * s.log1p(-gap2))) / -s.expm1(t * s.log1p(-gap1))


@elementwise
def _adam(
    w: Expr, g: Expr, m: Expr, v: Expr, rate: Expr, *, gap1: float, gap2: float, eps: float
) -> tuple[Expr, Expr, Expr]:
    m = m + gap1 * (g - m)
    v = v + gap2 * (g * g - v)
    return w - rate * m / (s.sqrt(v) + eps), m, v


class Adam(Solver):
    """`w -= alpha * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)`.

    `m` and `v` are moving averages of the gradient and of its square.
    """

    _state_names = ("mean", "var")

    def __init__(
        self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08
    ) -> None:
        super().__init__(alpha, beta1=beta1, beta2=beta2, eps=eps)

    @staticmethod
    def _rule(*operands: Variable, beta1: float, beta2: float, eps: float) -> tuple[Variable, ...]:
        *arrays, t, lr = operands
        gaps = {"gap1": 1 - beta1, "gap2": 1 - beta2}
        return tuple(_adam(*arrays, _corrected_rate(lr, t, **gaps), eps=eps, **gaps))
