"""One tile of a gather as unrolled statements that are both C and CUDA.

The loops around them are each backend's own. They declare the type `offset`, the operands `x0`,
`x1`, ..., the outputs `y0` and `y1`, and variable 3's value at the tile's corner as `i3`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr, Kind, argument, arguments_of, constant, substitute
from nnlayers.kernels.nests.affine import Affine, Guard, address
from nnlayers.kernels.nests.nest import Nest, Read
from nnlayers.kernels.render import C_TYPES, literal, statements

Point = tuple[int, ...]


def condition(guards: Iterable[Guard]) -> str:
    return " & ".join(f"((unsigned_offset)({g.value.text()}) < {g.size})" for g in guards)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def braced(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


class Body:
    """`strides` has those of each operand, and then the outputs'.

    Each cell of the tile, one for each of its output elements, has an accumulator for each value.
    """

    def __init__(self, nest: Nest, tile: Sequence[int], strides: Sequence[Sequence[int]]) -> None:
        self.nest, self.tile, self._strides = nest, tile, strides
        self.cells = list(self._points(nest.kept))
        self.types = [C_TYPES[value.kind] for value in nest.values]
        self.identities = list(map(literal, nest.identities, (e.kind for e in nest.values)))

    def _points(self, variables: Collection[int]) -> Iterator[Point]:
        sides = (range(side if v in variables else 1) for v, side in enumerate(self.tile))
        return itertools.product(*sides)

    def accumulators(self, cell: int, suffix: str = "") -> list[str]:
        return [f"{name}{cell}{suffix}" for name in ("total", "rank")[: len(self.types)]]

    def offset_types(self, least_reach: int = 0) -> list[str]:
        """The typedefs of `offset`: 32 bits if every index and address fits."""
        nest = self.nest
        forms = [guard.value for guard in nest.guards]
        forms += [*nest.target, address(nest.target, self._strides[-1])]
        for leaf in nest.leaves:
            if isinstance(leaf, Read):
                forms += [*leaf.subscripts, address(leaf.subscripts, self._strides[leaf.operand])]
            else:
                forms.append(leaf)
        reaches = (abs(f.offset) + sum(abs(c) * nest.extents[v] for v, c in f.terms) for f in forms)
        reach = max(least_reach, nest.count(nest.reduced), *reaches, *(g.size for g in nest.guards))
        name = "int" if reach < 2**30 else "long long"
        return [f"typedef {name} offset;", f"typedef unsigned {name} unsigned_offset;"]

    def step(
        self,
        load: Callable[[int, str], str],
        suffix: str = "",
        tested: Collection[Guard] = (),
    ) -> list[str]:
        """Reduce one tile's terms into the accumulators, whose names end in `suffix`.

        `load` converts an element of an operand. The guards in `tested` are known to hold.
        """
        nest, scope = self.nest, _Scope()
        guards = [guard for guard in nest.guards if guard not in tested]
        leaves = arguments_of(nest.values)
        assignments: dict[str, Expr] = {}
        for cell, corner in enumerate(self.cells):
            names = self.accumulators(cell, suffix)
            totals = tuple(map(scope.name, names, (e.kind for e in nest.values)))
            for step in self._points(nest.reduced):
                point = [a + b for a, b in zip(corner, step, strict=True)]
                loaded = {e: self._leaf(e, point, scope, load, tested) for e in leaves}
                merged = nest.merge(totals, substitute(nest.values, loaded))
                holds = constant(True)
                if guards:
                    holds = scope.declare(condition(_shifted(guards, point)), Kind.BOOL)
                totals = tuple(s.where(holds, *pair) for pair in zip(merged, totals, strict=True))
            assignments.update(zip(names, totals, strict=True))
        return scope.assign(assignments)

    def _leaf(
        self,
        e: Expr,
        point: Sequence[int],
        scope: _Scope,
        load: Callable[[int, str], str],
        tested: Collection[Guard],
    ) -> Expr:
        leaf = self.nest.leaves[e.payload]
        if isinstance(leaf, Affine):
            return scope.declare(leaf.shifted(point).text(), Kind.INT)
        at = address(leaf.subscripts, self._strides[leaf.operand])
        # A shared base and constant offsets, which cost no instructions.
        base = scope.declare_offset(Affine(at.terms).text())
        text = load(leaf.operand, f"(x{leaf.operand} + {base})[{at.at(point)}]")
        needed = self.nest.checks(leaf.subscripts, self.nest.operands[leaf.operand])
        if checks := [guard for guard in needed if guard not in tested]:
            inside = scope.names[scope.declare(condition(_shifted(checks, point)), Kind.BOOL)]
            text = f"{inside} ? {text} : {literal(leaf.padding, e.kind)}"
        return scope.declare(text, e.kind)

    def merge(self, totals: Sequence[str], others: Sequence[str]) -> list[str]:
        """Reduce the partial result `others` into `totals`."""
        scope, kinds = _Scope(), [value.kind for value in self.nest.values]
        a, b = list(map(scope.name, totals, kinds)), list(map(scope.declare, others, kinds))
        return scope.assign(dict(zip(totals, self.nest.merge(a, b), strict=True)))

    def stores(self, store: Callable[[int, str], str], suffix: str = "") -> list[str]:
        """Write the accumulators out. `store` converts a value for an output."""
        at = address(self.nest.target, self._strides[-1])
        checks = self.nest.checks(self.nest.target, self.nest.shape)
        lines = []
        for cell, corner in enumerate(self.cells):
            test = f"if ({condition(_shifted(checks, corner))}) " if checks else ""
            for k, name in enumerate(self.accumulators(cell, suffix)):
                lines.append(f"{test}y{k}[{at.shifted(corner).text()}] = {store(k, name)};")
        return lines

    def unravel(self, counter: str, variables: Sequence[int], sides: Sequence[int]) -> list[str]:
        """Declare `variables` as the corner of tile number `counter`. The last runs fastest."""
        lines, below = [], 1
        for v in reversed(variables):
            passes = -(-self.nest.extents[v] // sides[v])
            text = counter if below == 1 else f"{counter} / {below}"
            text += "" if v == variables[0] else f" % {passes}"
            text += "" if sides[v] == 1 else f" * {sides[v]}"
            lines.append(f"const offset i{v} = {text if passes > 1 else 0};")
            below *= passes
        return lines[::-1]


def _shifted(guards: Iterable[Guard], point: Sequence[int]) -> list[Guard]:
    return [Guard(guard.value.shifted(point), guard.size) for guard in guards]


class _Scope:
    """Declarations, each made once, and the leaves that stand for them."""

    def __init__(self) -> None:
        self.names: dict[Expr, str] = {}
        self._lines: list[str] = []
        self._declared: dict[tuple[str, Kind], Expr] = {}
        self._offsets: dict[str, str] = {}

    def name(self, text: str, kind: Kind) -> Expr:
        leaf = argument(len(self.names), kind)
        self.names[leaf] = text
        return leaf

    def declare(self, text: str, kind: Kind) -> Expr:
        if (text, kind) not in self._declared:
            name = f"a{len(self._declared)}"
            self._lines.append(f"const {C_TYPES[kind]} {name} = {text};")
            self._declared[text, kind] = self.name(name, kind)
        return self._declared[text, kind]

    def declare_offset(self, text: str) -> str:
        if text not in self._offsets:
            self._offsets[text] = f"at{len(self._offsets)}"
            self._lines.append(f"const offset {self._offsets[text]} = {text};")
        return self._offsets[text]

    def assign(self, values: dict[str, Expr]) -> list[str]:
        computed = statements(list(values.values()), self.names)
        stored = [f"{name} = {self.names[value]};" for name, value in values.items()]
        return [*self._lines, *computed, *stored]
