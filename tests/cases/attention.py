import numpy as np
from scipy.special import softmax

import nnlayers.functions as F
from tests.support.case import Case


def case(name, inputs, causal=False, scale=None):
    def reference(q, k, v, mask=None):
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if causal:
            scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
        return softmax(scores, -1) @ v

    options = {"causal": causal, "scale": scale}
    return Case(
        F.scaled_dot_product_attention, reference, inputs, options, name=f"attention-{name}"
    )


SHAPES = [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)]
CASES = [
    case("plain", SHAPES, scale=0.3),
    case("causal", [(1, 2, 33, 8)] * 3, causal=True),
    case("added-mask", [*SHAPES, (2, 1, 5, 7)]),
    case("boolean-mask", [*SHAPES, np.arange(7) % 3 != 1], causal=True),
]
