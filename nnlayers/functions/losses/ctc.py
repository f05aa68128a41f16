"""Connectionist temporal classification, as a recurrence over the ways to align a label."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable

from nnlayers.functions.indexing.rows import checked_index
from nnlayers.functions.losses.softmax import log_softmax
from nnlayers.functions.reductions.log_sums import log_add
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int
from nnlayers.services import services

__all__ = ["ctc_loss"]

# State s is a blank if it is even, and else label s // 2. A path stays, moves on, or skips a blank
# between different labels. alpha is the log-probability of the paths to s in the first t frames.
_ALIGNMENTS = """
    symbol[b, 2 * l + 1] = labels[b, l] - blank
    skips[b, s] = (symbol[b, s] != 0) & (symbol[b, s] != symbol[b, s - 2])
    emitted[b, t, s] = log_p[b, t, symbol[b, s] + blank]
    alpha[b, 0, s] = where(s == 0, 0, -inf)
    alpha[b, t + 1, s] += emitted[b, t, s] + log_add(
        alpha[b, t, s], alpha[b, t, s - 1], where(skips[b, s], alpha[b, t, s - 2], -inf))
    loss[b] = -log_add(alpha[b, frames[b], 2 * count[b]], alpha[b, frames[b], 2 * count[b] - 1])
"""


@functools.cache
def _alignments() -> Callable[..., Variable]:
    states = "2 * labels.shape[1] + 1"
    return services.loop_nest(
        _ALIGNMENTS,
        bounds={"t": "log_p.shape[1]"},
        padding={"symbol": 0, "alpha": float("-inf")},
        shapes={
            "symbol": ("labels.shape[0]", states),
            "alpha": ("labels.shape[0]", "log_p.shape[1] + 1", states),
        },
        arguments={"blank": 0},
        functions={"log_add": log_add},
    )


@elementwise
def _label_or_blank(label: Int, position: Int, count: Int, *, classes: int, blank: int) -> Int:
    counts = position < count
    label = s.checked(s.where(counts, label, blank), 0, classes, "ctc_loss: label")
    what = f"ctc_loss: no label may be the blank, {blank}, and a distance from it of"
    distance = s.checked(s.where(counts, abs(label - blank), 1), 1, max(classes, 2), what)
    return s.where(counts, blank + s.where(label < blank, -distance, distance), blank)


@elementwise
def _frame_or_zero(logit: Expr, position: Int, frames: Int) -> Expr:
    return s.where(position < frames, s.to_float(logit), 0)


@operation("CTCLoss")
def ctc_loss(
    logits: Variable,
    labels: Variable,
    logit_lengths: Variable,
    label_lengths: Variable,
    blank: int = 0,
) -> Variable:
    """The negative log-probability of each label: (B, T, C), (B, L), (B,) and (B,) give (B,).

    It takes the softmax of `logits` itself. What lies past a sample's lengths is ignored, and no
    label before them may be `blank`. A label that cannot fit its frames gives inf, with a gradient
    of 0.
    """
    shapes = [x.shape for x in (logits, labels, logit_lengths, label_lengths)]
    if list(map(len, shapes)) != [3, 2, 1, 1] or len({shape[0] for shape in shapes}) > 1:
        given = ", ".join(map(str, shapes))
        raise ValueError(f"expected the shapes (B, T, C), (B, L), (B,) and (B,), got {given}")
    (batch, length, classes), longest = logits.shape, labels.shape[1]
    if not isinstance(blank, numbers.Integral) or not 0 <= blank < classes:
        raise ValueError(f"blank must be one of the {classes} classes, got {blank}")
    frames = checked_index(logit_lengths, size=length + 1, what="ctc_loss: logit length")
    count = checked_index(label_lengths, size=longest + 1, what="ctc_loss: label length")
    counts = views.reshape(count, (batch, 1))
    labels = _label_or_blank(
        labels, positions(labels.shape, 1), counts, classes=classes, blank=blank
    )
    with widened():
        used = _frame_or_zero(
            logits, positions(logits.shape, 1), views.reshape(frames, (batch, 1, 1))
        )
        log_p = log_softmax(used, axis=2)
        return _alignments()(labels=labels, log_p=log_p, frames=frames, count=count, blank=blank)
