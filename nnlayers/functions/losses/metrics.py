"""Counts of a classifier's mistakes. They have no gradient."""

from __future__ import annotations

import numpy as np

from nnlayers.functions.indexing.rows import AddRows
from nnlayers.functions.losses.criteria import as_targets
from nnlayers.functions.losses.softmax import as_labels, at_labels, checked_label, class_axis
from nnlayers.functions.reductions.reduction import ArgExtreme, as_rows
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import cast
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["binary_error", "confusion_matrix", "top_n_error"]


@elementwise
def _rivals(x: Expr, labelled: Expr) -> Expr:
    return s.to_float(~(x < labelled))


@elementwise
def _missed(rivals: Expr, label: Int, *, n: float) -> Expr:
    return s.to_float((label >= 0) & (rivals > n))


@operation("TopNError")
def top_n_error(x: Variable, target: Variable, axis: int | None = None, n: int = 1) -> Variable:
    """1 where the label's score is not among the `n` highest on `axis`, and else 0.

    Scores (N, C) and labels (N, 1) or (N,) give the labels' shape. A tie or a NaN counts against
    the label, and a negative label gives 0.
    """
    if n < 1:
        raise ValueError(f"n must be at least 1, got {n}")
    axis = class_axis(x, axis)
    what = "top_n_error: label"
    label = checked_label(as_labels(x, target, axis), classes=x.shape[axis], what=what)
    with widened():
        rivals = reduce("sum", _rivals(x, at_labels(x, label, axis)), (axis,))
        return views.reshape(_missed(rivals, label, n=n), target.shape)


@elementwise
def _binary_error(x: Expr, target: Expr) -> Expr:
    return s.to_float(((x >= 0.5) != (target >= 0.5)) | (x != x))


@operation("BinaryError", in_formula=_binary_error)
def binary_error(x: Variable, target: Variable) -> Variable:
    """1 where `x >= 0.5` and `target >= 0.5` disagree or `x` is NaN, in the shape of `x`."""
    error: Variable = _binary_error(x, as_targets(x, target))
    return error


@elementwise
def _cell(label: Int, predicted: Int, *, classes: int) -> Int:
    return s.maximum(label, 0) * classes + predicted


@operation("ConfusionMatrix")
def confusion_matrix(x: Variable, target: Variable, axis: int | None = None) -> Variable:
    """`y[i, j]` counts the samples with label `i` whose first highest score is that of class `j`.

    Scores (N, C) and labels (N, 1) or (N,) give (C, C) in int32. Negative labels are left out.
    """
    axis = class_axis(x, axis)
    classes, count = x.shape[axis], target.size
    if classes == 0:
        raise ValueError(f"axis {axis} of shape {x.shape} has no classes")
    label = views.reshape(as_labels(x, target, axis), (count, 1))
    label = checked_label(label, classes=classes, what="confusion_matrix: label")
    predicted = views.reshape(ArgExtreme("max")(as_rows(x, (axis,))), (count, 1))
    cells = views.reshape(_cell(label, predicted, classes=classes), (count,))
    counts = AddRows(classes * classes)(label >= 0, cells)
    return views.reshape(cast(counts, np.int32), (classes, classes))
