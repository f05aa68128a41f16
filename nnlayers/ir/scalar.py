"""Functions of traced scalars, from which the built-in formulas are written.

These have their true derivatives, so `floor` has slope 0; `straight_through` states another.
"""

from collections.abc import Callable

from nnlayers.ir.expression import Expr, Kind, Scalar, apply, convert, stated, wrap


def _unary(op: str) -> Callable[[Scalar], Expr]:
    return lambda x: apply(op, x)


def _binary(op: str) -> Callable[[Scalar, Scalar], Expr]:
    return lambda a, b: apply(op, a, b)


exp = _unary("exp")
expm1 = _unary("expm1")
log = _unary("log")
log1p = _unary("log1p")
sqrt = _unary("sqrt")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
asin = _unary("asin")
acos = _unary("acos")
atan = _unary("atan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
asinh = _unary("asinh")
acosh = _unary("acosh")
atanh = _unary("atanh")
erf = _unary("erf")
floor = _unary("floor")
ceil = _unary("ceil")
trunc = _unary("trunc")
rint = _unary("rint")
atan2 = _binary("atan2")
fmod = _binary("fmod")
shift_left = _binary("shift_left")
shift_right = _binary("shift_right")
# On a tie the gradient goes to the second operand.
maximum = _binary("maximum")
minimum = _binary("minimum")


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Expr:
    return apply("where", condition, if_true, if_false)


def clip(x: Scalar, low: Scalar, high: Scalar) -> Expr:
    return minimum(maximum(x, low), high)


def to_float(x: Scalar) -> Expr:
    return convert(x, Kind.FLOAT)


def checked(index: Scalar, low: Scalar, high: Scalar, what: str) -> Expr:
    """`index`, which must lie in [low, high). Native code carries on with `low`, then raises."""
    return apply("checked", index, low, high, payload=what)


def _no_gradients(_: Expr) -> tuple[()]:
    return ()


def _same_gradient(incoming: Expr, _: Expr) -> tuple[Expr]:
    return (incoming,)


def stop_gradient(x: Scalar) -> Expr:
    return stated(wrap(x), (), _no_gradients)


def straight_through(value: Scalar, x: Expr) -> Expr:
    """`value`, whose gradient goes to `x` unchanged."""
    return stated(wrap(value), (x,), _same_gradient)
