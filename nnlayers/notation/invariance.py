"""Finds a maximum that only keeps exponentials in range, as in softmax, and so needs no gradient.

Suppose that each element of such an array grew by some amount `c`. Every later value then either
grows by a multiple of `c`, or is multiplied by `exp` of a multiple of `c`. If the outputs do
neither, they do not depend on the array.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from nnlayers.ir.expression import Expr, Trees, is_constant, walk
from nnlayers.notation.statement import Bound, Program, Statement, nodes


class _Change(NamedTuple):
    """A value becomes `value * exp(scale * c) + shift * c`. One of the two is 0."""

    shift: float = 0
    scale: float = 0


_NONE = _Change()
#: For each array that changes: how, and which of its axes pick the element `c`.
_Changed = Mapping[str, tuple[_Change, tuple[int, ...]]]


def cancels_out(program: Program, position: int) -> bool:
    """Whether no output depends on the result of the statement at `position`."""
    (first, _), *later = program.statements[position:]
    if first.reduction == "sum":
        return False
    changed = {first.array: (_Change(shift=1), tuple(range(len(first.target.args))))}
    for statement, bounds in later:
        reads = [e for e in statement.reads if e.payload in changed]
        if statement.array in changed or any(e.payload in program.padding for e in reads):
            return False
        subscripts = [at for e in (statement.target, *statement.reads) for at in e.args]
        if any(e.payload in changed for e in nodes("element", subscripts)):
            return False
        picks = {Trees(e.args[axis] for axis in changed[e.payload][1]) for e in reads}
        change = _change_of(statement.value, changed) if len(picks) < 2 else None
        if change is None:
            return False
        if change != _NONE:
            axes = _axes_of(picks.pop(), statement, program)
            # A sum shifts once for each of its terms, and so not at all where it has none.
            uneven = statement.reduction == "sum" and not _has_one_term_each(statement, bounds)
            curved = statement.reduction == "logsumexp" and change.scale
            if axes is None or statement.own_reads or curved or (change.shift and uneven):
                return False
            changed[statement.array] = change, axes
    return changed.keys().isdisjoint(program.outputs)


def _has_one_term_each(statement: Statement, bounds: Mapping[Expr, Bound]) -> bool:
    """Whether exactly one term reaches each element, given that all subscripts are indices."""
    each_once = len(set(statement.target.args)) == len(statement.target.args) == len(bounds)
    from_zero = all(is_constant(bound.start, 0) for bound in bounds.values())
    return each_once and from_zero and statement.shape is None


def _axes_of(picks: Trees, statement: Statement, program: Program) -> tuple[int, ...] | None:
    """The result's axes that pick `c`, if all of an element's terms change as one."""
    target = {subscript: axis for axis, subscript in enumerate(statement.target.args)}
    plain = all(subscript.op == "index" for subscript in target)
    shared = sum(other.array == statement.array for other, _ in program.statements) > 1
    if shared or not plain or any(i not in target for i in picks):
        return None
    return tuple(target[i] for i in picks)


def _change_of(value: Expr, changed: _Changed) -> _Change | None:
    changes: dict[Expr, _Change] = {}
    for e in walk([value], stop=lambda e: e.op == "element"):
        if e.op == "element":
            found: _Change | None = changed[e.payload][0] if e.payload in changed else _NONE
        else:
            found = _applied(e, [changes[arg] for arg in e.args])
        if found is None:
            return None
        changes[e] = found
    return changes[value]


def _applied(e: Expr, args: list[_Change]) -> _Change | None:
    if all(arg == _NONE for arg in args):
        return _NONE
    a, b, sign = args[0], args[-1], -1 if e.op in ("sub", "div") else 1
    only_shifts, only_scales = not (a.scale or b.scale), not (a.shift or b.shift)
    if e.op in ("add", "sub") and (only_shifts or a == b):
        return _Change(a.shift + sign * b.shift, a.scale)
    if e.op in ("mul", "div") and only_scales:
        return _Change(scale=a.scale + sign * b.scale)
    if e.op == "exp" and only_shifts:
        return _Change(scale=a.shift)
    if e.op == "log" and only_scales:
        return _Change(shift=a.scale)
    if e.op == "neg":
        return _Change(-a.shift, a.scale)
    if e.op == "where" and a == _NONE:
        # A masked value stays what it is: -inf under a shift, and 0 under a scale.
        masked = is_constant(e.args[2], -math.inf if args[1].shift else 0)
        return args[1] if masked or args[1] == b else None
    return None
