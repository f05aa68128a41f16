"""Quantisers. Each keeps the shape of `x`, and states a gradient for its steps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.functions.arrays.slicing import check_choice, part
from nnlayers.functions.elementwise.rounding import round
from nnlayers.functions.indexing.sorting import sort
from nnlayers.graph import views
from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise, formula
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import DType
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Scalar
from nnlayers.ir.symbols import of_numbers

__all__ = [
    "binary_sigmoid",
    "binary_tanh",
    "dequantize_linear",
    "fixed_point_quantize",
    "min_max_quantize",
    "pow2_quantize",
    "prune",
    "quantize_linear",
]

# Model files name a type by NumPy's number for it.
_INTEGER_TYPES: dict[int, DType] = {np.dtype(code).num: np.dtype(code) for code in "bBhHiI"}


def _gradient_unless(blocked: Scalar, value: Scalar, x: Expr) -> Expr:
    """`value`, whose gradient goes straight to `x` wherever it is not `blocked`."""
    return s.straight_through(value, s.where(blocked, 0, x))


@formula("BinarySigmoid")
def binary_sigmoid(x: Expr) -> Expr:
    """1 above 0, and else 0, in the shape of `x`.

    The gradient is taken as 0.5 where `|x| < 1`, and else 0.
    """
    return _gradient_unless(abs(x) >= 1, s.where(x != x, x, x > 0), 0.5 * x)


@formula("BinaryTanh")
def binary_tanh(x: Expr) -> Expr:
    """1 above 0, and else -1, in the shape of `x`.

    The gradient is taken as 1 where `|x| < 1`, and else 0.
    """
    return _gradient_unless(abs(x) >= 1, s.where(x > 0, 1, s.where(x <= 0, -1, x)), x)


def _value_bits(name: str, n: int, *flags: bool) -> int:
    """How many of `n` bits remain when each flag that is set has taken one."""
    taken = sum(map(bool, flags))
    if not taken < n <= 64:
        raise ValueError(f"{name}: n must be from {taken + 1} to 64, got {n}")
    return int(n) - taken


@formula("FixedPointQuantize")
def fixed_point_quantize(
    x: Expr,
    sign: bool = True,
    n: int = 8,
    delta: float = 0.0625,
    quantize: bool = True,
    ste_fine_grained: bool = True,
) -> Expr:
    """The nearest multiple of `delta` that fits `n` bits, of which `sign` takes one.

    The gradient is taken as 1, but with `ste_fine_grained` as 0 outside that range. Without
    `quantize`, the result is `x`. The shape stays.
    """
    if not delta > 0:
        raise ValueError(f"fixed_point_quantize: delta must be positive, got {delta}")
    if not quantize:
        return x
    high = (2.0 ** _value_bits("fixed_point_quantize", n, sign) - 1) * delta
    low = -high if sign else 0
    y = round(s.clip(x, low, high) / delta) * delta
    return _gradient_unless(((x < low) | (x > high)) & bool(ste_fine_grained), y, x)


fixed_point_quantize._fixes = lambda delta: True  # The body checks it, and it seldom changes.


def nearest_power_of_two(magnitude: Expr) -> Expr:
    """`2 ** round(log2(magnitude))`."""
    return 2.0 ** s.rint(s.log(magnitude) * (1 / math.log(2)))


@formula("Pow2Quantize")
def pow2_quantize(
    x: Expr,
    sign: bool = True,
    with_zero: bool = True,
    n: int = 8,
    m: int = 1,
    quantize: bool = True,
    ste_fine_grained: bool = True,
) -> Expr:
    """`sign(x) * 2 ** round(log2(|x|))`, with the exponents from `m` down that fit `n` bits.

    `sign` and `with_zero` take one bit each. What is too small, or negative without `sign`, becomes
    0 with `with_zero`, and else the least power. The gradient is taken as 1, but with
    `ste_fine_grained` as 0 above the greatest power and at such negatives. Without `quantize`, the
    result is `x`. The shape stays.
    """
    if not quantize:
        return x
    exponents = 2 ** _value_bits("pow2_quantize", n, sign, with_zero)
    greatest, least = 2.0**m, 2.0 ** (m + 1 - exponents)
    below = 0 if with_zero else least
    power = nearest_power_of_two(abs(x))
    magnitude = s.where(power < least, below, s.minimum(power, greatest))
    y = s.where(x < 0, -magnitude if sign else below, magnitude)
    blocked = (power > greatest) | ((x < 0) & (not sign))
    return _gradient_unless(blocked & bool(ste_fine_grained), y, x)


@elementwise
def _at_least_apart(low: Expr, high: Expr, *, eps: float) -> Expr:
    return s.straight_through(s.where(high - low < eps, low + eps, high), high)


@elementwise
def _grid(low: Expr, high: Expr, first: Expr, last: Expr) -> tuple[Expr, Expr, Expr]:
    """The ends and the step of the levels `first` to `last`, moved so that 0 is a level."""
    step = (high - low) / (last - first)
    zero = s.clip(round(first - low / step), first, last)
    start, end = (first - zero) * step, (last - zero) * step
    return s.straight_through(start, low), s.straight_through(end, high), s.stop_gradient(step)


@elementwise
def _on_grid(x: Expr, start: Expr, end: Expr, step: Expr, *, fine: bool) -> Expr:
    y: Expr = round((s.clip(x, start, end) - start) / step) * step + start
    return y


@_on_grid.gradient
def _on_grid_gradient(
    dy: Expr, x: Expr, start: Expr, end: Expr, step: Expr, *, fine: bool
) -> tuple[Expr, Expr, Expr, None]:
    dx = s.where((x < start) | (x > end), 0, dy) if fine else dy
    return dx, s.where(x < start, dy, 0), s.where(x > end, dy, 0), None


@operation("MinMaxQuantize")
def min_max_quantize(
    x: Variable,
    qr_min: Variable,
    qr_max: Variable,
    ql_min: Variable,
    ql_max: Variable,
    decay: float = 0.999,
    x_min_max: bool = False,
    ema: bool = False,
    ste_fine_grained: bool = True,
    eps: float = 0.01,
    quantize: bool = True,
) -> Variable:
    """The nearest of the levels `ql_min` to `ql_max`, spread evenly from `qr_min` to `qr_max`.

    All four broadcast to `x`. Every forward raises `qr_max` to at least `qr_min + eps`, and the
    levels are shifted so that one of them is 0. Without `quantize`, the result is `x`.

    Args:
        x_min_max: every forward first stores the extremes of `x` in `qr_min` and `qr_max`.
        ema: those are averaged in by `1 - decay`. With neither flag, each end of the range gets
            the gradient of the elements beyond it.
        ste_fine_grained: the gradient of `x`, otherwise taken as 1, is 0 outside the range.
    """
    if not quantize:
        return x
    for bound in (qr_min, qr_max, ql_min, ql_max):
        views.broadcast(bound, x.shape)
    if qr_min.shape != qr_max.shape:
        raise ValueError(f"qr_min {qr_min.shape} and qr_max {qr_max.shape} must have one shape")
    low, high = qr_min, qr_max
    with widened():
        if x_min_max and x.size:
            shape = (1,) * (x.ndim - low.ndim) + low.shape
            axes = tuple(axis for axis, n in enumerate(shape) if n == 1)
            low, high = (views.reshape(reduce(op, x, axes), qr_min.shape) for op in ("min", "max"))
            if ema:
                low, high = decay * qr_min + (1 - decay) * low, decay * qr_max + (1 - decay) * high
        if x_min_max or ema:
            low, high = views.detach(low), views.detach(high)
        high = _at_least_apart(low, high, eps=eps)
        grid = _grid(low, high, ql_min, ql_max)
    if x_min_max:
        overwrite(qr_min, low)
    overwrite(qr_max, high)
    y: Variable = _on_grid(x, *grid, fine=bool(ste_fine_grained))
    return y


@elementwise
def _pruned(x: Expr, threshold: Expr) -> Expr:
    return s.straight_through(s.where(abs(x) < threshold, 0, x), x)


@of_numbers
def _rank(size: int, rate: float) -> int:
    """In float32, so that 0.29 of 100 is 29 and not 28."""
    return min(int(np.float32((size - 1) * rate)), size - 1)


@operation("Prune")
def prune(x: Variable, rate: float = 0.9) -> Variable:
    """`x` with about the share `rate` of smallest magnitudes set to 0. The gradient is taken as 1.

    What stays is at least `sort(|x|)[int((x.size - 1) * rate)]`, and at rate 1 nothing does.
    """
    if not 0 <= rate <= 1:
        raise ValueError(f"rate must lie between 0 and 1, got {rate}")
    threshold = full((), math.inf)
    if rate < 1 and x.size:
        rank = _rank(x.size, rate)
        with widened():
            ordered = sort(views.reshape(abs(views.detach(x)), (x.size,)))
            threshold = views.reshape(part(ordered, 0, rank, rank + 1), ())
    y: Variable = _pruned(x, threshold)
    return y


@elementwise
def _quantize_linear(
    x: Expr,
    scale: Expr,
    zero_point: Expr,
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    dtype: str = "int8",
) -> Expr:
    level = x / scale
    rounded = s.rint(level) if round_mode == "HALF_TO_EVEN" else round(level)
    limits = np.iinfo(dtype)
    y = s.clip(rounded + zero_point, limits.min + bool(narrow_range), limits.max)
    return s.straight_through(y, level + zero_point)


def _quantize_to_type(
    x: Any,
    scale: Any,
    zero_point: Any,
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    dtype: Any = np.int8,
) -> Any:
    check_choice("round_mode", round_mode, "HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN")
    found = _INTEGER_TYPES.get(dtype if isinstance(dtype, int) else np.dtype(dtype).num)
    if found is None:
        raise ValueError(f"dtype must be an integer type of up to 32 bits, got {dtype!r}")
    return _quantize_linear(x, scale, zero_point, round_mode, narrow_range, found.name)


@operation("QuantizeLinear", in_formula=_quantize_to_type)
def quantize_linear(
    x: Variable,
    scale: Variable,
    zero_point: Variable,
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    dtype: Any = np.int8,
) -> Variable:
    """`round(x / scale) + zero_point`, broadcast, as floats clipped to the range of `dtype`.

    `round_mode` may also be "HALF_TO_EVEN", and `narrow_range` leaves out the lowest level. The
    gradient ignores the rounding and the clipping.
    """
    y: Variable = _quantize_to_type(x, scale, zero_point, round_mode, narrow_range, dtype)
    return y


@formula("DequantizeLinear")
def dequantize_linear(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    """`(x - zero_point) * scale`, broadcast."""
    return (x - zero_point) * scale
