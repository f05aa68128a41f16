import numpy as np

import nnlayers.functions as F
from tests.support.case import Case


def overlap(a, b):
    """The intersection over union of boxes (x, y, width, height)."""
    sides = np.minimum((a[2:] + b[2:]) / 2 - abs(a[:2] - b[:2]), np.minimum(a[2:], b[2:]))
    shared = sides.clip(0).prod()
    return shared / (a[2:].prod() + b[2:].prod() - shared)


def survivors(boxes, scores, least, greedy=True):
    kept = []
    for i in np.argsort(-scores):
        rivals = kept if greedy else np.flatnonzero(scores > scores[i])
        if scores[i] >= least and all(overlap(boxes[i], boxes[j]) <= 0.3 for j in rivals):
            kept.append(i)
    return kept


def detection(per_class):
    def reference(x):
        y = x.copy()
        y[..., 5:] *= y[..., 4:5]
        y[..., 4:] *= y[..., 4:] >= 0.25
        for rows in y:
            for column in range(5, 8) if per_class else [4]:
                kept = survivors(rows[:, :4], rows[:, column], 0.25, greedy=per_class)
                dropped = ~np.isin(range(len(rows)), kept)
                rows[dropped, column if per_class else slice(4, None)] = 0
        return y

    options = {"thresh": 0.25, "nms": 0.3, "nms_per_class": per_class}
    return Case(F.nms_detection2d, reference, [(2, 40, 8)], options, domain=(0.1, 1), order=1)


CASES = [
    detection(per_class=True),
    detection(per_class=False),
    Case(
        F.onnx_non_max_suppression,
        lambda boxes, scores: np.array(
            [
                (b, c, i)
                for b, c in np.ndindex(2, 3)
                for i in survivors(boxes[b], scores[b, c], 0.4)[:5]
            ]
        ),
        [(2, 12, 4), (2, 3, 12)],
        {
            "center_point_box": 1,
            "max_output_boxes_per_class": 5,
            "iou_threshold": 0.3,
            "score_threshold": 0.4,
        },
        domain=(0.1, 1),
        order=0,
    ),
]
