"""Reverse-mode differentiation of expression trees."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence

from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Kind, Scalar, convert, is_constant, walk, wrap

# Each rule takes the incoming gradient, the result and the operands.
_RULES: dict[str, Callable[..., Sequence[Scalar | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (s.where(a < 0, -g, g),),
    "maximum": lambda g, y, a, b: (s.where(a > b, g, 0), s.where(a > b, 0, g)),
    "minimum": lambda g, y, a, b: (s.where(a < b, g, 0), s.where(a < b, 0, g)),
    "where": lambda g, y, c, a, b: (None, s.where(c, g, 0), s.where(c, 0, g)),
    "pow": lambda g, y, a, b: (
        g * b * a ** s.where((b == 0) & (a == 0), 1, b - 1),
        s.where(a == 0, 0, g * y * s.log(a)),
    ),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * s.exp(a),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "sqrt": lambda g, y, a: (0.5 * g / y,),
    "sin": lambda g, y, a: (g * s.cos(a),),
    "cos": lambda g, y, a: (-g * s.sin(a),),
    "tan": lambda g, y, a: (g * (1 + y * y),),
    "asin": lambda g, y, a: (g / s.sqrt(1 - a * a),),
    "acos": lambda g, y, a: (-g / s.sqrt(1 - a * a),),
    "atan": lambda g, y, a: (g / (1 + a * a),),
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "sinh": lambda g, y, a: (g * s.cosh(a),),
    "cosh": lambda g, y, a: (g * s.sinh(a),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "asinh": lambda g, y, a: (g / s.sqrt(a * a + 1),),
    "acosh": lambda g, y, a: (g / s.sqrt(a * a - 1),),
    "atanh": lambda g, y, a: (g / (1 - a * a),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * s.exp(-a * a),),
    "fmod": lambda g, y, a, b: (g, -g * s.trunc(a / b)),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "narrow": lambda g, y, a: (g,),
    "convert": lambda g, y, a: (g if y.kind is Kind.FLOAT else None,),
}


def gradients(
    outputs: Sequence[Expr],
    incoming: Sequence[Expr],
    inputs: Sequence[Expr],
    broadcast: Container[int] = (),
) -> list[Expr | None]:
    """The gradient of each of `inputs`, or None where no output depends on it smoothly.

    Values of kind ANY have one, even if they turn out to be integers. The arguments
    numbered in `broadcast` are the same at many points, which share one reciprocal of a divisor.
    """
    totals: dict[Expr, Expr] = {}
    order = walk(outputs)
    shared: set[Expr] = set()
    for e in order if broadcast else ():
        is_shared = e.payload in broadcast if e.op == "argument" else shared.issuperset(e.args)
        if is_shared:
            shared.add(e)

    def credit(target: Expr, gradient: Expr) -> None:
        if target.kind >= Kind.FLOAT and not is_constant(gradient, 0):
            totals[target] = totals[target] + gradient if target in totals else gradient

    for output, gradient in zip(outputs, incoming, strict=True):
        credit(output, gradient)
    for current in reversed(order):
        if current in totals:
            for operand, gradient in _pull_back(current, totals[current], shared):
                credit(operand, gradient)
    return [totals.get(leaf) for leaf in inputs]


def _pull_back(result: Expr, gradient: Expr, shared: Container[Expr]) -> list[tuple[Expr, Expr]]:
    # A mask stays outermost, so that an unselected branch's inf or NaN is never multiplied by 0.
    masks = []
    while gradient.op == "where" and any(is_constant(arg, 0) for arg in gradient.args[1:]):
        condition, if_true, if_false = gradient.args
        selected = is_constant(if_false, 0)
        masks.append((condition, selected))
        gradient = if_true if selected else if_false

    if result.op == "stated":
        operands = result.args[1:]
        parts = result.payload(gradient, *operands)
    elif result.op in _RULES:
        operands = result.args
        parts = _RULES[result.op](gradient, result, *operands)
    else:
        return []

    pulled = []
    for operand, part in zip(operands, parts, strict=True):
        if part is not None:
            masked = convert(part, max(wrap(part).kind, Kind.FLOAT))
            if masked.op == "div" and masked.args[1] in shared:
                masked = masked.args[0] * (1 / masked.args[1])
            for condition, selected in reversed(masks):
                masked = s.where(condition, *((masked, 0) if selected else (0, masked)))
            pulled.append((operand, masked))
    return pulled
