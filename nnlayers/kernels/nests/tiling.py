"""Chooses how much of a gather one pass of a loop body covers, and where to cut long sums."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nnlayers.kernels.expression import walk
from nnlayers.kernels.nests.affine import Affine, address, row_major
from nnlayers.kernels.nests.nest import Nest

_LONGEST_SIDE = 8
#: What a pass costs besides its loads, for counters and addresses, in loads.
_PASS_COST = 2


class Budget(NamedTuple):
    """The most that one pass may have."""

    cells: int  # Output elements.
    registers: int  # Output elements and loaded values.
    operations: int


def addresses(nest: Nest) -> list[Affine]:
    """Where each read falls, with its operand in C order."""
    return [address(read.subscripts, row_major(nest.operands[read.operand])) for read in nest.reads]


def choose_tile(nest: Nest, frozen: Collection[int], budget: Budget) -> tuple[int, ...]:
    """For each variable, a divisor of its extent: the points that one pass takes along it.

    The tile grows along whichever variable spares the most loads, such as one that some operand
    does not depend on, or the two of a sliding window.
    """
    places, reduced = addresses(nest), set(nest.reduced)
    operations = len(walk(nest.values))

    def loads_per_term(tile: Sequence[int]) -> float:
        """Infinite past the budget."""
        cells = math.prod(tile[v] for v in nest.kept)
        if cells > budget.cells or math.prod(tile) * operations > budget.operations:
            return math.inf
        loads = [_distinct(place, tile) for place in places]
        if cells + sum(loads) > budget.registers:
            return math.inf
        moving = (n for n, at in zip(loads, places, strict=True) if reduced & set(at.variables))
        return (sum(moving) + _PASS_COST) / math.prod(tile)

    tile = (1,) * len(nest.extents)
    while (cost := loads_per_term(tile)) < math.inf and reduced:
        larger = [
            (*tile[:v], side, *tile[v + 1 :])
            for v, extent in enumerate(nest.extents)
            for side in range(tile[v] + 1, _LONGEST_SIDE + 1)
            if v not in frozen and extent % side == 0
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


def _distinct(place: Affine, tile: Sequence[int]) -> int:
    offsets = {0}
    for v, step in place.terms:
        offsets = {offset + step * k for offset in offsets for k in range(tile[v])}
    return len(offsets)


def choose_cuts(
    nest: Nest, order: Sequence[int], tile: Sequence[int], parts: int
) -> dict[int, int]:
    """The cuts for `in_parts` that make about `parts` of whole tiles, from the first of `order`."""
    cuts = {}
    for v in order:
        passes = nest.extents[v] // tile[v]
        if parts > 1 and passes > 1:
            ideal = -(-passes // parts)
            # Equal parts need no guard.
            length = next((n for n in range(ideal, ideal // 2, -1) if passes % n == 0), ideal)
            cuts[v] = length * tile[v]
            parts //= -(-passes // length)
    return cuts
