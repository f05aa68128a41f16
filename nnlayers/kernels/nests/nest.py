"""A loop nest with all its sizes known. The gradient of a nest is more nests."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from nnlayers.kernels import derivatives
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr, Kind, apply, argument, arguments_of, substitute
from nnlayers.kernels.nests.affine import Affine, Guard, address, row_major
from nnlayers.kernels.operators import REDUCTIONS

Shape = tuple[int, ...]
#: The rank of a term that does not count: after every real one.
NO_RANK = 2**63 - 1


class Read(NamedTuple):
    """One element of an operand, or `padding` where the subscripts fall outside it."""

    operand: int
    subscripts: tuple[Affine, ...]
    padding: float = 0.0


@dataclass(frozen=True, eq=False)
class Nest:
    """At each point of `extents` where the `guards` hold, a term is reduced into `target`.

    The output has `shape` and starts from the reduction's identity. A term whose target falls
    outside it is dropped. In `values`, `argument(i)` is `leaves[i]`: a Read, or an integer.

    The term is `values[0]`. A maximum or minimum may have a second value, its rank: then a second
    output holds the least rank among the terms that attain it.
    """

    extents: Shape
    operands: tuple[Shape, ...]
    leaves: tuple[Read | Affine, ...]
    values: tuple[Expr, ...]
    shape: Shape
    target: tuple[Affine, ...]
    reduction: str = "sum"
    guards: tuple[Guard, ...] = ()

    def _identity(self) -> tuple[Any, ...]:
        loops = (self.extents, self.guards, self.shape, self.target, self.reduction)
        return (*loops, self.operands, self.leaves, self.values)

    @property
    def reads(self) -> list[Read]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Read)]

    @cached_property
    def kept(self) -> list[int]:
        """The variables that the target uses."""
        return sorted({v for subscript in self.target for v in subscript.variables})

    @cached_property
    def reduced(self) -> list[int]:
        return [v for v in range(len(self.extents)) if v not in self.kept]

    def count(self, variables: Iterable[int] | None = None) -> int:
        """The number of points along `variables`, by default all."""
        return math.prod(
            self.extents if variables is None else (self.extents[v] for v in variables)
        )

    @property
    def identities(self) -> tuple[float, ...]:
        return (REDUCTIONS[self.reduction].identity, NO_RANK)[: len(self.values)]

    @property
    def integer_operands(self) -> set[int]:
        leaves = [self.leaves[e.payload] for e in arguments_of(self.values) if e.kind is Kind.INT]
        return {leaf.operand for leaf in leaves if isinstance(leaf, Read)}

    def checks(self, subscripts: Sequence[Affine], shape: Shape) -> list[Guard]:
        """What must be tested before these subscripts are used on an array of `shape`."""
        guards = (Guard(*pair) for pair in zip(subscripts, shape, strict=True))
        return [guard for guard in guards if not guard.always_holds(self.extents)]

    def merge(self, a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
        """Two partial results as one."""
        if len(a) == 1:
            return (apply(REDUCTIONS[self.reduction].operator, a[0], b[0]),)
        beats = b[0] > a[0] if self.reduction == "max" else b[0] < a[0]
        earlier = b[1] < a[1]
        wins = s.where(b[0] != b[0], (a[0] == a[0]) | earlier, beats | (b[0] == a[0]) & earlier)
        return s.where(wins, b[0], a[0]), s.where(wins, b[1], a[1])

    def in_terms_of(self, extents: Sequence[int], old: Mapping[int, Affine]) -> Nest:
        """This nest over new variables, given the old ones in terms of those."""

        def moved(subscripts: Iterable[Affine]) -> tuple[Affine, ...]:
            return tuple(subscript.substitute(old) for subscript in subscripts)

        leaves = tuple(
            leaf._replace(subscripts=moved(leaf.subscripts))
            if isinstance(leaf, Read)
            else leaf.substitute(old)
            for leaf in self.leaves
        )
        guards = dict.fromkeys(Guard(g.value.substitute(old), g.size) for g in self.guards)
        return replace(
            self,
            extents=tuple(extents),
            leaves=leaves,
            target=moved(self.target),
            guards=tuple(guard for guard in guards if not guard.always_holds(extents)),
        )

    def over(self, variables: Sequence[int]) -> Nest:
        """This nest with only `variables`, in that order, less those of extent 1. Others are 0."""
        moving = [v for v in variables if self.extents[v] > 1]
        old = dict.fromkeys(range(len(self.extents)), Affine())
        old.update((v, Affine.variable(new)) for new, v in enumerate(moving))
        return self.in_terms_of([self.extents[v] for v in moving], old)

    def pruned(self) -> tuple[Nest, list[int]]:
        """This nest without the leaves and operands that it ignores, and the operands left."""
        used = arguments_of(self.values)
        leaves = [self.leaves[e.payload] for e in used]
        operands = sorted({leaf.operand for leaf in leaves if isinstance(leaf, Read)})
        nest = replace(
            self,
            operands=tuple(self.operands[k] for k in operands),
            leaves=tuple(
                x._replace(operand=operands.index(x.operand)) if isinstance(x, Read) else x
                for x in leaves
            ),
            values=substitute(self.values, {e: argument(i, e.kind) for i, e in enumerate(used)}),
        )
        return nest, operands

    @property
    def _rank(self) -> Affine:
        variables = [Affine.variable(v) for v in range(len(self.extents))]
        return address(variables, row_major(self.extents))

    def ranked(self) -> Nest:
        """This maximum or minimum, with each term's place in the order of the loops as its rank."""
        rank = argument(len(self.leaves), Kind.INT)
        return replace(self, leaves=(*self.leaves, self._rank), values=(self.values[0], rank))

    def gradients(self) -> list[tuple[int, Nest]]:
        """Pairs of an operand and one summand of its gradient.

        They have two more operands: the output's gradient, and the ranks that `ranked` finds.
        """
        first, count = len(self.leaves), len(self.operands)
        leaves = (*self.leaves, Read(count, self.target), Read(count + 1, self.target), self._rank)
        incoming = argument(first)
        if self.reduction != "sum":
            winner, rank = argument(first + 1, Kind.INT), argument(first + 2, Kind.INT)
            incoming = s.where(winner == rank, incoming, 0)
        found = derivatives.gradients(self.values, [incoming], list(map(argument, range(first))))
        operands = (*self.operands, self.shape, self.shape)
        guards = (*self.guards, *self.checks(self.target, self.shape))
        summands = []
        for leaf, value in zip(self.leaves, found, strict=True):
            if isinstance(leaf, Read) and value is not None:
                output = (self.operands[leaf.operand], leaf.subscripts)
                nest = Nest(self.extents, operands, leaves, (value,), *output, "sum", guards)
                summands.append((leaf.operand, nest))
        return summands
