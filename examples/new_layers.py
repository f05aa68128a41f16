"""Four layers in index notation, each checked and then trained on a small task that needs it."""

import argparse
import sys

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.initializer import NormalInitializer
from nnlayers.parameter import get_parameter_or_create

# Causal attention over the last `window` tokens. Each head's slope penalises distance (ALiBi).
windowed_attention = nn.loop_nest(
    """
    dot[b, h, i, j] += q[b, h, i, d] * k[b, h, j, d]
    biased[b, h, i, j] = dot[b, h, i, j] / sqrt(q.shape[3]) - slope[h] * (i - j)
    score[b, h, i, j] = where((j <= i) & (i - j < window), biased[b, h, i, j], -inf)
    top[b, h, i] max= score[b, h, i, j]
    e[b, h, i, j] = exp(score[b, h, i, j] - top[b, h, i])
    total[b, h, i] += e[b, h, i, j]
    weight[b, h, i, j] = e[b, h, i, j] / total[b, h, i]
    y[b, h, i, d] += weight[b, h, i, j] * v[b, h, j, d]
    """,
    arguments={"window": 4},
    name="windowed_attention",
)

# Mamba's recurrence, in which each token chooses how much of the state to keep.
selective_scan = nn.loop_nest(
    """
    decay[b, t, d, n] = exp(dt[b, t, d] * A[d, n])
    h[b, t, d, n] = decay[b, t, d, n] * h[b, t - 1, d, n] + dt[b, t, d] * B[b, t, n] * x[b, t, d]
    y[b, t, d] += h[b, t, d, n] * C[b, t, n]
    """,
    padding={"h": 0},
    name="selective_scan",
)

# A Kolmogorov-Arnold layer: a learned quadratic spline on every edge, of which x picks 3 knots.
spline = nn.loop_nest(
    """
    at[n, i] = sigmoid(x[n, i]) * (knots.shape[1] - 2.001)
    gap[n, i, k] = abs(at[n, i] % 1 + 0.5 - k)
    share[n, i, k] = (1.5 - gap[n, i, k]) ** 2 / 2 - 1.5 * relu(0.5 - gap[n, i, k]) ** 2
    y[n, o] += share[n, i, k] * knots[i, at[n, i] // 1 + k, o]
    """,
    bounds={"k": 3},
    name="spline",
)

# Every node takes the weighted sum of what its neighbours send along the edges.
pass_messages = nn.loop_nest(
    "y[to[e], f] += x[source[e], f] * w[e]",
    shapes={"y": ("x.shape[0]", "x.shape[1]")},
    name="pass_messages",
)


def check_layers(rng):
    edges = rng.integers(0, 4, (2, 9))
    checks = {
        windowed_attention: (windowed_attention, [(1, 2, 6, 3), (1, 2, 6, 3), (2,), (1, 2, 6, 3)]),
        selective_scan: (selective_scan, [(1, 5, 2), (2, 3), (1, 5, 3), (1, 5, 2), (1, 5, 3)]),
        spline: (spline, [(3, 2), (2, 6, 2)]),
        pass_messages: (lambda x, w: pass_messages(edges[0], x, edges[1], w), [(4, 2), (9,)]),
    }
    for layer, (function, shapes) in checks.items():
        arrays = [rng.uniform(-1, 1, shape) for shape in shapes]
        report = nn.check_gradients(function, arrays, order=2, max_elements=8)
        print(f"{layer.__name__}: gradients of orders 1 and 2 agree at {report.checked} points")


def parameter(name, shape, deviation=0.1):
    return get_parameter_or_create(name, shape, NormalInitializer(deviation))


def per_token(x, width, name):
    return PF.affine(x, width, base_axis=2, name=name)


def largest_of_four(rng):
    """Give the largest of the last four numbers."""
    x = rng.standard_normal((32, 32, 1), np.float32)
    padded = np.pad(x, ((0, 0), (3, 0), (0, 0)), constant_values=-np.inf)
    target = np.lib.stride_tricks.sliding_window_view(padded, 4, axis=1).max(axis=3)
    q, k, v = (per_token(x, 8, name).reshape(32, 32, 2, 4).transpose(0, 2, 1, 3) for name in "qkv")
    heads = windowed_attention(q, k, parameter("slope", (2,)), v)
    return per_token(heads.transpose(0, 2, 1, 3).reshape(32, 32, 8), 1, "out"), target


def last_marked(rng):
    """Give the last number that came with a mark."""
    values, marks = rng.standard_normal((32, 48)), rng.random((32, 48)) < 0.15
    marks[:, 0] = True
    latest = np.maximum.accumulate(marks * np.arange(48), axis=1)
    tokens = np.stack([values, marks], axis=2, dtype=np.float32)
    dt, A = F.softplus(4 * per_token(tokens, 8, "dt") - 2), -F.exp(parameter("A", (8, 4)))
    B, x, C = (per_token(tokens, width, name) for name, width in (("B", 4), ("x", 8), ("C", 4)))
    y = per_token(selective_scan(dt, A, B, x, C), 1, "out")
    return y, np.take_along_axis(values, latest, axis=1)[..., None]


def wavy_function(rng):
    """Fit exp(sin(3 a) + b * b / 4)."""
    x = rng.uniform(-2, 2, (512, 2)).astype(np.float32)
    hidden = spline(x, parameter("first", (2, 16, 4)))
    return spline(hidden, parameter("second", (4, 16, 1))), np.exp(
        np.sin(3 * x[:, :1]) + x[:, 1:] ** 2 / 4
    )


def two_hops(rng):
    """Give the sum of the numbers that lie two edges away."""
    x, (to, source) = rng.standard_normal((256, 1), np.float32), rng.integers(0, 256, (2, 768))
    adjacency = np.zeros((256, 256))
    np.add.at(adjacency, (to, source), 1)
    h, w = x, np.ones(768, np.float32)
    for name in ("first", "second"):
        h = F.relu(pass_messages(to, PF.affine(h, 16, name=name), source, w))
    return PF.affine(h, 1, name="out"), adjacency @ adjacency @ x


def train(layer, task, rng, steps):
    nn.clear_parameters()
    y, target = task(rng)
    unexplained = F.mean(F.squared_error(y, target.astype(np.float32))) / float(target.var())
    solver = S.Adam(0.03)
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(unexplained, solver=solver)
    for _ in range(steps):
        step()
    explained = 1 - float(unexplained)
    print(f"{layer.__name__}: {task.__doc__} It explains {explained:.1%} of the variance.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", default="cpu", help="cpu, cuda, cudnn or numpy")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        nn.set_default_context(get_extension_context(options.context))
    except (ValueError, RuntimeError, ImportError) as error:
        sys.exit(f"error: {error}")
    nn.seed(0)
    rng = np.random.default_rng(0)
    check_layers(rng)
    train(windowed_attention, largest_of_four, rng, options.steps)
    train(selective_scan, last_marked, rng, options.steps)
    train(spline, wavy_function, rng, options.steps)
    train(pass_messages, two_hops, rng, options.steps)


if __name__ == "__main__":
    main()
