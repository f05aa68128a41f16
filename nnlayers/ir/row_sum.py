"""RowSum: a sum of a formula of gathered rows, which stores neither the rows nor the terms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nnlayers.ir.affine import Affine
from nnlayers.ir.expression import Expr
from nnlayers.ir.nest import Shape


class Row(NamedTuple):
    """A row of `width` elements, whose number is the element `at` of the input `indices`."""

    indices: int
    at: Affine
    width: int


class Place(NamedTuple):
    """The element `at` of a flat array, or of one of its rows."""

    at: Affine
    row: Row | None = None

    @property
    def forms(self) -> list[Affine]:
        return [self.at, self.row.at] if self.row else [self.at]


@dataclass(frozen=True, eq=False)
class RowSum:
    """At each point of `extents`, `value` is added to the output at `target`.

    In `value`, `argument(i)` is `loads[i]`: an input's position, and a place in it. No row's number
    depends on the variable `column`, along which neighbouring threads lie.
    """

    extents: Shape
    column: int
    loads: tuple[tuple[int, Place], ...]
    value: Expr
    target: Place

    def _identity(self) -> tuple[Any, ...]:
        return (self.extents, self.column, self.loads, self.value, self.target)

    @property
    def places(self) -> list[Place]:
        return [*(place for _, place in self.loads), self.target]

    @property
    def summed(self) -> list[int]:
        """The variables that do not move the target."""
        kept = {v for form in self.target.forms for v in form.variables}
        return [v for v, n in enumerate(self.extents) if v not in kept and n > 1]

    def count(self, variables: list[int]) -> int:
        return math.prod(self.extents[v] for v in variables)

    def with_sizes(self, change: Callable[[int], int]) -> RowSum:
        """With `change(n)` in place of each extent, stride and offset `n`, but those of a row."""

        def moved(at: Affine) -> Affine:
            terms = tuple((v, 1 if (v, c) == (self.column, 1) else change(c)) for v, c in at.terms)
            return Affine(terms, change(at.offset))

        def placed(x: Place) -> Place:
            return Place(moved(x.at), x.row and x.row._replace(at=moved(x.row.at)))

        return replace(
            self,
            extents=tuple(n if v == self.column else change(n) for v, n in enumerate(self.extents)),
            loads=tuple((k, placed(place)) for k, place in self.loads),
            target=placed(self.target),
        )
