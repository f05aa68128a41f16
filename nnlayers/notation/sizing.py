"""Turns a statement into a Nest, once the shapes of its arrays are known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from nnlayers.ir.affine import Affine
from nnlayers.ir.expression import Expr, FormulaError, Kind, argument, constant, substitute, walk
from nnlayers.ir.nest import Nest, Read, Shape
from nnlayers.ir.printing import show
from nnlayers.ir.spans import span
from nnlayers.ir.symbols import as_int, most
from nnlayers.notation.bounds import whole_axes
from nnlayers.notation.recurrences import find_time
from nnlayers.notation.statement import Bound, Bounds, Program, Statement, nodes

#: The most points in one statement, and the greatest subscript.
MAX_POINTS = 2**48


class Sizing:
    """One statement of `program`, for arrays of `shapes`. `nest` reads the arrays in `operands`.

    A setting that is part of the value is read as an array of no axes, so it is not compiled in.
    """

    def __init__(
        self,
        program: Program,
        statement: Statement,
        bounds: Bounds,
        shapes: Mapping[str, Shape],
        settings: Mapping[str, float],
    ) -> None:
        self._program, self.statement, self.bounds = program, statement, bounds
        self._shapes, self._settings = shapes, settings
        self._adds = statement.accumulates and statement.array in shapes
        self._ranges = {i: self._range(i, bound) for i, bound in bounds.items()}
        self._extents = tuple(r.stop - r.start for r in self._ranges.values())
        #: The shape of the result.
        self.shape = shapes[statement.array] if self._adds else self._new_shape()
        self._check_whole_axes()
        self.operands: list[str] = []
        if most(math.prod(self._extents), math.prod(self.shape)) > MAX_POINTS:
            raise FormulaError(f"{show(statement.target)} takes more than 2**48 steps or elements")

    def padding(self, name: str) -> float | None:
        """What a read outside that array gives."""
        return self._program.padding.get(name)

    def _shape_of(self, name: str) -> Shape:
        return self.shape if name == self.statement.array else self._shapes.get(name, ())

    def _new_shape(self) -> Shape:
        target = self.statement.target
        sizes = zip(target.args, self.statement.shape or [None] * len(target.args), strict=True)
        self._check_divisors(f"a size of {target.payload}", self.statement.shape or ())
        shape = tuple(self._reach(at) if n is None else self._number(n) for at, n in sizes)
        if any(n < 0 for n in shape):
            raise FormulaError(f"shapes gives {target.payload} a negative size: {shape}")
        return shape

    def time(self) -> tuple[int, bool]:
        """A recurrence's axis of time, and whether it runs backwards."""
        statement = self.statement
        axis, reverse = find_time(statement, lambda gap: self._affine(gap).span(self._extents))
        at = statement.target.args[axis]
        low, high = self._affine(at).span(self._extents)
        first, written = (self.shape[axis] - 1, high) if reverse else (0, low)
        if written != first and not self._adds:
            raise FormulaError(
                f"{show(statement.own_reads[0])} has no start value, since "
                f"{show(statement.target)} leaves out position {first} of axis {axis}: write that "
                "position here, or write it in an earlier statement and use += here"
            )
        return axis, reverse

    def _number(self, value: Expr) -> int:
        return as_int(self._with_sizes(value).payload)

    def _with_sizes(self, value: Expr) -> Expr:
        known = {}
        for e in walk([value]):
            if e.op == "size":
                known[e] = constant(self._shapes[e.payload[0]][e.payload[1]])
            elif e.op == "setting":
                known[e] = constant(self._settings[e.payload])
        return substitute([value], known)[0]

    def _check_whole_axes(self) -> None:
        elements = [*self.statement.bounding_reads, *[self.statement.target] * self._adds]
        for i, sizes in whole_axes(elements).items():
            first, *others = (self._shape_of(e.payload[0])[e.payload[1]] for e in sizes)
            for other, size in zip(others, sizes[1:], strict=True):
                if i not in self._program.stated and other != first:
                    raise FormulaError(
                        f"the index {i.payload} runs over {show(sizes[0])}, which is {first}, and "
                        f"{show(size)}, which is {other}: make them equal, or state "
                        f'bounds={{"{i.payload}": {min(first, other)}}}'
                    )

    def _check_divisors(self, what: str, sizes: Iterable[Expr | None]) -> None:
        for e in nodes("floordiv", (size for size in sizes if size is not None)):
            if self._number(e.args[1]) == 0:
                raise FormulaError(f"{what} divides by zero: {show(e)}")

    def _range(self, i: Expr, bound: Bound) -> range:
        start, stop = map(self._number, bound)
        if i in self._program.stated:
            self._check_divisors(f"a bound of {i.payload}", bound)
            if stop < start:
                raise FormulaError(f"the bounds of {i.payload} run backwards: {start} to {stop}")
            return span(start, stop)
        # Where nothing fits, one step is kept, so that the read which does not fit is reported.
        empty = any(0 in shape for shape in self._shapes.values())
        # After its start, a recurrence over a sequence of length 1 has no step to take.
        steps = (
            st.own_reads for st, _ in self._program.statements if st.array == self.statement.array
        )
        may_be_empty = empty or (self._adds and stop == 0 and any(steps))
        return span(start, max(stop, 0 if may_be_empty else 1))

    def _affine(self, subscript: Expr) -> Affine:
        subscript = self._with_sizes(subscript)
        variables = {i: Affine(((v, 1),), r.start) for v, (i, r) in enumerate(self._ranges.items())}
        forms: dict[Expr, Affine] = {}
        for e in walk([subscript]):
            args = [forms[arg] for arg in e.args]
            if e.op == "index":
                forms[e] = variables[e]
            elif e.op == "constant":
                forms[e] = Affine((), e.payload)
            elif e.op == "mul":
                a, b = args
                forms[e] = a * b.offset if a.terms else b * a.offset
            elif e.op == "neg":
                forms[e] = args[0] * -1
            else:
                forms[e] = args[0] + args[1] if e.op == "add" else args[0] - args[1]
        form = forms[subscript]
        if abs(form.offset) + sum(abs(c) * self._extents[v] for v, c in form.terms) > MAX_POINTS:
            raise FormulaError(f"the subscript {show(subscript)} passes 2**48")
        return form

    def check_inside(self, e: Expr, axes: Iterable[int]) -> None:
        """Raise if an element's affine subscripts on these axes can fall outside its array."""
        shape, writes = self._shape_of(e.payload), e is self.statement.target
        if 0 in self._extents or not (writes or self.padding(e.payload) is None):
            return
        for axis in axes:
            subscript = self._affine(e.args[axis])
            low, high = subscript.span(self._extents)
            if low >= 0 and high < shape[axis]:
                continue
            names, ranges = [i.payload for i in self._ranges], list(self._ranges.values())
            ends = {v: -1 if (c > 0) == (low >= 0) else 0 for v, c in subscript.terms}
            at = [f"{names[v]} = {ranges[v][end]}" for v, end in ends.items()]
            raise FormulaError(
                f"{show(e)} {'writes' if writes else 'reads'} position {low if low < 0 else high} "
                f"of axis {axis}{' at ' if at else ''}{', '.join(at)}, but {e.payload} has shape "
                f"{shape}: change the subscript or the bounds"
                + (", or state its shape in shapes" if e.payload == self.statement.array else "")
                + ("" if writes else ", or give a value for outside, such as padding=0")
            )

    def _operand(self, name: str) -> int:
        if name not in self.operands:
            self.operands.append(name)
        return self.operands.index(name)

    def nest(self) -> Nest:
        """The statement, which has no loaded subscripts."""
        statement, shape = self.statement, self.shape
        leaves: list[Read | Affine] = []
        replacements: dict[Expr, Expr] = {}
        for e in walk([statement.value], stop=lambda e: e.op == "element"):
            if e.op == "number":
                replacements[e] = constant(e.payload)
            elif e.op == "size" or (e.op == "setting" and e.kind is Kind.INT):
                replacements[e] = self._with_sizes(e)
            elif e.op == "element" and 0 in self._shape_of(e.payload):
                replacements[e] = constant(self._read(e).padding)
            elif e.op in ("index", "setting", "element"):
                replacements[e] = argument(len(leaves), e.kind)
                leaves.append(self._affine(e) if e.op == "index" else self._read(e))

        target = tuple(map(self._affine, statement.target.args))
        self.check_inside(statement.target, range(len(shape)))
        operands = tuple(map(self._shape_of, self.operands))
        values = substitute([statement.value], replacements)
        return Nest(
            self._extents, operands, tuple(leaves), values, shape, target, statement.reduction
        )

    def _reach(self, at: Expr) -> int:
        subscript = self._affine(at)
        empty = any(self._extents[v] == 0 for v in subscript.variables)
        return 0 if empty else max(subscript.span(self._extents)[1] + 1, 0)

    def _read(self, e: Expr) -> Read:
        self.check_inside(e, range(len(e.args)))
        subscripts = tuple(map(self._affine, e.args))
        return Read(self._operand(e.payload), subscripts, self.padding(e.payload) or 0)
