"""Losses. None is reduced over the batch: apply `mean` or `sum` to the result."""

from __future__ import annotations

import numpy as np

from nnlayers.functions.elementwise.activation import sigmoid
from nnlayers.functions.losses.softmax import as_labels, at_labels, checked_label, class_axis
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.formula import elementwise, formula
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = [
    "absolute_error",
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "epsilon_insensitive_loss",
    "huber_loss",
    "kl_multinomial",
    "sigmoid_cross_entropy",
    "squared_error",
]

_LEAST_PROBABILITY = float(np.finfo(np.float32).tiny)
_KL_EPSILON = 1e-8


@formula("SquaredError")
def squared_error(x0: Expr, x1: Expr) -> Expr:
    """`(x0 - x1) ** 2`, broadcast."""
    return (x0 - x1) ** 2


@formula("AbsoluteError")
def absolute_error(x0: Expr, x1: Expr) -> Expr:
    """`|x0 - x1|`, broadcast. Where they are equal, the gradient of `x0` is -1."""
    return abs(x1 - x0)


@formula("HuberLoss")
def huber_loss(x0: Expr, x1: Expr, delta: float = 1.0) -> Expr:
    """With `d = |x0 - x1|`, broadcast: `d ** 2` below `delta`, else `delta * (2 * d - delta)`."""
    d = x0 - x1
    return s.where(abs(d) < delta, d * d, delta * (2 * abs(d) - delta))


@formula("EpsilonInsensitiveLoss")
def epsilon_insensitive_loss(x0: Expr, x1: Expr, epsilon: float) -> Expr:
    """`max(|x0 - x1| - epsilon, 0)`, broadcast."""
    return s.maximum(abs(x0 - x1) - epsilon, 0)


def as_targets(x: Variable, target: Variable) -> Variable:
    """`target` in the shape of `x`, so that (N,) against (N, 1) never spreads to (N, N)."""
    if (*target.shape, 1) == x.shape:
        return views.reshape(target, x.shape)
    try:
        return views.broadcast(target, x.shape)
    except ValueError:
        raise ValueError(f"target has shape {target.shape}, expected {x.shape}") from None


@elementwise
def _sigmoid_cross_entropy(x: Expr, target: Expr) -> Expr:
    return s.maximum(x, 0) - x * target + s.log1p(s.exp(-abs(x)))


@_sigmoid_cross_entropy.gradient
def _sigmoid_cross_entropy_gradient(dy: Expr, x: Expr, target: Expr) -> tuple[Expr, Expr]:
    return dy * (sigmoid(x) - target), -dy * x


@operation("SigmoidCrossEntropy", in_formula=_sigmoid_cross_entropy)
def sigmoid_cross_entropy(x: Variable, target: Variable) -> Variable:
    """`binary_cross_entropy(sigmoid(x), target)` without overflow, in the shape of `x`.

    A target may lie anywhere from 0 to 1.
    """
    loss: Variable = _sigmoid_cross_entropy(x, as_targets(x, target))
    return loss


@elementwise
def _negative_log(probability: Expr) -> Expr:
    return -s.log(s.maximum(probability, _LEAST_PROBABILITY))


@_negative_log.gradient
def _negative_log_gradient(dy: Expr, probability: Expr) -> Expr:
    # A probability of 0 must still be pushed up.
    return -dy / s.maximum(probability, _LEAST_PROBABILITY)


@elementwise
def _binary_cross_entropy(x: Expr, target: Expr) -> Expr:
    loss: Expr = target * _negative_log(x) + (1 - target) * _negative_log(1 - x)
    return loss


@operation("BinaryCrossEntropy", in_formula=_binary_cross_entropy)
def binary_cross_entropy(x: Variable, target: Variable) -> Variable:
    """`-(target * log(x) + (1 - target) * log(1 - x))`, in the shape of `x`.

    A probability counts as at least 1.2e-38, so the loss stays finite.
    """
    loss: Variable = _binary_cross_entropy(x, as_targets(x, target))
    return loss


@elementwise
def _labelled_negative_log(probability: Expr, label: Int) -> Expr:
    return s.where(label < 0, 0, _negative_log(probability))


@operation("CategoricalCrossEntropy")
def categorical_cross_entropy(x: Variable, target: Variable, axis: int | None = None) -> Variable:
    """`-log(x[target])`: probabilities (N, C) and labels (N, 1) or (N,) give the labels' shape.

    The classes are on `axis`, by default the last. A negative label gives no loss and no gradient.
    """
    axis = class_axis(x, axis)
    what = "categorical_cross_entropy: label"
    label = checked_label(as_labels(x, target, axis), classes=x.shape[axis], what=what)
    with widened():
        return views.reshape(_labelled_negative_log(at_labels(x, label, axis), label), target.shape)


@elementwise
def _divergence(p: Expr, q: Expr) -> Expr:
    return p * (s.log(p + _KL_EPSILON) - s.log(q + _KL_EPSILON))


@operation("KLMultinomial")
def kl_multinomial(p: Variable, q: Variable, base_axis: int = 1) -> Variable:
    """`sum(p * log((p + 1e-8) / (q + 1e-8)))` from `base_axis` on: (*B, *D) twice gives (*B, 1)."""
    if p.shape != q.shape:
        raise ValueError(f"p and q must have one shape, got {p.shape} and {q.shape}")
    base_axis = as_axis(base_axis, p.ndim, "base_axis")
    with widened():
        total = reduce("sum", _divergence(p, q), tuple(range(base_axis, p.ndim)))
    return views.reshape(total, (*p.shape[:base_axis], 1))
