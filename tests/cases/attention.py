import numpy as np
from scipy.special import softmax

import nnlayers.functions as F
from tests.support.case import Case


def case(name, inputs, causal=False, scale=None, window=None):
    def reference(q, k, v, mask=None):
        k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if causal:
            scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
        if window:
            distance = abs(np.subtract.outer(*map(np.arange, scores.shape[-2:])))
            scores = np.where(distance < window, scores, -np.inf)
        seeing = np.isfinite(scores).any(-1, keepdims=True)
        return softmax(np.where(seeing, scores, 0), -1) * seeing @ v

    options = {"causal": causal, "scale": scale, "window": window}
    return Case(
        F.scaled_dot_product_attention, reference, inputs, options, name=f"attention-{name}"
    )


SHAPES = [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)]
CASES = [
    case("plain", SHAPES, scale=0.3),
    case("causal", [(1, 2, 33, 8)] * 3, causal=True),
    case("added-mask", [*SHAPES, (2, 1, 5, 7)]),
    case("boolean-mask", [*SHAPES, np.arange(7) % 3 != 1], causal=True),
    case("grouped-window", [(2, 4, 9, 4), (2, 2, 5, 4), (2, 2, 5, 3)], window=3),
]
