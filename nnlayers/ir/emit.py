"""The emitter: kernels as C or CUDA. A schedule writes the loops, and calls this for the rest.

In the source, axis 2's index is `i2`, load 0 is at `x0` and store 1 at `y1`. The schedule declares
the types `Index` and `Count`, and the pointers `arrays`, `numbers` and `extents`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nnlayers.ir import faults
from nnlayers.ir.expression import Expr, Kind, node, substitute, walk
from nnlayers.ir.kernel import Access, KernelIR, Position, Sweep
from nnlayers.ir.operators import OPERATORS
from nnlayers.ir.reducers import parts_of, start_of
from nnlayers.ir.symbols import of_numbers

C_TYPES = {Kind.BOOL: "bool", Kind.INT: "long long", Kind.FLOAT: "real"}
Names = dict[Expr, str]


class Language(NamedTuple):
    """What differs between C and CUDA."""

    element_type: Callable[[np.dtype[Any]], str]
    #: By the name of a dtype, how a stored element becomes a number, and how a number is stored.
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    #: The format of a launch argument, given its type and its position.
    number: str
    #: The format of the head of a loop over lanes, given their count.
    lanes: str
    #: The format of one part of a reducer's state, given the state's name and the part's number.
    part: str


class Assignment(NamedTuple):
    statement: str  # It has {} in place of the value.
    value: Expr
    #: Whether all lanes share the target, which then changes after them.
    shared: bool = False


def literal(value: float, kind: Kind) -> str:
    if kind is Kind.BOOL:
        return "1" if value else "0"
    if kind is Kind.INT:  # C has no literal for the least integer.
        return f"({value}LL)" if value > -(2**63) else f"({value + 1}LL - 1)"
    if math.isnan(value):
        return "((real)NAN)"
    if math.isinf(value):
        return "((real)INFINITY)" if value > 0 else "(-(real)INFINITY)"
    return f"((real){float(value)!r})"


def _operation(e: Expr, operands: list[str]) -> str:
    if e.op == "convert":
        return f"({C_TYPES[e.kind]}){operands[0]}"
    if e.op == "narrow":
        return f"nl_as_{e.payload.name}({operands[0]})"
    if e.op == "abs" and e.kind is Kind.FLOAT:
        return f"nl_fabs({operands[0]})"  # Compilers do not find this in the general form.
    if e.op in ("maximum", "minimum") and e.kind is Kind.FLOAT:
        return f"nl_{e.op}({operands[0]}, {operands[1]})"
    code = [faults.code(e.payload)] if e.op == "checked" else []
    return OPERATORS[e.op].c.format(*operands, *code)


def number_words(numbers: Iterable[Expr], real: np.dtype[Any]) -> list[int]:
    """Launch arguments as 64-bit words, from which `Language.number` reads them back."""
    return [_word(e.payload, real if e.kind is Kind.FLOAT else np.int64) for e in numbers]


@of_numbers
def _word(value: float, dtype: Any) -> int:
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


class Writer:
    """Lines of source, indented by their blocks."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._variables = itertools.count()

    def line(self, *texts: str) -> None:
        self.lines += ("  " * self._depth + text for text in texts)

    @contextmanager
    def block(self, head: str = "", end: str = "") -> Iterator[None]:
        self.line(*f"{head} {{".lstrip().split("\n"))
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + end)

    def compute(self, roots: Iterable[Expr], leaves: Names, known: Names) -> None:
        """Declare what `roots` need and `known` lacks, and add its names there."""
        for e in walk(roots, stop=lambda e: e in known or e in leaves):
            if e.op == "constant":
                known[e] = literal(e.payload, e.kind)
            elif e not in known:
                text = leaves.get(e) or _operation(e, [known[arg] for arg in e.args])
                known[e] = f"v{next(self._variables)}"
                self.line(f"const {C_TYPES[e.kind]} {known[e]} = {text};")

    def assign(self, assignments: Sequence[Assignment], leaves: Names, known: Names) -> None:
        """Every value is computed before any target changes."""
        known = dict(known)
        self.compute((a.value for a in assignments), leaves, known)
        self.line(*(a.statement.format(known[a.value]) for a in assignments))


