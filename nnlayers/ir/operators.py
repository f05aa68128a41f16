"""The scalar operators, each with its NumPy function and its C expression.

In C, `real` is the kernel's floating type, and each backend's prelude defines the `nl_` names.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnlayers.ir.philox import philox


class Signature(enum.Enum):
    FLOAT = enum.auto()
    INT = enum.auto()
    NUMERIC = enum.auto()  # Integers stay integers.
    COMPARISON = enum.auto()
    LOGIC = enum.auto()
    SELECT = enum.auto()


class Operator(NamedTuple):
    signature: Signature
    numpy: Callable[..., Any]
    c: str


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.asarray(x).dtype])(x)


def out_of_range(what: str, value: int, low: int, high: int) -> ValueError:
    """The error of the `checked` operator, on every backend."""
    shown = "NaN, inf or a huge number" if value in (-(2**63), 2**63 - 1) else value
    return ValueError(f"{what} {shown} is out of range: expected {low} to {high - 1}")


def _checked(index: Any, low: Any, high: Any, *, what: str) -> Any:
    wrong = (index < low) | (index >= high)
    if np.any(wrong):
        raise out_of_range(what, *(a[wrong][0] for a in np.broadcast_arrays(index, low, high)))
    return index


_LIBRARY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": _erf,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
}

OPERATORS: dict[str, Operator] = {
    **{
        name: Operator(Signature.FLOAT, function, f"nl_{name}({{0}})")
        for name, function in _LIBRARY_FUNCTIONS.items()
    },
    "add": Operator(Signature.NUMERIC, np.add, "{0} + {1}"),
    "sub": Operator(Signature.NUMERIC, np.subtract, "{0} - {1}"),
    "mul": Operator(Signature.NUMERIC, np.multiply, "{0} * {1}"),
    "neg": Operator(Signature.NUMERIC, np.negative, "-{0}"),
    "abs": Operator(Signature.NUMERIC, np.abs, "{0} <= 0 ? 0 - {0} : {0}"),
    # Both pass NaN on, from either side.
    "maximum": Operator(Signature.NUMERIC, np.maximum, "({0} > {1}) | ({0} != {0}) ? {0} : {1}"),
    "minimum": Operator(Signature.NUMERIC, np.minimum, "({0} < {1}) | ({0} != {0}) ? {0} : {1}"),
    "div": Operator(Signature.FLOAT, np.divide, "{0} / {1}"),
    # A product that no compiler may merge into the sum that follows it.
    "rounded_mul": Operator(Signature.FLOAT, np.multiply, "nl_rounded_mul({0}, {1})"),
    # This is right to 11 bits at least, which is enough for a bfloat16 result.
    "coarse_tanh": Operator(Signature.FLOAT, np.tanh, "nl_coarse_tanh({0})"),
    # These two are right to about 18 bits, and give 0 in place of a subnormal number.
    "coarse_exp": Operator(Signature.FLOAT, np.exp, "nl_coarse_exp({0})"),
    "coarse_reciprocal": Operator(Signature.FLOAT, np.reciprocal, "nl_coarse_reciprocal({0})"),
    # The reciprocal of a count may be off in its last bit, since a GPU's exact division branches.
    "per_count": Operator(Signature.FLOAT, np.reciprocal, "nl_per_count({0})"),
    "pow": Operator(Signature.FLOAT, np.power, "nl_pow({0}, {1})"),
    "atan2": Operator(Signature.FLOAT, np.arctan2, "nl_atan2({0}, {1})"),
    "fmod": Operator(Signature.FLOAT, np.fmod, "nl_fmod({0}, {1})"),
    "floordiv": Operator(Signature.INT, np.floor_divide, "nl_floordiv({0}, {1})"),
    "shift_left": Operator(Signature.INT, np.left_shift, "nl_shift_left({0}, {1})"),
    "shift_right": Operator(Signature.INT, np.right_shift, "nl_shift_right({0}, {1})"),
    "philox": Operator(Signature.INT, philox, "nl_philox({0}, {1}, {2})"),
    # Its payload says what the index is; {3} is that text's code in `faults`.
    "checked": Operator(Signature.INT, _checked, "nl_checked({0}, {1}, {2}, {3}, fault)"),
    "less": Operator(Signature.COMPARISON, np.less, "{0} < {1}"),
    "less_equal": Operator(Signature.COMPARISON, np.less_equal, "{0} <= {1}"),
    "equal": Operator(Signature.COMPARISON, np.equal, "{0} == {1}"),
    "not_equal": Operator(Signature.COMPARISON, np.not_equal, "{0} != {1}"),
    "and": Operator(Signature.LOGIC, np.logical_and, "{0} & {1}"),
    "or": Operator(Signature.LOGIC, np.logical_or, "{0} | {1}"),
    "not": Operator(Signature.LOGIC, np.logical_not, "!{0}"),
    "where": Operator(Signature.SELECT, np.where, "{0} ? {1} : {2}"),
}
