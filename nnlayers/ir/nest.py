"""A loop nest with all its sizes known. The gradient of a nest is more nests."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnlayers.ir import derivatives
from nnlayers.ir import scalar as s
from nnlayers.ir.affine import Affine, Guard, address
from nnlayers.ir.expression import (
    Expr,
    Kind,
    Scalar,
    argument,
    arguments_of,
    convert,
    substitute,
    typed,
    wrap,
)
from nnlayers.ir.kernel import Access, Axis, KernelIR, Position, row_major
from nnlayers.ir.reducers import REDUCERS, Reducer, reduced

Shape = tuple[int, ...]
DType = np.dtype[Any]


class Read(NamedTuple):
    """One element of an operand, or `padding` where the subscripts fall outside it."""

    operand: int
    subscripts: tuple[Affine, ...]
    padding: float = 0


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

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    def count(self, variables: Iterable[int]) -> int:
        return math.prod(self.extents[v] for v in variables)

    @property
    def reducer(self) -> Reducer:
        return REDUCERS[f"arg{self.reduction}" if len(self.values) > 1 else self.reduction]

    def typed(self, kinds: Sequence[Kind]) -> Nest:
        """This nest for operands of these kinds, without stated gradients."""

        def leaf(e: Expr) -> Expr:
            read = self.leaves[e.payload]
            assert isinstance(read, Read)
            kind = kinds[read.operand]
            if self.checks(read.subscripts, self.operands[read.operand]):
                kind = max(kind, wrap(read.padding).kind)
            return argument(e.payload, kind)

        reads = {e: leaf(e) for e in arguments_of(self.values) if e.kind is Kind.ANY}
        values = substitute(typed(self.values, reads), {}, keep_gradients=False)
        # A truth value keeps its kind only if each element has exactly one term.
        one_to_one = self.size == math.prod(self.shape) and self.count(self.reduced) == 1
        single = one_to_one and not self.guards and all(len(at.terms) < 2 for at in self.target)
        least = Kind.FLOAT if self.reduction == "logsumexp" else Kind.BOOL if single else Kind.INT
        return replace(self, values=tuple(convert(e, max(e.kind, least)) for e in values))

    def kernel(self, arrays: Sequence[tuple[DType, Shape]], real: DType) -> KernelIR:
        """A typed gather as a kernel. `arrays` has the operands' and outputs' types and strides."""
        rank = len(self.extents)

        def access(array: int, subscripts: Sequence[Affine], shape: Shape) -> Access:
            dtype, strides = arrays[array]
            guards = tuple(g.value.position(rank, g.size) for g in self.checks(subscripts, shape))
            return Access(array, dtype, *address(subscripts, strides).position(rank)[:2], guards)

        loads = [access(r.operand, r.subscripts, self.operands[r.operand]) for r in self.reads]
        positions: dict[Position, Expr] = {}

        def leaf(x: Position) -> Expr:
            return positions.setdefault(x, argument(len(loads) + len(positions), x.kind))

        def inside(guards: Iterable[Position], value: Expr, otherwise: Scalar) -> Expr:
            holds = functools.reduce(Expr.__and__, map(leaf, guards), wrap(True))
            return s.where(holds, value, otherwise)

        operands = {}
        for e in arguments_of(self.values):
            source = self.leaves[e.payload]
            if isinstance(source, Affine):
                operands[e] = leaf(source.position(rank))
                continue
            k = self.reads.index(source)
            operands[e] = argument(k, e.kind)
            if source.padding and loads[k].guards:  # The load itself gives 0 outside.
                operands[e] = inside(loads[k].guards, operands[e], source.padding)
        terms = substitute(self.values, operands)
        guards = tuple(guard.value.position(rank, guard.size) for guard in self.guards)
        identities = self.reducer.start([term.kind for term in terms])
        terms = tuple(inside(guards, *pair) for pair in zip(terms, identities, strict=True))
        outputs = range(len(self.operands), len(arrays))
        return KernelIR(
            self.extents,
            tuple(Axis.MAP if v in self.kept else Axis.REDUCE for v in range(rank)),
            real,
            tuple(loads),
            tuple(positions),
            tuple(access(array, self.target, self.shape) for array in outputs),
            reduced(self.reducer, *terms) if self.reduced else terms,
        )

    def checks(self, subscripts: Sequence[Affine], shape: Shape) -> list[Guard]:
        """What must be tested before these subscripts are used on an array of `shape`."""
        guards = (Guard(*pair) for pair in zip(subscripts, shape, strict=True))
        return [guard for guard in guards if not guard.always_holds(self.extents)]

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

    def with_sizes(self, change: Callable[[int], int]) -> Nest:
        """This nest with `change(n)` in place of each extent, size and offset `n`."""

        def moved(subscripts: Iterable[Affine]) -> tuple[Affine, ...]:
            return tuple(Affine(at.terms, change(at.offset)) for at in subscripts)

        leaves = (
            x._replace(subscripts=moved(x.subscripts)) if isinstance(x, Read) else moved([x])[0]
            for x in self.leaves
        )
        return replace(
            self,
            extents=tuple(map(change, self.extents)),
            operands=tuple(tuple(map(change, shape)) for shape in self.operands),
            leaves=tuple(leaves),
            shape=tuple(map(change, self.shape)),
            target=moved(self.target),
            guards=tuple(Guard(moved([g.value])[0], change(g.size)) for g in self.guards),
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

        They have two more operands: the output's gradient, and the ranks that `ranked` finds,
        or for "logsumexp" the output.
        """
        first, count = len(self.leaves), len(self.operands)
        leaves = (*self.leaves, Read(count, self.target), Read(count + 1, self.target), self._rank)
        incoming = argument(first)
        if self.reduction == "logsumexp":
            share = s.exp(self.values[0] - argument(first + 1))
            incoming = s.where(self.values[0] == -math.inf, 0, incoming * share)
        elif self.reduction != "sum":
            winner, rank = argument(first + 1, Kind.INT), argument(first + 2, Kind.INT)
            incoming = s.where(winner == rank, incoming, 0)
        smooth = [e for e in arguments_of(self.values) if e.kind >= Kind.FLOAT]
        found = derivatives.gradients(self.values, [incoming], smooth)
        operands = (*self.operands, self.shape, self.shape)
        guards = (*self.guards, *self.checks(self.target, self.shape))
        summands = []
        for e, value in zip(smooth, found, strict=True):
            if isinstance(leaf := self.leaves[e.payload], Read) and value is not None:
                output, term = (self.operands[leaf.operand], leaf.subscripts), s.to_float(value)
                nest = Nest(self.extents, operands, leaves, (term,), *output, guards=guards)
                summands.append((leaf.operand, nest))
        return summands
