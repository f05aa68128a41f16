"""Sums of numbers that are given by their logarithms."""

from __future__ import annotations

import functools
import math

from nnlayers.functions.reductions.reduction import Axes, without_axes
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise, formula
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import as_axes
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = ["logaddexp", "logsumexp"]


def _shift(peak: Expr) -> Expr:
    return s.stop_gradient(s.where(abs(peak) < math.inf, peak, 0.0))


@elementwise
def shifted_exp(x: Expr, peak: Expr) -> Expr:
    return s.exp(x - _shift(peak))


@elementwise
def shifted_log(total: Expr, peak: Expr) -> Expr:
    # The selection keeps the gradient of an empty sum at 0.
    return s.where(total == 0, -math.inf, s.log(total) + _shift(peak))


def log_add(*terms: Expr) -> Expr:
    """As `logsumexp`, of a few values in a formula."""
    peak = functools.reduce(s.maximum, terms)
    total: Expr = shifted_log(sum(shifted_exp(x, peak) for x in terms), peak)
    return total


@formula("LogAddExp")
def logaddexp(x0: Expr, x1: Expr) -> Expr:
    """`log(exp(x0) + exp(x1))`, which neither overflows nor underflows."""
    return log_add(x0, x1)


@operation("LogSumExp")
def logsumexp(x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """`log(sum(exp(x)))` over `axis`, by default all, which neither overflows nor underflows.

    Where every term is -inf, or there is none, it is -inf and the gradient is 0.
    """
    axes = as_axes(axis, x.ndim)
    with widened():
        if x.size == 0:
            y = full(tuple(1 if i in axes else n for i, n in enumerate(x.shape)), -math.inf)
        else:
            peak = views.detach(reduce("max", x, axes))
            y = shifted_log(reduce("sum", shifted_exp(x, peak), axes), peak)
    return without_axes(y, axes, keepdims)
