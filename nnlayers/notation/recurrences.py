"""Finds the axis along which a statement that reads its own result takes its steps."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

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
            if e is target or any(x.payload == name for x in nodes("element", [subscript])):
                raise FormulaError(
                    f"{show(e)} has the subscript {show(subscript)}, but a recurrence can neither "
                    f"be written at a loaded position nor give one: reduce over an index j, with "
                    f"where(j == {show(subscript)}, ...)"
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
    """The indices of the time subscript, each with whether it runs backwards, for long arrays."""

    def number(value: Expr) -> int:
        known = {e: constant(_LONG) for e in nodes("size", [value])}
        known |= {e: constant(settings[e.payload]) for e in nodes("setting", [value])}
        return int(substitute([value], known)[0].payload)

    def span(gap: Expr) -> tuple[int, int]:
        return number(extreme(gap, bounds, -1)), number(extreme(gap, bounds, 1))

    axis, reverse = find_time(statement, span)
    at = statement.target.args[axis]
    return [(i, reverse != (number(coefficient(at, i)) < 0)) for i in nodes("index", [at])]


def find_time(statement: Statement, span: Span) -> tuple[int, bool]:
    """The axis of time, and whether the statement reads later positions along it."""
    target, (first, *_) = statement.target, statement.own_reads
    shared = {(axis, way) for axis in range(len(target.args)) for way in (_EARLIER, _LATER)}
    for e in statement.own_reads:
        ways = set()
        for axis, (read, written) in enumerate(zip(e.args, target.args, strict=True)):
            low, high = (0, 0) if is_loaded(read) else span(read - written) or (1, -1)
            ways |= {(axis, way) for way, ok in ((_EARLIER, high < 0), (_LATER, low > 0)) if ok}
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
