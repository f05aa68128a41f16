"""Infers the bounds of a statement's indices from the arrays that it reads.

1. An index that is a whole subscript runs over that axis.
2. In rounds, an index that is the only unbounded one in a subscript runs from 0 for as long as
   that read stays inside its array. A padded array sets no such limit.
3. An index that is still unbounded takes an axis that it runs over in another statement, or in
   the stated shape of the result.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, FormulaError, constant, substitute, walk
from nnlayers.ir.printing import show
from nnlayers.notation.statement import Bound, Statement, coefficient, is_loaded, nodes, size, tidy


def whole_axes(elements: Sequence[Expr]) -> dict[Expr, list[Expr]]:
    """For each index, the sizes of the axes whose whole subscript it is."""
    found: dict[Expr, list[Expr]] = {}
    for e in elements:
        for axis, subscript in enumerate(e.args):
            if subscript.op == "index":
                found.setdefault(subscript, []).append(size(e.payload, axis))
    return found


def infer(
    statement: Statement,
    elements: Sequence[Expr],
    stated: Mapping[Expr, Bound],
    padded: Collection[str],
    elsewhere: Mapping[Expr, list[Expr]],
) -> dict[Expr, Bound]:
    """The bounds of every index. `elements` are those of the arrays that already exist."""
    indices = statement.indices
    known = {i: Bound(constant(0), sizes[0]) for i, sizes in whole_axes(elements).items()}
    known.update(stated)
    sizes = zip(statement.target.args, statement.shape or (), strict=False)
    elsewhere = {**elsewhere, **{at: [n] for at, n in sizes if n is not None}}
    while unknown := [i for i in indices if i not in known]:
        stops = _next_round([e for e in elements if e.payload not in padded], known)
        stops = stops or {i: elsewhere[i][:1] for i in unknown if i in elsewhere}
        if not stops:
            raise _unbounded(unknown, statement, padded)
        for i, limits in stops.items():
            known[i] = Bound(constant(0), functools.reduce(s.minimum, dict.fromkeys(limits)))
    return {i: known[i] for i in indices}


def _next_round(elements: Sequence[Expr], known: Mapping[Expr, Bound]) -> dict[Expr, list[Expr]]:
    stops: dict[Expr, list[Expr]] = {}
    for e in elements:
        for axis, subscript in enumerate(e.args):
            unknown = [i for i in nodes("index", [subscript]) if i not in known]
            if len(unknown) != 1 or is_loaded(subscript):
                continue
            if not (direction := _direction(subscript, unknown[0])):
                continue
            start = substitute([subscript], {unknown[0]: constant(0)})[0]
            edge = extreme(start, known, direction)
            room = size(e.payload, axis) - 1 - edge if direction > 0 else edge
            step = tidy(coefficient(subscript, unknown[0]) * direction)
            stops.setdefault(unknown[0], []).append(tidy(tidy(room) // step + 1))
    return stops


def extreme(subscript: Expr, bounds: Mapping[Expr, Bound], direction: int) -> Expr:
    """The greatest value of `subscript`, or the least if `direction` is -1."""
    ends = {
        i: bounds[i].stop - 1 if _direction(subscript, i) == direction else bounds[i].start
        for i in nodes("index", [subscript])
    }
    return tidy(substitute([subscript], ends)[0])


def _direction(subscript: Expr, variable: Expr) -> int:
    # Sizes and settings count as positive. If one is not, the check of each call says so.
    factor = coefficient(subscript, variable)
    symbols = {e: constant(2) for e in walk([factor]) if e.op in ("size", "setting", "index")}
    value = substitute([factor], symbols)[0].payload
    return int(value > 0) - int(value < 0)


def _unbounded(unknown: list[Expr], statement: Statement, padded: Collection[str]) -> FormulaError:
    missing = unknown[-1]
    name = missing.payload
    for e in statement.reads:
        for axis, subscript in enumerate(e.args):
            if any(i is missing for i in nodes("index", [subscript])):
                is_padded = e.payload in padded
                why = f", since {e.payload} is padded" if is_padded else ""
                example = f'"{show(size(e.payload, axis))}"' if is_padded else 3
                return FormulaError(
                    f"the index {name} in {show(e)} has no bound{why}: state one, such as "
                    f'bounds={{"{name}": {example}}}'
                )
    return FormulaError(
        f"the index {name} in the statement for {show(statement.target)} has no bound, since it "
        f'subscripts nothing that is read: state one, such as bounds={{"{name}": 3}}'
    )
