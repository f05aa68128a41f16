"""Interval arithmetic on expressions: bounds on a value, from bounds on its leaves.

The bounds are expressions too. They fold to constants if those of the leaves are constants.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Kind, apply, constant, convert, narrowed, node, walk
from nnlayers.ir.operators import OPERATORS


class Interval(NamedTuple):
    """Both ends are included. For a truth value, they say whether it must be and may be true."""

    low: Expr
    high: Expr

    @property
    def is_point(self) -> bool:
        return self.low is self.high


def intervals(roots: Iterable[Expr], leaves: Mapping[Expr, Interval]) -> dict[Expr, Interval]:
    """The bounds of each node that has any. Every truth value has."""
    found: dict[Expr, Interval] = {}
    for e in walk(roots):
        bounds = leaves.get(e) or _bounds(e, [found.get(arg) for arg in e.args])
        if bounds is None and e.kind is Kind.BOOL:
            bounds = Interval(constant(False), constant(True))
        if bounds is not None:
            found[e] = bounds
    return found


def in_32_bits(roots: Sequence[Expr], ranges: Mapping[Expr, Interval]) -> list[Expr]:
    """Tells a compiler which integers are small, given constant `ranges` for some leaves."""
    nodes = walk(roots)
    values = {e: constant(e.payload) for e in nodes if e.op == "number"}
    bounds = intervals(roots, {**ranges, **{e: Interval(x, x) for e, x in values.items()}})
    new: dict[Expr, Expr] = {}
    for e in nodes:
        new[e] = node(e.op, tuple(new[x] for x in e.args), e.kind, e.payload) if e.args else e
        is_small = e in bounds and all(abs(end.payload) < 2**31 for end in bounds[e])
        if e.kind is Kind.INT and e.op != "constant" and is_small:
            new[e] = narrowed(new[e], np.dtype(np.int32))
    return [new[root] for root in roots]


def _bounds(e: Expr, operands: Sequence[Interval | None]) -> Interval | None:
    if e.op in ("constant", "number"):
        return Interval(e, e) if math.isfinite(e.payload) else None
    if e.op == "philox":
        return Interval(constant(0), constant(2**32 - 1))
    args = [x for x in operands if x is not None]
    if len(args) < len(operands):
        return None
    if e.op == "convert" and e.kind > e.args[0].kind:
        return Interval(*(convert(end, e.kind) for end in args[0]))
    if e.op in _DIVISIONS and args[1].is_point and _is_positive(args[1].low):
        return Interval(*(apply(e.op, end, args[1].low) for end in args[0]))
    if e.op in _INCREASING:
        return Interval(*(apply(e.op, *ends) for ends in zip(*args, strict=True)))
    if e.kind is Kind.INT and e.op in OPERATORS and all(x.is_point for x in args):
        point = apply(e.op, *(x.low for x in args), payload=e.payload)
        return Interval(point, point)
    return _RULES[e.op](*args) if e.op in _RULES else None


def _is_positive(e: Expr) -> bool:
    return e.op in ("constant", "number") and e.payload > 0


def _hull(*values: Expr) -> Interval:
    distinct = list(dict.fromkeys(values))
    return Interval(functools.reduce(s.minimum, distinct), functools.reduce(s.maximum, distinct))


def _equal(a: Interval, b: Interval) -> Interval:
    return Interval((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def _not(a: Interval) -> Interval:
    return Interval(~a.high, ~a.low)


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    ends = zip(a, b, _hull(*a, *b), strict=True)
    return Interval(
        *(s.where(condition.low, x, s.where(condition.high, either, y)) for x, y, either in ends)
    )


_INCREASING = ("add", "minimum", "maximum", "and", "or", "floor", "ceil", "trunc", "rint")
#: These increase with their first operand, if the second is positive.
_DIVISIONS = ("div", "floordiv", "shift_right")
_RULES: dict[str, Callable[..., Interval]] = {
    "sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "neg": lambda a: Interval(-a.high, -a.low),
    "mul": lambda a, b: _hull(*(x * y for x in a for y in b)),
    "abs": lambda a: Interval(s.maximum(s.maximum(a.low, -a.high), 0), s.maximum(a.high, -a.low)),
    "less": lambda a, b: Interval(a.high < b.low, a.low < b.high),
    "less_equal": lambda a, b: Interval(a.high <= b.low, a.low <= b.high),
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "not": _not,
    "where": _where,
}
