import itertools

import numpy as np
from scipy.special import logsumexp, softmax

import nnlayers as nn
import nnlayers.functions as F
from tests.support.case import Case, Ints

SELECTIVE_SCAN = nn.loop_nest(
    """
    decay[b, t, d, n] = exp(dt[b, t, d] * A[d, n])
    h[b, t, d, n] = decay[b, t, d, n] * h[b, t - 1, d, n] + dt[b, t, d] * B[b, t, n] * x[b, t, d]
    y[b, t, d] += h[b, t, d, n] * C[b, t, n]
    """,
    padding={"h": 0},
    name="selective_scan",
)
GATED = nn.loop_nest(
    "h[b, t, d] = a[b, t, d] * h[b, t - 1, d] + x[b, t, d]", padding={"h": 0}, name="gated"
)


def steps(update, start, *sequences):
    """The states after each step along axis 1."""
    inputs = zip(*(np.moveaxis(x, 1, 0) for x in sequences), strict=True)
    states = itertools.accumulate(inputs, lambda h, xs: update(h, *xs), initial=start)
    return np.stack(list(states)[1:], 1)


def selective_scan(dt, A, B, x, C):
    def update(h, dt, B, x):
        return np.exp(dt[..., None] * A) * h + (dt * x)[..., None] * B[:, None]

    return np.einsum("btdn,btn->btd", steps(update, 0, dt, B, x), C)


def scattered(ufunc, start, index, values):
    y = np.full((4, values.shape[1]), start, values.dtype)
    ufunc.at(y, index, values)
    return y


def ctc_by_every_path(logits, labels, frames, counts, blank):
    def probability(p, label):
        paths = itertools.product(range(p.shape[1]), repeat=len(p))
        fits = (x for x in paths if [c for c, _ in itertools.groupby(x) if c != blank] == label)
        return sum(np.prod(p[range(len(p)), x]) for x in fits)

    rows = zip(softmax(logits, 2), labels.tolist(), frames, counts, strict=True)
    with np.errstate(divide="ignore"):
        return -np.log([probability(p[:t], label[:n]) for p, label, t, n in rows])


CASES = [
    Case(
        GATED,
        lambda a, x: steps(lambda h, a, x: a * h + x, 0, a, x),
        [(2, 37, 5)] * 2,
        domain=(-1, 1),
    ),
    Case(
        nn.loop_nest(
            "h[b, t, d] = x[b, t, d]\nh[b, t, d] += w[d, k] * tanh(h[b, t - 1, k])",
            padding={"h": 0},
            name="elman",
        ),
        lambda x, w: steps(lambda h, x: x + np.tanh(h) @ w.T, np.zeros(9), x),
        [(2, 5, 9), (9, 9)],
        domain=(-0.5, 0.5),
    ),
    Case(
        SELECTIVE_SCAN,
        selective_scan,
        [
            (2, 17, 3),
            -np.arange(1, 13, dtype="f").reshape(3, 4) / 4,
            (2, 17, 4),
            (2, 17, 3),
            (2, 17, 4),
        ],
        domain=(0.1, 1),
    ),
    Case(
        nn.loop_nest(
            "y[to[e], f] += x[source[e], f] * w[e]", shapes={"y": (4, "x.shape[1]")}, name="spread"
        ),
        lambda to, x, source, w: scattered(np.add, 0, to, x[source] * w[:, None]),
        [Ints((11,), 4), (6, 3), Ints((11,), 6), (11,)],
    ),
    Case(
        nn.loop_nest("y[to[e], f] max= x[e, f]", shapes={"y": (4, "x.shape[1]")}, name="loudest"),
        lambda to, x: scattered(np.maximum, -np.inf, to, x),
        [np.arange(11) % 4, (11, 3)],
    ),
    Case(
        nn.loop_nest(
            "v[0, j] = e[0, j]\nv[t + 1, j] logsumexp= v[t, i] + m[i, j] + e[t + 1, j]",
            shapes={"v": ("e.shape[0]", "e.shape[1]")},
            name="hidden_markov",
        ),
        lambda e, m: np.stack(
            list(itertools.accumulate(e, lambda v, x: logsumexp(v[:, None] + m, 0) + x))
        ),
        [(5, 9), (9, 9)],
    ),
    Case(F.logaddexp, np.logaddexp, [(3, 5), (3, 5)]),
    Case(F.logsumexp, lambda x: logsumexp(x, 1), [(3, 70)], {"axis": 1}),
    Case(F.logsumexp, lambda x: logsumexp(x, keepdims=True), [(2, 3)], {"keepdims": True}),
    Case(
        F.ctc_loss,
        lambda *arrays: ctc_by_every_path(*arrays, blank=1),
        [
            (3, 5, 3),
            np.array([[2, 2, 0], [0, 2, -1], [1, 1, 1]]),
            np.array([5, 4, 2]),
            np.array([3, 2, 0]),
        ],
        {"blank": 1},
    ),
]
