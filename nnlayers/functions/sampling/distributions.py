"""Arrays drawn from the common distributions, anew at every forward, also when given a seed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnlayers.functions.elementwise.activation import sigmoid
from nnlayers.functions.elementwise.arithmetic import exp
from nnlayers.functions.indexing.sorting import searchsorted
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import cast, full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import INDEX_DTYPE, as_variable
from nnlayers.graph.operation import operation
from nnlayers.graph.random import Draws
from nnlayers.graph.spec import Shape, as_shape
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["rand", "rand_beta", "rand_binomial", "rand_gamma", "randint", "randn"]

# An attempt succeeds with probability 0.95 or more, so the chance that all fail is negligible.
_GAMMA_ATTEMPTS = 6
_MOST_TRIALS = 2**31 - 1


@elementwise
def _between(u: Expr, *, low: float, span: float, least: float, greatest: float) -> Expr:
    return s.clip(low + u * span, least, greatest)


def _nearest_inside(end: float, other: float, included: bool) -> float:
    """The value of the compute type that is nearest to one `end` of an interval, and inside it."""
    dtype = CONTEXT.get().dtype
    with np.errstate(over="ignore"):
        nearest = np.array(end).astype(dtype)
    inwards = math.copysign(math.inf, other - end)
    gap = float(nearest) - end
    if gap * inwards < 0 or (gap == 0 and not included):
        nearest = np.nextafter(nearest, np.array(inwards, dtype))
    return float(nearest)


def between(draws: Draws, shape: Shape, low: float, high: float) -> Variable:
    """Uniform in [low, high), also after rounding."""
    least = _nearest_inside(low, high, included=True)
    greatest = max(_nearest_inside(high, low, included=False), least) if low < high else least
    y: Variable = _between(
        draws.uniform(shape), low=low, span=high - low, least=least, greatest=greatest
    )
    return y


@elementwise
def _integer(upper: Int, lower: Int, low: Int, span: Int) -> Int:
    return low + (s.shift_left(upper, 30) + s.shift_right(lower, 2)) % span


def integers(draws: Draws, shape: Shape, low: int, high: int) -> Variable:
    """Uniform in [low, high), as int64."""
    bounds = (full((), n, INDEX_DTYPE) for n in (low, high - low))
    y: Variable = _integer(draws.bits(shape), draws.bits(shape), *bounds)
    return y


@elementwise
def _box_muller(radius: Expr, angle: Expr, *, mu: float, sigma: float) -> Expr:
    return mu + sigma * s.sqrt(-2 * s.log(radius)) * s.cos(2 * math.pi * angle)


def normal(draws: Draws, shape: Shape, mu: float = 0, sigma: float = 1) -> Variable:
    y: Variable = _box_muller(draws.uniform(shape), draws.uniform(shape), mu=mu, sigma=sigma)
    return y


@operation("Rand")
def rand(low: float = 0, high: float = 1, shape: Sequence[int] = (), seed: int = -1) -> Variable:
    """An array of `shape`, uniform in [low, high)."""
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"low and high must be finite and in order, got {low} and {high}")
    return between(Draws(seed), as_shape(shape), low, high)


@operation("Randint")
def randint(low: int = 0, high: int = 1, shape: Sequence[int] = (), seed: int = -1) -> Variable:
    """An array of `shape`, uniform over the integers in [low, high): int32 if they fit."""
    low, high = int(low), int(high)
    if not -(2**52) <= low < high <= 2**52:
        raise ValueError(f"needs low < high, both within ±2 ** 52, got {low} and {high}")
    fits = low >= -(2**31) and high <= 2**31
    return cast(integers(Draws(seed), as_shape(shape), low, high), np.int32 if fits else np.int64)


@operation("Randn")
def randn(mu: float = 0, sigma: float = 1, shape: Sequence[int] = (), seed: int = -1) -> Variable:
    """An array of `shape`, normal with the mean `mu` and the standard deviation `sigma`."""
    if not sigma >= 0:
        raise ValueError(f"sigma must not be negative, got {sigma}")
    return normal(Draws(seed), as_shape(shape), mu, sigma)


@elementwise
def _gamma_attempt(earlier: Expr, z: Expr, u: Expr, *, d: float) -> Expr:
    """Marsaglia and Tsang's (2000) `log(gamma / d)` for the shape `d + 1/3`, or else `earlier`."""
    w = z / s.sqrt(9 * d)
    log_v = 3 * s.log1p(w)
    accepted = s.log(u) < 0.5 * z * z + d * (log_v - w * (3 + w * (3 + w)))
    return s.where((w > -1) & accepted, log_v, earlier)


