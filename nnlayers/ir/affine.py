"""Integer affine forms of loop variables, which are numbered and count from 0."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnlayers.ir.kernel import Position


@dataclass(frozen=True)
class Affine:
    """`offset` plus each variable times its coefficient. `terms` is sorted and has no zeros."""

    terms: tuple[tuple[int, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(terms: Iterable[tuple[int, int]], offset: int = 0) -> Affine:
        totals: dict[int, int] = {}
        for variable, coefficient in terms:
            totals[variable] = totals.get(variable, 0) + coefficient
        return Affine(tuple(sorted(term for term in totals.items() if term[1])), offset)

    @staticmethod
    def variable(number: int) -> Affine:
        return Affine(((number, 1),))

    def _identity(self) -> tuple[Any, ...]:
        return (self.terms, self.offset)

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.offset + other)
        return Affine.of(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> Affine:
        return Affine.of(((v, c * factor) for v, c in self.terms), self.offset * factor)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    @property
    def variables(self) -> tuple[int, ...]:
        return tuple(variable for variable, _ in self.terms)

    def coefficient(self, variable: int) -> int:
        return dict(self.terms).get(variable, 0)

    def substitute(self, values: Mapping[int, Affine]) -> Affine:
        parts = (values.get(v, Affine.variable(v)) * c for v, c in self.terms)
        return sum(parts, Affine((), self.offset))

    def span(self, extents: Sequence[int]) -> tuple[int, int]:
        """The least and the greatest value."""
        reaches = [c * (extents[v] - 1) for v, c in self.terms]
        return (
            self.offset + sum(reach for reach in reaches if reach < 0),
            self.offset + sum(reach for reach in reaches if reach > 0),
        )

    def text(self, letter: str) -> str:
        """As C, in which variable 2 is named by `letter` and 2."""
        terms = [f"{letter}{v}{f' * {c}' * (c != 1)}" for v, c in self.terms]
        return "(" + " + ".join(terms + [str(self.offset)] * bool(self.offset or not terms)) + ")"

    def position(self, variables: int, limit: int | None = None) -> Position:
        """This form in a kernel that has an axis for each of that many `variables`."""
        return Position(tuple(map(self.coefficient, range(variables))), self.offset, limit)


class Guard(NamedTuple):
    """The condition `0 <= value < size`."""

    value: Affine
    size: int

    def always_holds(self, extents: Sequence[int]) -> bool:
        low, high = self.value.span(extents)
        return low >= 0 and high < self.size


def address(subscripts: Sequence[Affine], strides: Sequence[int]) -> Affine:
    return sum((s * stride for s, stride in zip(subscripts, strides, strict=True)), Affine())
