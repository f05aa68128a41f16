"""Random functions. Each draws anew at every forward, also when it is given a seed."""

from __future__ import annotations

from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.random import uniform
from nnlayers.graph.variable import Variable
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr

__all__ = ["dropout"]


@elementwise
def _drop(x: Expr, draw: Expr, *, p: float, scale: float) -> Expr:
    return s.where(draw < p, 0, x * scale)


@operation("Dropout")
def dropout(x: Variable, p: float = 0.5, seed: int = -1) -> Variable:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`. Always on."""
    if not 0 <= p < 1:
        raise ValueError(f"p must be at least 0 and below 1, got {p}")
    y: Variable = _drop(x, uniform(x.shape, seed), p=p, scale=1 / (1 - p)) if p else x
    return y
