"""Finds where a loop compares each position of a long row with one label, as cross-entropy does."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nnlayers.ir.expression import Expr, Kind, walk
from nnlayers.ir.kernel import KernelIR, Position
from nnlayers.ir.symbols import estimate

#: In a shorter row, too many warps would hold the label.
_LONG_ROW = 2048


def one_hot_test(
    kernel: KernelIR, values: Sequence[Expr], leaves: Collection[Expr], moving: Collection[Expr]
) -> tuple[Expr, Position, Expr] | None:
    """A test that the position in a long row equals a label, that position, and that label."""
    if estimate(kernel.shape[-1]) < _LONG_ROW:
        return None
    tests = (e for e in walk(values, stop=leaves.__contains__) if e.op == "equal")
    for test in (e for e in tests if e not in leaves):
        for side, label in (test.args, test.args[::-1]):
            x = kernel.operand(side) if side.op == "argument" else None
            counts = isinstance(x, Position) and x.strides[-1] == 1 and x.kind is Kind.INT
            is_fixed = set(moving).isdisjoint(walk([label], stop=leaves.__contains__))
            if isinstance(x, Position) and counts and is_fixed and label.kind is Kind.INT:
                return test, x, label
    return None
