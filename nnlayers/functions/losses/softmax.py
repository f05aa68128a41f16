"""Softmax, its logarithm and its cross-entropy.

`forward` is the reference. Other extensions fuse `expand` into one kernel that works row by row.
"""

from __future__ import annotations

import numpy as np

from nnlayers.functions.elementwise.arithmetic import exp
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Spec, as_axis
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["log_softmax", "softmax", "softmax_cross_entropy"]


@elementwise
def _shifted_exp(x: Expr, peak: Expr) -> Expr:
    return s.exp(x - peak)


@elementwise
def _log_probability(x: Expr, peak: Expr, total: Expr) -> Expr:
    return x - peak - s.log(total)


class _AlongAxis(Function):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[0].shape, self.context.dtype),)

    def _sum(self, x: Variable) -> Variable:
        return reduce("sum", x, (self.axis,))

    def _exponentials(self, x: Variable) -> tuple[Variable, Variable, Variable]:
        """Each row's maximum, the exponentials below it, and their sum."""
        with widened():
            peak = reduce("max", x, (self.axis,))
            exponentials = _shifted_exp(x, peak)
            return peak, exponentials, self._sum(exponentials)


class Softmax(_AlongAxis):
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        np.exp(x - x.max(self.axis, keepdims=True), out=y)
        y /= y.sum(self.axis, keepdims=True)

    def expand(self, inputs: Variables) -> Variables:
        _, exponentials, total = self._exponentials(inputs[0])
        with widened():
            scale = 1 / total
        return (exponentials * scale,)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (y,) = grads, outputs
        return (y * (dy - self._sum(dy * y)),)


class LogSoftmax(_AlongAxis):
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (x,), (y,) = inputs, outputs
        np.subtract(x, x.max(self.axis, keepdims=True), out=y)
        y -= np.log(np.exp(y).sum(self.axis, keepdims=True))

    def expand(self, inputs: Variables) -> Variables:
        peak, _, total = self._exponentials(inputs[0])
        return (_log_probability(inputs[0], peak, total),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (y,) = grads, outputs
        return (dy - exp(y) * self._sum(dy),)


@elementwise
def _smoothed_target(label: Int, position: Int, *, smoothing: float, classes: int) -> Expr:
    share = smoothing / classes
    return s.where(position == label, 1 - smoothing + share, share)


@elementwise
def _weighted_logit(x: Expr, target: Expr, peak: Expr) -> Expr:
    return s.where(target == 0, 0, target * (x - peak))


@elementwise
def _labelled_logit(x: Expr, label: Int, position: Int, peak: Expr) -> Expr:
    return s.where(position == label, x - peak, 0)


@elementwise
def _cross_entropy(picked: Expr, total: Expr, label: Int, *, classes: int) -> Expr:
    label = checked_label(label, classes=classes, what="softmax_cross_entropy: label")
    return s.where(label < 0, 0, s.log(total) - picked)


@elementwise
def _cross_entropy_gradient(dy: Expr, e: Expr, total: Expr, target: Expr, label: Int) -> Expr:
    return s.where(label < 0, 0, dy * (e * (1 / total) - target))


class SoftmaxCrossEntropy(_AlongAxis):
    """The loss of logits against labels, which have size 1 on the class axis. It stays float32."""

    roles = (Role.VALUE, Role.STORED)

    def __init__(self, axis: int, smoothing: float) -> None:
        self.axis, self.smoothing = axis, smoothing

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[1].shape, self.context.wide_dtype),)

    def _target(self, x: Variable, label: Variable) -> Variable:
        where, classes = positions(x.shape, self.axis), x.shape[self.axis]
        target: Variable = _smoothed_target(label, where, smoothing=self.smoothing, classes=classes)
        return target

    def expand(self, inputs: Variables) -> Variables:
        x, label = inputs
        peak, _, total = self._exponentials(x)
        with widened():
            if self.smoothing:
                picked = self._sum(_weighted_logit(x, self._target(x, label), peak))
            else:
                picked = self._sum(_labelled_logit(x, label, positions(x.shape, self.axis), peak))
            return (_cross_entropy(picked, total, label, classes=x.shape[self.axis]),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (dy,), (x, label) = grads, inputs
        with widened():
            target = self._target(x, label)
            _, exponentials, total = self._exponentials(x)
        return _cross_entropy_gradient(dy, exponentials, total, target, label), None


def class_axis(x: Variable, axis: int | None) -> int:
    return as_axis(-1 if axis is None else axis, x.ndim)


def as_labels(x: Variable, target: Variable, axis: int) -> Variable:
    """`target` with size 1 on the class axis of `x`, which it may also lack."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if target.shape not in (shape, shape[:axis] + shape[axis + 1 :]):
        raise ValueError(f"target has shape {target.shape}, expected {shape} for x {x.shape}")
    return views.reshape(views.as_index(target), shape)


@elementwise
def checked_label(label: Int, *, classes: int, what: str) -> Int:
    """`label`, which must be below `classes`. Any negative one becomes -1."""
    # NaN and inf arrive as the least int64, and must not pass for "no label".
    return s.checked(s.where(label < -(2**62), label, s.maximum(label, -1)), -1, classes, what)


@elementwise
def _if_labelled(x: Expr, label: Int, position: Int) -> Expr:
    return s.where(position == label, x, 0)


def at_labels(x: Variable, label: Variable, axis: int) -> Variable:
    """`x` at `label` on `axis`, which stays with size 1, or 0 where the label is negative."""
    return reduce("sum", _if_labelled(x, label, positions(x.shape, axis)), (axis,))


@operation("Softmax")
def softmax(x: Variable, axis: int | None = None) -> Variable:
    """`exp(x) / sum(exp(x))` along `axis`, by default the last, in the shape of `x`."""
    y: Variable = Softmax(class_axis(x, axis))(x)
    return y


@operation("LogSoftmax")
def log_softmax(x: Variable, axis: int | None = None) -> Variable:
    """`x - log(sum(exp(x)))` along `axis`, by default the last, in the shape of `x`."""
    y: Variable = LogSoftmax(class_axis(x, axis))(x)
    return y


@operation("SoftmaxCrossEntropy")
def softmax_cross_entropy(
    x: Variable, target: Variable, axis: int | None = None, label_smoothing: float = 0.0
) -> Variable:
    """`-log(softmax(x)[target])`: logits (N, C) and labels (N, 1) or (N,) give the labels' shape.

    A negative label gives no loss and no gradient. `label_smoothing` moves that share of the
    target from the label to all classes alike.
    """
    axis = class_axis(x, axis)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, got {label_smoothing}")
    loss = SoftmaxCrossEntropy(axis, label_smoothing)(x, as_labels(x, target, axis))
    return views.reshape(loss, target.shape)
