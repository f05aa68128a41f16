"""Activations. Each keeps the shape of its input."""

from __future__ import annotations

import math

from nnlayers.graph.formula import formula
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr

__all__ = ["gelu", "relu", "sigmoid", "tanh"]


@formula("ReLU")
def relu(x: Expr, inplace: bool = False) -> Expr:
    """`max(x, 0)`. The gradient at 0 is 0."""
    return s.maximum(x, 0)


@relu.gradient
def _relu_gradient(dy: Expr, x: Expr, inplace: bool) -> Expr:
    # Reads the output, which the next layer keeps anyway.
    return s.where(relu(x) > 0, dy, 0)


@formula("Tanh")
def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent."""
    return s.tanh(x)


@formula("Sigmoid")
def sigmoid(x: Expr) -> Expr:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + s.exp(-x))


@sigmoid.gradient
def _sigmoid_gradient(dy: Expr, x: Expr) -> Expr:
    y: Expr = sigmoid(x)
    return dy * y * (1 - y)


@formula("GELU")
def gelu(x: Expr, approximate: bool = True) -> Expr:
    """`x * P(X <= x)` for a standard normal X: by the tanh approximation, or else exactly."""
    if approximate:
        return 0.5 * x * (1 + s.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + s.erf(x * math.sqrt(0.5)))