@elementwise
def _lowered(log_gamma: Expr, u: Expr, *, k: float) -> Expr:
    return log_gamma + s.log(u) / k


def _log_gamma(draws: Draws, shape: Shape, k: float) -> Variable:
    """The logarithm of a gamma variate, which does not underflow for a small `k`."""
    d = (k if k >= 1 else k + 1) - 1 / 3
    with widened():
        y = full(shape, 0)
        for _ in range(_GAMMA_ATTEMPTS):
            y = _gamma_attempt(y, normal(draws, shape), draws.uniform(shape), d=d)
        y = y + math.log(d)
        return y if k >= 1 else _lowered(y, draws.uniform(shape), k=k)


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")


@operation("RandGamma")
def rand_gamma(
    k: float = 0.5, theta: float = 1, shape: Sequence[int] = (), seed: int = -1
) -> Variable:
    """An array of `shape`, with a density proportional to `x ** (k - 1) * exp(-x / theta)`."""
    _check_positive(k=k, theta=theta)
    with widened():
        unscaled: Variable = exp(_log_gamma(Draws(seed), as_shape(shape), k))
    return unscaled * theta


@operation("RandBeta")
def rand_beta(
    alpha: float = 0.5, beta: float = 0.5, shape: Sequence[int] = (), seed: int = -1
) -> Variable:
    """An array of `shape`, with density proportional to `x**(alpha - 1) * (1 - x)**(beta - 1)`."""
    _check_positive(alpha=alpha, beta=beta)
    draws, sizes = Draws(seed), as_shape(shape)
    with widened():
        log_odds = _log_gamma(draws, sizes, alpha) - _log_gamma(draws, sizes, beta)
    y: Variable = sigmoid(log_odds)
    return y


def _binomial_table(n: int, p: float) -> tuple[int, np.ndarray]:
    """The least count with a real chance, and the distribution from there, in units of 2 ** -32."""
    reach = 7 * math.sqrt(n * p * (1 - p)) + 16
    counts = np.arange(max(int(n * p - reach), 0), min(int(n * p + reach), n) + 1)
    log_ratios = np.log((n - counts[:-1]) / counts[1:] * (p / (1 - p)))
    log_masses = np.append(0, np.cumsum(log_ratios))
    cumulative = np.cumsum(np.exp(log_masses - log_masses.max()))
    return int(counts[0]), np.rint(cumulative / cumulative[-1] * 2**32).astype(np.int64)


@operation("RandBinomial")
def rand_binomial(
    n: int = 1, p: float = 0.5, shape: Sequence[int] = (), seed: int = -1
) -> Variable:
    """An array of `shape` of the successes in `n` trials that each have the chance `p`."""
    if not (0 <= n <= _MOST_TRIALS and 0 <= p <= 1):
        raise ValueError(f"needs n from 0 to {_MOST_TRIALS} and p from 0 to 1, got {n} and {p}")
    sizes = as_shape(shape)
    if p in (0, 1):
        return full(sizes, int(n * p), INDEX_DTYPE)
    least, table = _binomial_table(int(n), p)
    bits = Draws(seed).bits((math.prod(sizes),))
    return views.reshape(searchsorted(as_variable(table), bits, right=True) + least, sizes)
