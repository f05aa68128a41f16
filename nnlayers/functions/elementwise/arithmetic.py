"""Arithmetic on Variables, which broadcast, and on a Variable and a number."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import cast
from nnlayers.graph.formula import elementwise, formula
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int, Kind, kind_of

__all__ = [
    "abs",
    "add2",
    "add_n",
    "add_scalar",
    "bc_add2",
    "bit_shift",
    "div2",
    "erf",
    "exp",
    "expm1",
    "floor_divide",
    "log",
    "log1p",
    "mod2",
    "mul2",
    "mul_n",
    "mul_scalar",
    "pow2",
    "pow_scalar",
    "r_div_scalar",
    "r_pow_scalar",
    "r_sub_scalar",
    "remainder",
    "sqrt",
    "sub2",
    "where",
]


@formula("Add2")
def add2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 + x1`, broadcast."""
    return x0 + x1


@formula("BcAdd2")
def bc_add2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 + x1`, broadcast: the same as `add2`."""
    return x0 + x1


@formula("Sub2")
def sub2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 - x1`, broadcast."""
    return x0 - x1


@formula("Mul2")
def mul2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 * x1`, broadcast."""
    return x0 * x1


@formula("Div2")
def div2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 / x1`, broadcast."""
    return x0 / x1


@formula("Pow2")
def pow2(x0: Expr, x1: Expr, inplace: bool = False) -> Expr:
    """`x0 ** x1`, broadcast."""
    return x0**x1


@formula("FloorDivide")
def floor_divide(x0: Expr, x1: Expr) -> Expr:
    """`x0 // x1`, broadcast. An integer divided by 0 gives 0."""
    return x0 // x1


@formula("Remainder")
def remainder(x0: Expr, x1: Expr) -> Expr:
    """`x0 % x1`, broadcast, with the sign of `x1`. An integer divided by 0 leaves 0."""
    return x0 % x1


@formula("AddScalar")
def add_scalar(x: Expr, val: float = 1, inplace: bool = False) -> Expr:
    """`x + val`, in the shape of `x`."""
    return x + val


@formula("MulScalar")
def mul_scalar(x: Expr, val: float = 1, inplace: bool = False) -> Expr:
    """`x * val`, in the shape of `x`."""
    return x * val


@formula("PowScalar")
def pow_scalar(x: Expr, val: float = 1, inplace: bool = False) -> Expr:
    """`x ** val`, in the shape of `x`."""
    return x**val


pow_scalar._fixes = lambda value: value in (-2, -1, 0, 0.5, 1, 2, 3, 4)  # These need no `pow`.


@formula("RSubScalar")
def r_sub_scalar(x: Expr, val: float = 1) -> Expr:
    """`val - x`, in the shape of `x`."""
    return val - x


@formula("RDivScalar")
def r_div_scalar(x: Expr, val: float = 1) -> Expr:
    """`val / x`, in the shape of `x`."""
    return val / x


@formula("RPowScalar")
def r_pow_scalar(x: Expr, val: float = 1) -> Expr:
    """`val ** x`, in the shape of `x`."""
    return val**x


@formula("Abs")
def abs(x: Expr) -> Expr:
    """`|x|`, in the shape of `x`. The gradient at 0 is 1."""
    return x.__abs__()


@formula("Exp")
def exp(x: Expr) -> Expr:
    """`e ** x`, in the shape of `x`."""
    return s.exp(x)


@formula("Log")
def log(x: Expr) -> Expr:
    """The natural logarithm, in the shape of `x`."""
    return s.log(x)


@formula("Expm1")
def expm1(x: Expr) -> Expr:
    """`e ** x - 1`, accurate near 0, in the shape of `x`."""
    return s.expm1(x)


@formula("Log1p")
def log1p(x: Expr) -> Expr:
    """`log(1 + x)`, accurate near 0, in the shape of `x`."""
    return s.log1p(x)


@formula("Sqrt")
def sqrt(x: Expr) -> Expr:
    """The square root, in the shape of `x`."""
    return s.sqrt(x)


@formula("Erf")
def erf(x: Expr) -> Expr:
    """`2 / sqrt(pi)` times the integral of `exp(-t ** 2)` from 0 to `x`, in the shape of `x`."""
    return s.erf(x)


@elementwise
def choose(condition: Expr, x_true: Expr, x_false: Expr) -> Expr:
    return s.where(condition, x_true, x_false)


@operation("Where", in_formula=choose)
def where(condition: Variable, x_true: Variable, x_false: Variable) -> Variable:
    """`x_true` where `condition` is not 0, and else `x_false`. The other side gets gradient 0.

    A condition with the leading sizes of the values selects along those axes: (N,) picks whole
    rows of (N, C). Any other shapes broadcast as in NumPy. Integers beside reals keep at least
    32 bits.
    """
    shape = max(x_true.shape, x_false.shape, key=len)
    if condition.shape == shape[: condition.ndim]:
        condition = views.reshape(condition, condition.shape + (1,) * len(shape[condition.ndim :]))
    has_integers = Kind.INT in (kind_of(x_true.dtype), kind_of(x_false.dtype))
    with widened() if has_integers else nullcontext():
        y: Variable = choose(condition, x_true, x_false)
    return y


def _fold(combine: Callable[..., Variable], inputs: tuple[Variable, ...]) -> Variable:
    if not inputs:
        raise ValueError("needs at least one input")
    with widened():
        total = functools.reduce(combine, inputs)
    return cast(total, CONTEXT.get().dtype) if is_float(total.dtype) else total


@operation("AddN", in_formula=lambda *x: functools.reduce(add2, x))
def add_n(*x: Variable) -> Variable:
    """`x[0] + x[1] + ...`, broadcast."""
    return _fold(add2, x)


@operation("MulN", in_formula=lambda *x: functools.reduce(mul2, x))
def mul_n(*x: Variable) -> Variable:
    """`x[0] * x[1] * ...`, broadcast."""
    return _fold(mul2, x)


@elementwise
def _float_remainder(x0: Expr, x1: Expr, fmod: bool = False) -> Expr:
    return s.fmod(x0, x1)


@elementwise
def _integer_remainder(x0: Int, x1: Int, fmod: bool) -> Int:
    rest = x0 % x1
    return s.where((rest != 0) & ((x0 < 0) != (x1 < 0)), rest - x1, rest) if fmod else rest


@operation("Mod2", in_formula=_float_remainder)
def mod2(x0: Variable, x1: Variable, fmod: bool = False) -> Variable:
    """The remainder of `x0 / x1`, broadcast.

    With floats or `fmod` it has the sign of `x0`, and otherwise that of `x1`. Integers stay
    integers, and give 0 where `x1` is 0.
    """
    if is_float(x0.dtype) or is_float(x1.dtype):
        y: Variable = _float_remainder(x0, x1)
        return y
    return cast(_integer_remainder(x0, x1, fmod), np.promote_types(x0.dtype, x1.dtype))


@elementwise
def _shift_bits(x: Int, shift: Int, direction: str = "LEFT") -> Int:
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction must be 'LEFT' or 'RIGHT', got {direction!r}")
    return s.shift_left(x, shift) if direction == "LEFT" else s.shift_right(x, shift)


@operation("BitShift", in_formula=_shift_bits)
def bit_shift(x: Variable, shift: Variable, direction: str = "LEFT") -> Variable:
    """`x << shift`, or with "RIGHT" `x >> shift`, broadcast. Bits that leave `x`'s type are lost.

    Floats truncate to int64 first.
    """
    return cast(
        _shift_bits(x, shift, direction), CONTEXT.get().dtype if is_float(x.dtype) else x.dtype
    )
