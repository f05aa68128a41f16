"""Non-maximum suppression of overlapping boxes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nnlayers.functions.arrays.shaping import concatenate
from nnlayers.functions.arrays.slicing import part
from nnlayers.functions.indexing.dynamic_shapes import FindIndices
from nnlayers.functions.indexing.sorting import ArgSort
from nnlayers.functions.linalg.products import swap_last
from nnlayers.graph.context import widened
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.registry import registered
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.plan.fallback import FastReference

__all__ = ["nms_detection2d", "onnx_non_max_suppression"]


def _corners(boxes: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high corners, from a centre and a size or from any two opposite corners."""
    a, b = boxes[..., :2], boxes[..., 2:]
    return (a - b / 2, a + b / 2) if centred else (np.minimum(a, b), np.maximum(a, b))


def _survivors(
    low: np.ndarray, high: np.ndarray, order: np.ndarray, limit: float, greedy: bool = True
) -> Iterator[int]:
    """The boxes in `order` whose intersection over union with no earlier one exceeds `limit`.

    With `greedy`, only the earlier ones that survive count.
    """
    areas, dropped = (high - low).prod(-1), np.zeros(len(low), bool)
    while len(order):
        best, order = order[0], order[1:]
        if not dropped[best]:
            yield int(best)
        sides = np.minimum(high[order], high[best]) - np.maximum(low[order], low[best])
        shared = np.maximum(sides, 0).prod(-1)
        with np.errstate(invalid="ignore", divide="ignore"):
            dropped[order] |= shared / (areas[order] + areas[best] - shared) > limit
        if greedy:
            order = order[~dropped[order]]


class Suppress(FastReference, Function):
    """1 for each box that has a score and survives, and else 0, as (B, G, N).

    It takes boxes (B, N, 4) as centres and sizes, and for each of G groups the scores (B, G, N)
    and the indices that sort them.
    """

    roles = (Role.VALUE, Role.VALUE, Role.INDEX)

    def __init__(self, limit: float, greedy: bool) -> None:
        self.limit, self.greedy = limit, greedy

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[1].shape, np.uint8),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        (boxes, scores, orders), (kept,) = inputs, outputs
        low, high = _corners(boxes, centred=True)
        kept[...] = 0
        for sample, group in np.ndindex(scores.shape[:2]):
            order = orders[sample, group]
            scored = order[scores[sample, group, order] != 0]
            survivors = _survivors(low[sample], high[sample], scored, self.limit, self.greedy)
            kept[sample, group, list(survivors)] = 1

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return None, None, None


@elementwise
def _from_threshold(score: Expr, *, threshold: float) -> Expr:
    return s.where(score < threshold, 0, score)


@elementwise
def _if_kept(score: Expr, kept: Expr) -> Expr:
    return s.where(kept, score, 0)


@operation("NmsDetection2d")
def nms_detection2d(
    x: Variable,
    thresh: float | None = None,
    nms: float | None = None,
    nms_per_class: bool | None = None,
) -> Variable:
    """YOLO's detections, with the scores of weak and of overlapping boxes set to 0.

    `x` and the result are (B, N, 5 + C): a box's centre and size, its objectness, and its class
    probabilities, which come out multiplied by the objectness. A score under `thresh` (0.5) is
    weak. A box whose intersection over union with a better one that stays exceeds `nms` (0.45)
    loses that class's score. With `nms_per_class=False` the boxes are ranked by objectness, the
    better one need not stay, and every score is lost.
    """
    if x.ndim != 3 or x.shape[-1] < 5:
        raise ValueError(f"x must be (B, N, 5 + classes), got shape {x.shape}")
    threshold = 0.5 if thresh is None else thresh
    per_class = nms_per_class is None or nms_per_class
    boxes = part(x, 2, 0, 4)
    with widened():
        objectness = _from_threshold(part(x, 2, 4, 5), threshold=threshold)
        classes = _from_threshold(objectness * part(x, 2, 5, None), threshold=threshold)
        scores = swap_last(classes if per_class else objectness)
        suppress = Suppress(0.45 if nms is None else float(nms), greedy=bool(per_class))
        kept = swap_last(suppress(boxes, scores, ArgSort(descending=True)(scores)))
    objectness = objectness if per_class else _if_kept(objectness, kept)
    return concatenate(boxes, objectness, _if_kept(classes, kept))


class ONNXNonMaxSuppression(FindIndices):
    def __init__(self, centred: int, most: int, iou_limit: float, least_score: float) -> None:
        self.center_point_box, self.max_output_boxes_per_class = centred, most
        self.iou_threshold, self.score_threshold = iou_limit, least_score

    def find(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        boxes, scores = (x.astype(np.result_type(x, np.float32)) for x in inputs)
        if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ValueError(
                "onnx_non_max_suppression: boxes and scores must be (B, N, 4) and (B, C, N), got "
                f"{boxes.shape} and {scores.shape}"
            )
        low, high = _corners(boxes, bool(self.center_point_box))
        found = []
        for sample, label in np.ndindex(scores.shape[:2]):
            order = np.argsort(-scores[sample, label], stable=True)
            order = order[scores[sample, label, order] >= self.score_threshold]
            kept = _survivors(low[sample], high[sample], order, self.iou_threshold)
            best = itertools.islice(kept, max(self.max_output_boxes_per_class, 0))
            found += [(sample, label, box) for box in best]
        return [np.array(found, np.int64).reshape(-1, 3)]


@registered("ONNXNonMaxSuppression")
def onnx_non_max_suppression(
    boxes: Variable,
    scores: Variable,
    center_point_box: int | None = None,
    max_output_boxes_per_class: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
) -> Variable:
    """ONNX's NonMaxSuppression: the M boxes that stay, as rows (sample, class, box) of (M, 3).

    `boxes` (B, N, 4) holds opposite corners, or with `center_point_box` centres and sizes, and
    `scores` is (B, C, N). A box stays if it scores at least `score_threshold` and its intersection
    over union with no better one exceeds `iou_threshold`. Every argument defaults to 0. The values
    at this call settle M. A later run that finds another M raises.
    """
    function = ONNXNonMaxSuppression(
        int(center_point_box or 0),
        int(max_output_boxes_per_class or 0),
        float(iou_threshold or 0),
        float(score_threshold or 0),
    )
    result: Variable = function.fitted("onnx_non_max_suppression", boxes, scores)(boxes, scores)
    return result
