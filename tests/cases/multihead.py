import numpy as np
from scipy.special import softmax

import nnlayers as nn
import nnlayers.functions as F
from tests.support.case import Case, Ints

PADDING = np.array([[0, 1, 0, 0], [0, 0, 1, 1]])


def masked_attention(query, key, value, *parameters):
    *parameters, additive = parameters
    return F.multi_head_attention(
        query, key, value, 2, *parameters, 0.0, additive, nn.Variable.from_numpy_array(PADDING)
    )


def attention(query, key, value, wq, wk, wv, wo, bq, bk, bv, bo, extra_k, extra_v, additive):
    q = query @ wq + bq
    k, v = (
        np.concatenate([x, extra.repeat(2, axis=1)])
        for x, extra in ((key @ wk + bk, extra_k), (value @ wv + bv, extra_v))
    )
    q, k, v = (x.reshape(len(x), 2, 2, -1) for x in (q, k, v))
    scores = np.einsum("tbhd,sbhd->bhts", q, k) / np.sqrt(q.shape[-1])
    scores[..., :-1] += np.where(PADDING[:, None, None], -np.inf, additive)
    weights = softmax(scores, axis=-1)
    mixed = np.einsum("bhts,sbhd->tbhd", weights, v).reshape(3, 2, -1)
    return mixed @ wo + bo, weights.reshape(4, 3, 5)


def rotary(x, positions, base, interleaved):
    half = x.shape[-1] // 2
    sides = np.s_[..., ::2], np.s_[..., 1::2]
    real, imaginary = sides if interleaved else (np.s_[..., :half], np.s_[..., half:])
    angles = positions[..., None] / base ** (np.arange(half) / half)
    turned, y = (x[real] + 1j * x[imaginary]) * np.exp(1j * angles), np.empty_like(x)
    y[real], y[imaginary] = turned.real, turned.imag
    return y


SEQUENCES = [(3, 2, 5), (4, 2, 3), (4, 2, 2)]
PARAMETERS = [(5, 4), (3, 4), (2, 6), (6, 3), (4,), (4,), (6,), (3,), (1, 1, 4), (1, 1, 6)]
CASES = [
    Case(
        masked_attention,
        attention,
        [*SEQUENCES, *PARAMETERS, (3, 4)],
        domain=(-1, 1),
        name="multi_head_attention",
    ),
    Case(F.rotary_embedding, lambda x: rotary(x, np.arange(5), 1e4, False), [(2, 3, 5, 8)]),
    Case(
        F.rotary_embedding,
        lambda x, positions: rotary(x, positions, 50, True),
        [(2, 3, 4, 6), Ints((2, 1, 4), 20)],
        {"base": 50, "interleaved": True},
        name="rotary_embedding_interleaved",
    ),
]
