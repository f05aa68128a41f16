"""Rewrites a nest so that each output element is computed in one place, with no atomics."""

from __future__ import annotations

from dataclasses import replace

from nnlayers.ir.affine import Affine, Guard
from nnlayers.ir.nest import Nest


def as_gather(nest: Nest) -> Nest:
    """The same nest, whose first variables count through the output once, in C order.

    `dx[2 * r + p] += dy[r]` becomes `dx[2 * q + m] += dy[q - t]`, guarded by the old bounds of
    `r` and `p = 2 * t + m`. So an axis has up to two variables, and they may pass its end.
    """
    solver = _Solver(nest.extents)
    target = tuple(map(solver.equate, nest.target, nest.shape))
    solved = replace(nest, target=target, guards=(*nest.guards, *solver.guards))
    solved = solved.in_terms_of(solver.extents, solver.solved)
    return solved.over([*solver.outputs, *sorted(solver.free)])


class _Solver:
    """Solves integer equations for loop variables, by Euclid's algorithm."""

    def __init__(self, extents: tuple[int, ...]) -> None:
        self.extents = list(extents)
        self.free = {v for v, n in enumerate(extents) if n > 1}
        self.solved = {v: Affine() for v, n in enumerate(extents) if n == 1}
        self.outputs: list[int] = []
        self.guards: list[Guard] = []

    def equate(self, subscript: Affine, size: int) -> Affine:
        """New variables that count through an axis, which `subscript` is made to equal."""
        subscript = subscript.substitute(self.solved)
        pivot = self._widest(subscript, Affine())
        period = 1 if pivot is None else min(abs(subscript.coefficient(pivot)), size)
        position = self._new(-(-size // period)) * period + self._new(period)
        self.outputs += position.variables
        equation = subscript - position
        while pivot is not None:
            equation, newest = self._eliminate(equation, pivot)
            pivot = self._widest(equation, newest)
        self.guards.append(Guard(equation, 1))
        return position

    def _new(self, extent: int) -> Affine:
        if extent <= 1:
            return Affine()
        self.extents.append(extent)
        return Affine.variable(len(self.extents) - 1)

    def _widest(self, equation: Affine, excluded: Affine) -> int | None:
        """The free variable that moves `equation` the farthest, other than `excluded`."""
        reaches = {v: abs(c) * self.extents[v] for v, c in equation.terms}
        candidates = [v for v in reaches if v in self.free and v not in excluded.variables]
        return max(candidates, key=reaches.__getitem__, default=None)

    def _eliminate(self, equation: Affine, pivot: int) -> tuple[Affine, Affine]:
        """Trade `pivot` for a narrower variable. Returns the new equation and that variable."""
        if equation.coefficient(pivot) < 0:
            equation *= -1
        step = equation.coefficient(pivot)
        rest = equation - Affine.variable(pivot) * step
        quotient = Affine.of((v, abs(c) // step * (1 if c > 0 else -1)) for v, c in rest.terms)
        remainder = rest - quotient * step
        low, high = remainder.span(self.extents)
        first, last = -(high // step), -low // step
        newest = self._new(last - first + 1) + first
        self.free = self.free - {pivot} | set(newest.variables)
        value = {pivot: newest - quotient}
        self.solved = {v: old.substitute(value) for v, old in self.solved.items()} | value
        self.guards.append(Guard(Affine.variable(pivot), self.extents[pivot]))
        return newest * step + remainder, newest
