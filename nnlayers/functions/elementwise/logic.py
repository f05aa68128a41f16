"""Comparisons and logic, which give bools and have no gradient, and choices between values."""

from __future__ import annotations

import math
import numbers
from typing import Any

from nnlayers.graph.formula import formula
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

__all__ = [
    "clip_by_value",
    "equal",
    "equal_scalar",
    "greater",
    "greater_equal",
    "greater_equal_scalar",
    "greater_scalar",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "less_equal_scalar",
    "less_scalar",
    "logical_and",
    "logical_and_scalar",
    "logical_not",
    "logical_or",
    "logical_or_scalar",
    "logical_xor",
    "logical_xor_scalar",
    "maximum2",
    "maximum_scalar",
    "minimum2",
    "minimum_scalar",
    "not_equal",
    "not_equal_scalar",
    "reset_inf",
    "reset_nan",
]


@formula("Equal")
def equal(x0: Expr, x1: Expr) -> Expr:
    """`x0 == x1`, broadcast."""
    return x0 == x1


@formula("EqualScalar")
def equal_scalar(x0: Expr, val: float = 1) -> Expr:
    """`x0 == val`, in the shape of `x0`."""
    return x0 == val


@formula("NotEqual")
def not_equal(x0: Expr, x1: Expr) -> Expr:
    """`x0 != x1`, broadcast."""
    return x0 != x1


@formula("NotEqualScalar")
def not_equal_scalar(x0: Expr, val: float = 1) -> Expr:
    """`x0 != val`, in the shape of `x0`."""
    return x0 != val


@formula("Greater")
def greater(x0: Expr, x1: Expr) -> Expr:
    """`x0 > x1`, broadcast."""
    return x0 > x1


@formula("GreaterScalar")
def greater_scalar(x0: Expr, val: float = 1) -> Expr:
    """`x0 > val`, in the shape of `x0`."""
    return x0 > val


@formula("GreaterEqual")
def greater_equal(x0: Expr, x1: Expr) -> Expr:
    """`x0 >= x1`, broadcast."""
    return x0 >= x1


@formula("GreaterEqualScalar")
def greater_equal_scalar(x0: Expr, val: float = 1) -> Expr:
    """`x0 >= val`, in the shape of `x0`."""
    return x0 >= val


@formula("Less")
def less(x0: Expr, x1: Expr) -> Expr:
    """`x0 < x1`, broadcast."""
    return x0 < x1


@formula("LessScalar")
def less_scalar(x0: Expr, val: float = 1) -> Expr:
    """`x0 < val`, in the shape of `x0`."""
    return x0 < val


@formula("LessEqual")
def less_equal(x0: Expr, x1: Expr) -> Expr:
    """`x0 <= x1`, broadcast."""
    return x0 <= x1


@formula("LessEqualScalar")
def less_equal_scalar(x0: Expr, val: float = 1) -> Expr:
    """`x0 <= val`, in the shape of `x0`."""
    return x0 <= val


@formula("LogicalAnd")
def logical_and(x0: Expr, x1: Expr) -> Expr:
    """Whether neither `x0` nor `x1` is 0, broadcast."""
    return x0 & x1


@formula("LogicalAndScalar")
def logical_and_scalar(x0: Expr, val: bool) -> Expr:
    """Whether neither `x0` nor `val` is 0, in the shape of `x0`."""
    return x0 & val


@formula("LogicalOr")
def logical_or(x0: Expr, x1: Expr) -> Expr:
    """Whether `x0` or `x1` is not 0, broadcast."""
    return x0 | x1


@formula("LogicalOrScalar")
def logical_or_scalar(x0: Expr, val: bool) -> Expr:
    """Whether `x0` or `val` is not 0, in the shape of `x0`."""
    return x0 | val


@formula("LogicalXor")
def logical_xor(x0: Expr, x1: Expr) -> Expr:
    """Whether exactly one of `x0` and `x1` is 0, broadcast."""
    return (x0 == 0) != (x1 == 0)


@formula("LogicalXorScalar")
def logical_xor_scalar(x0: Expr, val: bool) -> Expr:
    """Whether exactly one of `x0` and `val` is 0, in the shape of `x0`."""
    return (x0 == 0) != (val == 0)


@formula("LogicalNot")
def logical_not(x0: Expr) -> Expr:
    """Whether `x0` is 0, in its shape."""
    return ~x0


@formula("IsNaN")
def isnan(x0: Expr) -> Expr:
    """Whether `x0` is NaN, in its shape."""
    return x0 != x0


@formula("IsInf")
def isinf(x0: Expr) -> Expr:
    """Whether `x0` is inf or -inf, in its shape."""
    return abs(x0) == math.inf


@formula("ResetNaN")
def reset_nan(x0: Expr, val: float = 0) -> Expr:
    """`x0` with `val` in place of each NaN, whose gradient is 0."""
    return s.where(isnan(x0), val, x0)


@formula("ResetInf")
def reset_inf(x0: Expr, val: float = 0) -> Expr:
    """`x0` with `val` in place of each inf and -inf, whose gradient is 0."""
    return s.where(isinf(x0), val, x0)


@formula("Maximum2")
def maximum2(x0: Expr, x1: Expr) -> Expr:
    """The greater of `x0` and `x1`, broadcast. NaN wins, and a tie's gradient goes to `x1`."""
    return s.maximum(x0, x1)


@formula("MaximumScalar")
def maximum_scalar(x: Expr, val: float = 1.0) -> Expr:
    """The greater of `x` and `val`, in the shape of `x`. On a tie the gradient is 0."""
    return s.maximum(x, val)


@formula("Minimum2")
def minimum2(x0: Expr, x1: Expr) -> Expr:
    """The lesser of `x0` and `x1`, broadcast. NaN wins, and a tie's gradient goes to `x1`."""
    return s.minimum(x0, x1)


@formula("MinimumScalar")
def minimum_scalar(x: Expr, val: float = 1.0) -> Expr:
    """The lesser of `x` and `val`, in the shape of `x`. On a tie the gradient is 0."""
    return s.minimum(x, val)


def clip_by_value(x: Any, min: Any, max: Any) -> Any:
    """`minimum(maximum(x, min), max)`. Each bound is a number, or a Variable that broadcasts.

    At a bound and beyond it, the gradient goes to that bound.
    """
    x = (maximum_scalar if isinstance(min, numbers.Real) else maximum2)(x, min)
    return (minimum_scalar if isinstance(max, numbers.Real) else minimum2)(x, max)
