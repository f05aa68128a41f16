"""Vector norms, and clipping by them. No square overflows, and a zero vector stays zero."""

from __future__ import annotations

import math
from typing import Any

from nnlayers.functions.elementwise.logic import maximum2, maximum_scalar
from nnlayers.functions.reductions import reduction
from nnlayers.functions.reductions.reduction import Axes, without_axes
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import widened
from nnlayers.graph.formula import elementwise, formula
from nnlayers.graph.function import Gradients, Variables
from nnlayers.graph.operand import Operand
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import as_axes
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = ["clip_by_norm", "clip_grad_by_norm", "clip_grad_by_value", "norm", "norm_normalization"]


@elementwise
def _usable_scale(peak: Expr) -> Expr:
    return s.where((peak > 0) & (peak < math.inf), peak, 1)


@elementwise
def _root(total: Expr, *, exponent: float) -> Expr:
    return s.where(total == 0, 0, total**exponent)


_root._fixes = lambda exponent: exponent in (0.5, 1)  # These need no `pow`.


def p_norm(x: Variable, axes: tuple[int, ...], p: float | None = None) -> Variable:
    """The norm over `axes`, which stay with size 1. It is never under 32 bits."""
    p = 2 if p is None else p
    if not p > 0:
        raise ValueError(f"p must be positive, got {p}")
    with widened():
        if p == math.inf:
            length: Variable = _root(reduction.max(abs(x), axes, keepdims=True), exponent=1)
        else:
            # Any scale gives the same norm, so this one needs no gradient.
            scale = _usable_scale(reduce("max", abs(x), axes))
            length = scale * _root(reduce("sum", abs(x / scale) ** p, axes), exponent=1 / p)
    return length


@operation("Norm")
def norm(
    x: Variable, p: float | None = None, axis: Axes = None, keepdims: bool = False
) -> Variable:
    """`sum(|x| ** p) ** (1 / p)` over `axis`, by default all. `p` defaults to 2, and may be inf.

    `keepdims` leaves those axes, with size 1. A zero vector has gradient 0.
    """
    axes = as_axes(axis, x.ndim)
    return without_axes(p_norm(x, axes, p), axes, keepdims)


@elementwise
def rescale(x: Expr, length: Expr, *, to: float = 1.0, eps: float = 0.0) -> Expr:
    """`x`, whose norm is `length`, with the norm `to`."""
    return s.where(length == 0, 0, x / s.maximum(length, eps) * to)


@operation("NormNormalization")
def norm_normalization(
    x: Variable, p: float | None = None, axes: Axes = None, eps: float = 1e-12
) -> Variable:
    """`x / max(norm(x, p, axes), eps)`, in the shape of `x`. A zero vector has gradient 0."""
    y: Variable = rescale(x, p_norm(x, as_axes(axes, x.ndim, "axes"), p), eps=eps)
    return y


def clip_by_norm(x: Variable, clip_norm: Any, axis: Axes = None) -> Variable:
    """`x * clip_norm / max(norm(x), clip_norm)`, with the 2-norm over `axis`, by default all.

    `clip_norm` is a positive number, or a Variable that broadcasts to `x`.
    """
    is_array = isinstance(clip_norm, Operand)
    if not is_array and not clip_norm > 0:
        raise ValueError(f"clip_by_norm: clip_norm must be positive, got {clip_norm}")
    with widened():
        length = norm(x, axis=axis, keepdims=True)
        factor = clip_norm / (maximum2 if is_array else maximum_scalar)(length, clip_norm)
    y: Variable = x * factor
    return y


class RescaleGradient(Composite):
    def __init__(self, length: float, axes: tuple[int, ...]) -> None:
        self.length, self.axes = length, axes

    def expand(self, inputs: Variables) -> Variables:
        return (views.Alias()(inputs[0]),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (rescale(grads[0], p_norm(grads[0], self.axes), to=self.length),)


@operation("ClipGradByNorm")
def clip_grad_by_norm(x: Variable, clip_norm: float | None = None, axes: Axes = None) -> Variable:
    """A copy of `x`, whose gradient `g` becomes `clip_norm * g / norm(g)`, even if that is larger.

    `clip_norm` defaults to 1. The 2-norm is over `axes`, by default all.
    """
    length = 1.0 if clip_norm is None else clip_norm
    if not length >= 0:
        raise ValueError(f"clip_norm must not be negative, got {clip_norm}")
    y: Variable = RescaleGradient(length, as_axes(axes, x.ndim, "axes"))(x)
    return y


@formula("ClipGradByValue")
def clip_grad_by_value(x: Expr, min: Expr, max: Expr) -> Expr:
    """A copy of `x`, whose gradient is clipped to lie between `min` and `max`, which broadcast."""
    return x


@clip_grad_by_value.gradient
def _clipped_gradient(dy: Expr, x: Expr, min: Expr, max: Expr) -> tuple[Expr, None, None]:
    return s.where(dy > max, max, s.maximum(dy, min)), None, None
