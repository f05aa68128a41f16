"""Finds the axis along which a statement that reads its own result takes its steps."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import partial

from nnlayers.ir.expression import Expr, FormulaError, constant, substitute
from nnlayers.ir.printing import show
from nnlayers.notation.bounds import extreme
from nnlayers.notation.statement import Bounds, Statement, coefficient, is_loaded, nodes, tidy

#: The least and the greatest value of an affine subscript, or None if they are not known yet.
Span = Callable[[Expr], tuple[int, int] | None]
_EARLIER, _LATER = False, True
_LONG = 1 << 20


def check_recurrence(statement: Statement, adds: bool, padded: Container[str]) -> None:
    """Raise what can be told without sizes. `adds` is whether an earlier statement gave a start."""
    name, target = statement.array, statement.target
    for e in (target, *statement.reads):
        for subscript in filter(is_loaded, e.args):
            at = show(subscript)
            if e is target:
                raise FormulaError(
                    f"{show(e)} is a recurrence, so it cannot be written at the loaded position "
                    f"{at}: write it at an index j, and keep only the terms in which j == {at}"
                )
            if any(x.payload == name for x in nodes("element", [subscript])):
                raise FormulaError(
                    f"{show(e)} has the subscript {at}, but a recurrence cannot give its own "
                    f"positions: reduce over an index j, with where(j == {at}, ...)"
                )
    find_time(statement, _constant_span)
    if not adds and name not in padded:
        raise FormulaError(
            f"{show(statement.own_reads[0])} has no start value: give one, such as "
            f'padding={{"{name}": 0}}'
        )


def _constant_span(gap: Expr) -> tuple[int, int] | None:
    gap = tidy(gap)
    return (gap.payload, gap.payload) if gap.op == "constant" else None


def time_indices(
    statement: Statement, bounds: Bounds, settings: Mapping[str, float]
) -> list[tuple[Expr, bool]]:
    """The indices of the time subscript, each with whether it runs backwards, before sizes."""

    def number(value: Expr, size: int) -> int:
        known = {e: constant(size) for e in nodes("size", [value])}
        known |= {e: constant(settings[e.payload]) for e in nodes("setting", [value])}
        return int(substitute([value], known)[0].payload)

    def span(gap: Expr, size: int) -> tuple[int, int]:
        return number(extreme(gap, bounds, -1), size), number(extreme(gap, bounds, 1), size)

    for size in (_LONG, 1):  # Some recurrences are sound only while an array is short.
        with suppress(FormulaError):
            axis, reverse = find_time(statement, partial(span, size=size))
            at = statement.target.args[axis]
            falls = {i: number(coefficient(at, i), size) < 0 for i in nodes("index", [at])}
            return [(i, reverse != backwards) for i, backwards in falls.items()]
    return []


def _ways(read: Expr, written: Expr, span: Span) -> list[bool]:
    """The directions in which a subscript may lie wholly to one side of the one that is written."""
    if is_loaded(read):
        return []
    if (gap := span(read - written)) is None:
        return [_EARLIER, _LATER]
    return [_EARLIER] if gap[1] < 0 else [_LATER] if gap[0] > 0 else []


def find_time(statement: Statement, span: Span) -> tuple[int, bool]:
    """The axis of time, and whether the statement reads later positions along it."""
    target, (first, *_) = statement.target, statement.own_reads
    shared = {(axis, way) for axis in range(len(target.args)) for way in (_EARLIER, _LATER)}
    for e in statement.own_reads:
        pairs = enumerate(zip(e.args, target.args, strict=True))
        ways = {(axis, way) for axis, pair in pairs for way in _ways(*pair, span)}
        if not ways:
            raise FormulaError(
                f"{show(e)} may read the step in which {show(target)} is written, or steps on both "
                "sides of it: read only earlier positions along one index, such as t - 1, or only "
                "later ones, or give the result another name"
            )
        if not ways & shared:
            opposite = any((axis, not way) in shared for axis, way in ways)
            raise FormulaError(
                f"{show(first)} and {show(e)} read "
                + ("in both directions" if opposite else "back along different indices")
                + f" from {show(target)}: a recurrence reads only earlier positions along one "
                "index, or only later ones"
            )
        shared &= ways
    return min(shared)
