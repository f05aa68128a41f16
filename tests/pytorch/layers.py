"""Layers for the tests, each with the same computation in PyTorch and its inputs' shapes."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

import nnlayers as nn
import nnlayers.functions as F

torch = pytest.importorskip("torch")


class Case(NamedTuple):
    layer: Callable
    reference: Callable
    shapes: list

    def inputs(self, dtype=torch.float64, device="cpu"):
        return [leaf(*shape, dtype=dtype, device=device) for shape in self.shapes]


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


@nn.elementwise
def snake(x, alpha, *, gain=1.0):
    return x + gain * F.sin(alpha * x) ** 2


def torch_snake(x, alpha, gain=1.0):
    return x + gain * torch.sin(alpha * x) ** 2


correlate = nn.loop_nest("y[n, r] += tanh(x[n, r + p] * w[p])")

windowed_attention = nn.loop_nest(
    """
    s[b, t, w] += q[b, t, d] * k[b, t - w, d]
    masked[b, t, w] = where(w <= t, s[b, t, w], -1e30)
    top[b, t] max= masked[b, t, w]
    e[b, t, w] = exp(masked[b, t, w] - top[b, t])
    total[b, t] += e[b, t, w]
    y[b, t, d] += e[b, t, w] / total[b, t] * v[b, t - w, d]
    """,
    bounds={"w": 3},
    padding={"k": 0, "v": 0},
)


def torch_windowed_attention(q, k, v):
    positions = torch.arange(q.shape[1], device=q.device)
    lag = positions[:, None] - positions
    scores = (q @ k.mT).masked_fill((lag < 0) | (lag >= 3), -torch.inf)
    return scores.softmax(-1) @ v


selective_scan = nn.loop_nest(
    """
    h[t, d, n] = sigmoid(x[t, d] * a[d, n]) * h[t - 1, d, n] + x[t, d]
    y[t, d] += h[t, d, n] * c[t, n]
    """,
    padding={"h": 0},
)


def torch_selective_scan(x, a, c):
    states = [0]
    for row in x[..., None]:
        states.append(torch.sigmoid(row * a) * states[-1] + row)
    return (torch.stack(states[1:]) * c[:, None]).sum(2)


def dense(x, w):
    return F.tanh(F.affine(x, w))


CASES = {
    "formula": Case(snake, torch_snake, [(3, 4), (4,)]),
    "nest": Case(correlate, lambda x, w: (x.unfold(1, 3, 1) * w).tanh().sum(2), [(2, 6), (3,)]),
    "attention": Case(windowed_attention, torch_windowed_attention, [(2, 5, 4)] * 3),
    "recurrence": Case(selective_scan, torch_selective_scan, [(5, 3), (3, 2), (5, 2)]),
    "function": Case(dense, lambda x, w: (x @ w).tanh(), [(3, 4), (4, 2)]),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def with_gradients(function, *inputs, **keywords):
    """The result, and the gradients of a sum of it in which each element has its own weight."""
    y = function(*inputs, **keywords)
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], weights)


def assert_agree(ours, theirs, *inputs, tolerance=None, **keywords):
    results = [with_gradients(function, *inputs, **keywords) for function in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