class Emitter(Writer):
    """Writes `kernel`. With `by_columns`, each lane has a state of its own but shares its count."""

    def __init__(self, kernel: KernelIR, language: Language, by_columns: bool = False) -> None:
        super().__init__()
        self.kernel, self.language, self.by_columns = kernel, language, by_columns
        self.indices = [f"i{axis}" for axis in range(len(kernel.shape))]
        #: The names that hold everywhere in the kernel.
        self.known: Names = {}

    def declare_numbers(self, passed: Sequence[Expr] = ()) -> None:
        """Declare the launch arguments. Half of a split may be `passed` the whole's numbers."""
        kernel, numbers = self.kernel, passed or self.kernel.numbers
        words = {e: self.language.number.format(C_TYPES[e.kind], i) for i, e in enumerate(numbers)}
        self.compute(kernel.numbers, words, self.known)
        self.line(*(f"const Index e{a} = extents[{i}];" for i, a in enumerate(kernel.launch_axes)))

    def declare_arrays(self, qualifier: str = "") -> None:
        """Declare the operands' pointers. In a split reduction, `part` must be declared first."""
        for letter, accesses in (("x", self.kernel.loads), ("y", self.kernel.stores)):
            for k, access in enumerate(accesses):
                element = self.language.element_type(access.dtype)
                pointer = f"const {element} *" if letter == "x" else f"{element} *"
                shift = _sum([(access.offset, ""), (access.part_stride, "(long long)part")])
                start = f"({pointer})arrays[{access.array}]" + f" + {shift}" * (shift != "0")
                self.line(f"{pointer}{qualifier}{letter}{k} = {start};")

    def count(self, axes: Iterable[int], sides: Mapping[int, int] = {}) -> str:
        """How many points lie along `axes`, or how many tiles with the given `sides`."""
        fixed, factors = 1, []
        for axis in axes:
            side = sides.get(axis, 1)
            if axis in self.kernel.launch_axes:
                factors.append(f"e{axis}" if side == 1 else f"((e{axis} + {side - 1}) / {side})")
            else:
                fixed *= -(-self.kernel.shape[axis] // side)
        text = " * ".join(factors + [str(fixed)] * (fixed > 1 or not factors))
        return f"({text})" if " * " in text else text

    def unravel(self, flat: str, axes: Sequence[int], sides: Mapping[int, int] = {}) -> None:
        """Declare the indices of the first point of tile number `flat`. The last runs fastest."""
        for position, axis in enumerate(axes):
            inner = self.count(axes[position + 1 :], sides)
            text = flat if inner == "1" else f"{flat} / {inner}"
            text += f" % {self.count([axis], sides)}" if position else ""
            text += f" * {sides[axis]}" if sides.get(axis, 1) > 1 else ""
            self.line(f"const Index i{axis} = {text};")

    def index(self, strides: Sequence[int], offset: int = 0) -> str:
        return _sum([*zip(strides, self.indices, strict=True), (offset, "")])

    def position(self, position: Position) -> str:
        text = self.index(position.strides, position.offset)
        return text if position.limit is None else f"((Count)({text}) < {position.limit})"

    def read(self, element: str, access: Access, kind: Kind) -> str:
        value = self.language.reads.get(access.dtype.name, "{}").format(element)
        return f"({C_TYPES[kind]}){value}"

    def storing(self, k: int, offset: int = 0) -> Assignment:
        store = self.kernel.stores[k]
        value = self.language.writes.get(store.dtype.name, "{}")
        target = f"y{k}[{self.index(store.strides, offset)}]"
        return Assignment(f"{target} = {value};", self.kernel.results[k])

    def operands(self) -> Names:
        """The text of each load and position at the present indices."""
        names = {}
        for e in self.kernel.arguments:
            x = self.kernel.operand(e)
            if isinstance(x, Position):
                names[e] = self.position(x)
            else:
                names[e] = self.read(f"x{e.payload}[{self.index(x.strides)}]", x, e.kind)
        return names

    def state(self, reduction: Expr, cell: str = "") -> str:
        """The name of the variable that holds a reduction's state."""
        return f"s{[*map(id, self.kernel.reductions)].index(id(reduction))}{cell}"

    def is_shared(self, part: Expr) -> bool:
        """Whether `part` is a count of terms, which all lanes have in common."""
        return self.by_columns and part.payload == 0 and part.args[0].payload.counts

    def parts(self, reduction: Expr, lane: str, state: str | None = None) -> Names:
        """The text of each part of a reduction's state."""
        name = self.state(reduction) if state is None else state
        return {
            part: f"{self.language.part.format(name, i)}[{0 if self.is_shared(part) else lane}]"
            for i, part in enumerate(parts_of(reduction))
        }

    def setting(self, parts: Names, values: Sequence[Expr]) -> list[Assignment]:
        return [
            Assignment(f"{target} = {{}};", value, self.is_shared(part))
            for (part, target), value in zip(parts.items(), values, strict=True)
        ]

    def reset(self, reduction: Expr, lanes: int, state: str | None = None) -> None:
        parts = self.parts(reduction, "lane", state)
        self.across(lanes, self.setting(parts, start_of(reduction)), {}, ())

    def merge(self, reduction: Expr, lanes: int, own: Names, other: Names) -> None:
        """Merge the state whose parts are `other` into `own`."""
        others = {node("other", (), part.kind, part.payload): t for part, t in other.items()}
        merged = reduction.payload.merge(tuple(own), tuple(others))
        pairs = zip(own, others, strict=True)
        moving = [e for pair in pairs if not self.is_shared(pair[0]) for e in pair]
        self.across(lanes, self.setting(own, merged), own | others, moving)

    def step(
        self, sweep: Sweep, lane: str, storing: Callable[[int], Assignment]
    ) -> list[Assignment]:
        """What a sweep does at one point. A scan stores its new state."""
        updates: list[Assignment] = []
        new: dict[Expr, Expr] = {}
        for e in sweep.reductions:
            parts = self.parts(e, lane)
            state = e.payload.add(tuple(parts), e.args)
            updates += self.setting(parts, state)
            new.update(zip(parts, state, strict=True))
        stores = list(map(storing, sweep.stores))
        if self.kernel.is_scan:
            stores = [a._replace(value=substitute([a.value], new)[0]) for a in stores]
        return updates + stores

    def hoist(
        self, assignments: Sequence[Assignment], leaves: Names, moving: Collection[Expr]
    ) -> Names:
        """Compute all that does not depend on the `moving` leaves, and return its names."""
        known, varying = dict(self.known), set(moving)
        nodes = walk((a.value for a in assignments), stop=leaves.__contains__)
        for e in nodes:
            if e not in leaves and not varying.isdisjoint(e.args):
                varying.add(e)
        self.compute((e for e in nodes if e not in varying), leaves, known)
        return known

    def across(
        self,
        lanes: int | str,
        assignments: Sequence[Assignment],
        leaves: Names,
        moving: Collection[Expr],
        first: Sequence[str] = (),
    ) -> None:
        """Do `assignments` in each of `lanes`, after the lines `first`."""
        known = self.hoist(assignments, leaves, moving)
        with self.block(self.language.lanes.format(lanes)):
            self.line(*first)
            self.assign([a for a in assignments if not a.shared], leaves, known)
        self.assign([a for a in assignments if a.shared], leaves, known)

    def moving(self, axis: int, updated: Sequence[Expr] = ()) -> list[Expr]:
        """The leaves that differ between lanes along `axis`, while `updated` take in terms."""
        kernel = self.kernel
        reductions = kernel.reductions if self.by_columns else updated
        operands = [e for e in kernel.arguments if kernel.operand(e).strides[axis]]
        return operands + [p for e in reductions for p in parts_of(e) if not self.is_shared(p)]

    def states(self, lane: str) -> Names:
        return {p: text for e in self.kernel.reductions for p, text in self.parts(e, lane).items()}


def _sum(terms: Iterable[tuple[int, str]]) -> str:
    """The text of a sum of integer multiples. A term with no name is a constant."""
    text = ""
    for factor, name in terms:
        if factor:
            size = abs(factor)
            term = str(size) if not name else name if size == 1 else f"{name} * {size}"
            minus, plus = (" - ", " + ") if text else ("-", "")
            text += (minus if factor < 0 else plus) + term
    return text or "0"
