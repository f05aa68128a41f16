"""Register tiles for contractions: how large one is, and the unrolled code of one pass over it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nnlayers.ir.emit import Assignment, Emitter, Names
from nnlayers.ir.expression import Expr, Trees, constant, node, substitute
from nnlayers.ir.kernel import Access, KernelIR, Position
from nnlayers.ir.reducers import parts_of, start_of
from nnlayers.ir.scalar import where

Point = tuple[int, ...]
_LONGEST_SIDE = 8
#: What a pass costs besides its loads, for counters and addresses, in loads.
_PASS_COST = 2


class Budget(NamedTuple):
    """The most that one pass may have."""

    cells: int  # Output elements.
    registers: int  # Output elements and loaded values.
    operations: int


def choose_tile(kernel: KernelIR, frozen: Collection[int], budget: Budget) -> tuple[int, ...]:
    """For each axis, a divisor of its extent: the points that one pass takes along it.

    The tile grows along whichever axis spares the most loads, such as one that some operand does
    not depend on, or the two of a sliding window.
    """
    moving = [load.strides for load in kernel.swept_loads]
    states = sum(len(parts_of(e)) for e in kernel.reductions)

    def loads_per_term(tile: Sequence[int]) -> float:
        """The cost of a tile, which is infinite past the budget."""
        cells = states * math.prod(tile[axis] for axis in kernel.kept)
        operations = math.prod(tile) * (len(kernel.nodes) - states - len(kernel.reductions))
        if cells > budget.cells or operations > budget.operations:
            return math.inf
        loads = sum(_distinct(strides, tile) for strides in moving)
        fits = cells + loads <= budget.registers
        return (loads + _PASS_COST) / math.prod(tile) if fits else math.inf

    tile = (1,) * len(kernel.shape)
    while (cost := loads_per_term(tile)) < math.inf and moving:
        larger = [
            (*tile[:axis], side, *tile[axis + 1 :])
            for axis, extent in enumerate(kernel.shape)
            for side in range(tile[axis] + 1, _LONGEST_SIDE + 1)
            if axis not in frozen and extent % side == 0
        ]
        gains = {
            grown: math.log(cost / after) / math.log(math.prod(grown) / math.prod(tile))
            for grown in larger
            if (after := loads_per_term(grown)) < cost
        }
        if not gains:
            break
        tile = max(gains, key=gains.__getitem__)
    return tile


def _distinct(strides: Sequence[int], tile: Sequence[int]) -> int:
    """How many different elements a load reaches within one tile."""
    offsets = {0}
    for step, side in zip(strides, tile, strict=True):
        offsets = {offset + step * k for offset in offsets for k in range(side)}
    return len(offsets)


def from_outermost(kernel: KernelIR) -> list[int]:
    """The reduce axes, with those that take the longest steps through memory first."""
    return sorted(kernel.swept, key=lambda axis: -sum(abs(x.strides[axis]) for x in kernel.loads))


def decisive_guards(kernel: KernelIR) -> list[Position]:
    """The guards that, where they fail, make every term its reducer's identity."""
    terms = [term for e in kernel.reductions for term in e.args]
    identities = Trees(value for e in kernel.reductions for value in start_of(e))
    return [
        x
        for e in kernel.arguments
        if isinstance(x := kernel.operand(e), Position) and x.limit is not None
        if terms and identities == substitute(terms, {e: constant(False)})
    ]


class Tile:
    """Each cell, one for each output element of the tile, has a state for each reduction."""

    def __init__(self, out: Emitter, sides: Sequence[int]) -> None:
        self._out, self._kernel, self._sides = out, out.kernel, sides
        #: For each cell's first point, the name of each reduction's state there.
        self._cells = {
            corner: {e: out.state(e, f"c{cell}") for e in out.kernel.reductions}
            for cell, corner in enumerate(self._points(out.kernel.kept))
        }
        self.states = [pair for names in self._cells.values() for pair in names.items()]

    def _points(self, axes: Collection[int]) -> Iterator[Point]:
        sides = (range(side if axis in axes else 1) for axis, side in enumerate(self._sides))
        return itertools.product(*sides)

    def step(self, lane: str, tested: Collection[Position] = ()) -> None:
        """Take in one tile's terms. The guards in `tested` are known to hold."""
        out, leaves, assignments = self._out, dict[Expr, str](), []
        # Skipping an addition is free, while choosing between a term and zero is not.
        decisive = decisive_guards(self._kernel)
        guards = [e for e in self._kernel.arguments if self._kernel.operand(e) in decisive]
        holding = dict.fromkeys(guards, constant(True))
        for corner, names in self._cells.items():
            for e, name in names.items():
                parts = out.parts(e, lane, name)
                state = tuple(_leaf(part, text, leaves) for part, text in parts.items())
                for step in self._points(self._kernel.swept):
                    point = [a + b for a, b in zip(corner, step, strict=True)]
                    operands = self._operands(point, tested, leaves)
                    added = e.payload.add(state, substitute(e.args, operands | holding))
                    inside = functools.reduce(
                        Expr.__and__, (operands[g] for g in guards), constant(True)
                    )
                    state = tuple(where(inside, *pair) for pair in zip(added, state, strict=True))
                assignments += out.setting(parts, state)
        out.assign(assignments, leaves, out.known)

    def store(self, lane: str) -> None:
        out, leaves, assignments = self._out, dict[Expr, str](), list[Assignment]()
        for corner, names in self._cells.items():
            values = self._operands(corner, (), leaves)
            for e, name in names.items():
                parts = out.parts(e, lane, name)
                values.update({part: _leaf(part, text, leaves) for part, text in parts.items()})
            results = substitute(self._kernel.results, values)
            for k, store in enumerate(self._kernel.stores):
                statement = out.storing(k, _at(store, corner) - store.offset).statement
                test = f"if ({self.test(store.guards, corner)}) " if store.guards else ""
                assignments.append(Assignment(test + statement, results[k]))
        out.assign(assignments, leaves, out.known)

    def test(self, guards: Sequence[Position], point: Sequence[int] | None = None) -> str:
        moved = (g if point is None else g._replace(offset=_at(g, point)) for g in guards)
        return " & ".join(map(self._out.position, moved))

    def _operands(
        self, point: Sequence[int], tested: Collection[Position], leaves: Names
    ) -> dict[Expr, Expr]:
        """Points that reach the same element get the same leaf, so that it is loaded once."""
        out, found = self._out, {}
        for e in self._kernel.arguments:
            x = self._kernel.operand(e)
            if isinstance(x, Position):
                text = out.position(x._replace(offset=_at(x, point)))
                found[e] = constant(True) if x in tested else _leaf(e, text, leaves)
                continue
            # A shared base and constant offsets, which cost no instructions.
            element = f"(x{e.payload} + ({out.index(x.strides)}))[{_at(x, point) - x.offset}]"
            text = out.read(element, x, e.kind)
            if guards := [guard for guard in x.guards if guard not in tested]:
                text = f"{self.test(guards, point)} ? {text} : 0"
            found[e] = _leaf(e, text, leaves)
        return found


def _at(source: Access | Position, point: Sequence[int]) -> int:
    return source.offset + sum(i * step for i, step in zip(point, source.strides, strict=True))


def _leaf(like: Expr, text: str, leaves: Names) -> Expr:
    leaf = node("text", (), like.kind, text)
    leaves[leaf] = text
    return leaf
