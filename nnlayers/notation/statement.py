"""Statements in index notation, whose sizes are still symbols.

They are expression trees with four more kinds of node, each of which carries a name: an `index`,
a `setting`, the `size` of an array's axis, and an `element`, whose operands are its subscripts.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnlayers.ir.expression import (
    Expr,
    FormulaError,
    Kind,
    Scalar,
    constant,
    node,
    substitute,
    walk,
    wrap,
)
from nnlayers.ir.printing import show

MAX_INDICES = 16
MAX_AXES = 8
MAX_READS = 64


def index(name: str) -> Expr:
    return node("index", (), Kind.INT, name)


def setting(name: str, default: float) -> Expr:
    return node("setting", (), Kind.FLOAT if isinstance(default, float) else Kind.INT, name)


def size(array: str, axis: int) -> Expr:
    return node("size", (), Kind.INT, (array, axis))


def element(array: str, subscripts: Iterable[Scalar]) -> Expr:
    found = node("element", tuple(map(wrap, subscripts)), Kind.ANY, array)
    if len(found.args) > MAX_AXES:
        raise FormulaError(f"{array} has more than {MAX_AXES} subscripts: reshape it first")
    for subscript in found.args:
        if not (is_loaded(subscript) or _is_affine(subscript)):
            raise FormulaError(
                f"the subscript {show(subscript)} of {array} is not affine: write a sum of "
                "indices with whole factors, such as 2 * r + p - 1, or an element of an array"
            )
    return found


def is_loaded(subscript: Expr) -> bool:
    """Whether a subscript depends on the elements of an array."""
    return subscript.op != "index" and bool(nodes("element", [subscript]))


def _is_affine(subscript: Expr) -> bool:
    varying: set[Expr] = set()
    for e in walk([subscript]):
        moving = sum(arg in varying for arg in e.args)
        allowed = {"add": 2, "sub": 2, "neg": 1, "mul": 1}.get(e.op, 0)
        if e.kind is not Kind.INT or moving > allowed:
            return False
        if moving or e.op == "index":
            varying.add(e)
    return True


def nodes(op: str, roots: Iterable[Expr]) -> list[Expr]:
    """The nodes of one kind, from left to right."""
    return [e for e in walk(roots) if e.op == op]


def coefficient(subscript: Expr, variable: Expr) -> Expr:
    at_one, at_zero = (substitute([subscript], {variable: constant(n)})[0] for n in (1, 0))
    return tidy(at_one - at_zero)


def tidy(value: Expr) -> Expr:
    """An integer expression with its like terms collected."""
    one = constant(1)
    sums: dict[Expr, dict[Expr, int]] = {}
    for e in walk([value]):
        factors = [arg for arg in e.args if arg.op == "constant"]
        if e.op == "constant":
            sums[e] = {one: e.payload}
        elif e.op in ("add", "sub", "neg"):
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[e.op]
            sums[e] = {}
            for arg, sign in zip(e.args, signs, strict=True):
                for term, count in sums[arg].items():
                    sums[e][term] = sums[e].get(term, 0) + sign * count
        elif e.op == "mul" and factors:
            other = e.args[e.args[0] is factors[0]]
            sums[e] = {term: count * factors[0].payload for term, count in sums[other].items()}
        else:
            sums[e] = {e: 1}
    total = constant(0)
    terms = [(term, count) for term, count in sums[value].items() if count]
    for term, count in sorted(terms, key=lambda pair: (pair[0] is one, pair[1] < 0)):
        total = total + count * term if count > 0 else total - -count * term
    return total


class Bound(NamedTuple):
    """An index runs from `start` up to, but not including, `stop`."""

    start: Expr
    stop: Expr


Bounds = Mapping[Expr, Bound]


@dataclass(frozen=True, eq=False)
class Statement:
    """`value`, reduced into the element `target`.

    If `accumulates`, that is on top of what earlier statements put in the same array.
    """

    target: Expr
    value: Expr
    reduction: str
    accumulates: bool
    #: The different elements that it reads, in subscripts too, in the order of the text.
    reads: tuple[Expr, ...]
    #: The stated sizes of a new array. An axis without one ends after its last subscript.
    shape: tuple[Expr | None, ...] | None = None

    def __post_init__(self) -> None:
        if len(self.indices) > MAX_INDICES or len(self.reads) > MAX_READS:
            raise FormulaError(
                f"the statement for {show(self.target)} has more than {MAX_INDICES} indices or "
                f"{MAX_READS} different reads: split it"
            )

    @property
    def array(self) -> str:
        return str(self.target.payload)

    @property
    def arrays(self) -> set[str]:
        """The names of those that it reads."""
        return {e.payload for e in self.reads}

    @property
    def own_reads(self) -> list[Expr]:
        """A recurrence's reads of its own result."""
        return [e for e in self.reads if e.payload == self.array]

    @property
    def bounding_reads(self) -> list[Expr]:
        """Its reads. A recurrence's own say nothing of the indices on the left, so those are 0."""
        written = set(nodes("index", [self.target]))

        def masked(e: Expr) -> Expr:
            at = (x if written.isdisjoint(nodes("index", [x])) else 0 for x in e.args)
            return element(e.payload, at)

        return [masked(e) if e.payload == self.array else e for e in self.reads]

    @property
    def scatters(self) -> bool:
        return any(map(is_loaded, self.target.args))

    @property
    def reduces(self) -> bool:
        """Whether it has an index that is not on the left side, or only in a loaded subscript."""
        affine = [subscript for subscript in self.target.args if not is_loaded(subscript)]
        return len(nodes("index", affine)) < len(self.indices)

    @property
    def indices(self) -> list[Expr]:
        """From the outermost loop to the innermost."""
        return nodes("index", [self.target, *self.reads, self.value])


@dataclass(frozen=True, eq=False)
class Program:
    """Statements in order, each with the bounds of its indices."""

    statements: Sequence[tuple[Statement, Bounds]]
    #: Each input's name and number of axes.
    inputs: Mapping[str, int]
    outputs: Sequence[str]
    padding: Mapping[str, float]
    settings: Mapping[str, float]
    #: The indices whose bounds were given, not inferred.
    stated: frozenset[Expr]

    def _identity(self) -> tuple[object, ...]:
        statements = tuple(
            (st.target, st.value, st.reduction, st.accumulates, st.reads, st.shape, *bounds.items())
            for st, bounds in self.statements
        )
        names = (self.inputs, self.outputs, sorted(i.payload for i in self.stated))
        return (statements, *map(tuple, names), *self.padding.items())
