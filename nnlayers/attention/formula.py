"""Weighting: what one call of attention does between its two products."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nnlayers.ir import derivatives
from nnlayers.ir.expression import (
    Expr,
    Kind,
    argument,
    arguments_of,
    convert,
    is_constant,
    substitute,
    walk,
)

#: The product of a query and a key in `score`, and the softmax's result in `weight`.
VALUE = argument(0)
#: In a derivative, the gradient of the formula's result.
INCOMING = argument(1)
_FIRST_INDEX = 2
#: The operands that keep an operator linear: x is linear, 0 is zero and c is free of VALUE.
_LINEAR = {
    "mul": ("xc", "cx"),
    "div": ("xc",),
    "neg": ("x",),
    "add": ("xx",),
    "sub": ("xx",),
    "where": ("cxx", "cx0", "c0x"),
}


class Normalizer(enum.Enum):
    NONE = enum.auto()
    SOFTMAX = enum.auto()
    #: A softmax under which a row of -inf gives zeros, and not NaN.
    MASKED_SOFTMAX = enum.auto()


def index(axis: int) -> Expr:
    """The position along one axis of the scores, which are (..., queries, keys)."""
    return argument(_FIRST_INDEX + axis, Kind.INT)


def operand(ndim: int, position: int, kind: Kind) -> Expr:
    """The element of one of the arrays that broadcast to scores of `ndim` axes."""
    return argument(_FIRST_INDEX + ndim + position, kind)


@dataclass(frozen=True, eq=False)
class Weighting:
    """A key's weight is `weight(normalizer(score(q . k)))`, with the normalizer over the keys.

    The arguments of both formulas are VALUE, INCOMING, the indices and then the operands. They may
    hold stated gradients. Without a normalizer, `weight` is VALUE.
    """

    score: Expr
    normalizer: Normalizer
    weight: Expr
    #: The number of axes of the scores.
    ndim: int

    def _identity(self) -> tuple[Any, ...]:
        return (self.score, self.normalizer, self.weight, self.ndim)

    @property
    def indices(self) -> list[Expr]:
        return list(map(index, range(self.ndim)))

    @cached_property
    def operands(self) -> list[Expr]:
        leaves = arguments_of([self.score, self.weight])
        return [e for e in leaves if e.payload >= _FIRST_INDEX + self.ndim]

    @cached_property
    def values(self) -> tuple[Expr, ...]:
        """`score` and `weight` without their stated gradients."""
        return substitute([self.score, self.weight], {}, keep_gradients=False)

    @cached_property
    def is_linear(self) -> bool:
        """Whether `weight` is a multiple of VALUE, and so commutes with the softmax's division."""
        marks = {VALUE: "x"}
        for e in walk([self.weight]):
            operands = "".join(marks[arg] for arg in e.args)
            if operands in _LINEAR.get(e.op, ()):
                marks[e] = "x"
            elif operands.strip("c0"):
                marks[e] = "?"
            else:
                marks.setdefault(e, "0" if is_constant(e, 0) else "c")
        return marks[self.weight] == "x"

    def derivatives(self, leaf: Expr) -> tuple[Expr | None, ...]:
        """The gradient of VALUE or an operand through `score`, and through `weight`."""
        real = convert(leaf, Kind.FLOAT)
        trees = (
            derivatives.gradients([e], [INCOMING], [real])[0] for e in (self.score, self.weight)
        )
        return tuple(
            None if e is None else substitute([e], {}, keep_gradients=False)[0] for e in trees
        )

    def has_gradient(self, position: int) -> bool:
        """Whether the operand at `position` has one."""
        return any(e is not None for e in self.derivatives(self.operands[position]))
