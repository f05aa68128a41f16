"""Turns a statement into a Nest, once the shapes of its arrays are known."""

from __future__ import annotations

import math
from collections.abc import Mapping

from nnlayers.ir.affine import Affine
from nnlayers.ir.expression import Expr, FormulaError, Kind, argument, constant, substitute, walk
from nnlayers.ir.nest import Nest, Read, Shape
from nnlayers.ir.printing import show
from nnlayers.notation.bounds import whole_axes
from nnlayers.notation.statement import Bound, Program, Statement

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
        bounds: Mapping[Expr, Bound],
        shapes: Mapping[str, Shape],
        settings: Mapping[str, float],
    ) -> None:
        self._program, self._statement = program, statement
        self._shapes, self._settings = shapes, settings
        self._adds = statement.accumulates and statement.array in shapes
        self._check_whole_axes()
        self._ranges = {i: self._range(i, bound) for i, bound in bounds.items()}
        self._extents = tuple(r.stop - r.start for r in self._ranges.values())
        self.operands: list[str] = []
        self.nest = self._nest()
        if max(math.prod(self._extents), math.prod(self.nest.shape)) > MAX_POINTS:
            raise FormulaError(f"{show(statement.target)} takes more than 2**48 steps or elements")

    def _number(self, value: Expr) -> int:
        return int(self._with_sizes(value).payload)

    def _with_sizes(self, value: Expr) -> Expr:
        known = {}
        for e in walk([value]):
            if e.op == "size":
                known[e] = constant(self._shapes[e.payload[0]][e.payload[1]])
            elif e.op == "setting":
                known[e] = constant(self._settings[e.payload])
        return substitute([value], known)[0]

    def _check_whole_axes(self) -> None:
        elements = [*self._statement.reads, *([self._statement.target] if self._adds else [])]
        for i, (first, *others) in whole_axes(elements).items():
            for other in others:
                if i not in self._program.stated and self._number(other) != self._number(first):
                    raise FormulaError(
                        f"the index {i.payload} runs over {show(first)}, which is "
                        f"{self._number(first)}, and {show(other)}, which is "
                        f'{self._number(other)}: make them equal, or state bounds={{"{i.payload}": '
                        f"{min(self._number(first), self._number(other))}}}"
                    )

    def _range(self, i: Expr, bound: Bound) -> range:
        start, stop = map(self._number, bound)
        if i in self._program.stated:
            for e in walk(bound):
                if e.op == "floordiv" and self._number(e.args[1]) == 0:
                    raise FormulaError(f"a bound of {i.payload} divides by zero: {show(e)}")
            if stop < start:
                raise FormulaError(f"the bounds of {i.payload} run backwards: {start} to {stop}")
            return range(start, stop)
        # Where nothing fits, one step is kept, so that the read which does not fit is reported.
        empty = any(0 in shape for shape in self._shapes.values())
        return range(max(stop, 0 if empty else 1))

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

    def _check_inside(self, e: Expr, subscripts: tuple[Affine, ...], shape: Shape) -> None:
        if 0 in self._extents:
            return
        for axis, (subscript, n) in enumerate(zip(subscripts, shape, strict=True)):
            low, high = subscript.span(self._extents)
            if low >= 0 and high < n:
                continue
            names, ranges = [i.payload for i in self._ranges], list(self._ranges.values())
            ends = {v: -1 if (c > 0) == (low >= 0) else 0 for v, c in subscript.terms}
            at = [f"{names[v]} = {ranges[v][end]}" for v, end in ends.items()]
            writes = e is self._statement.target
            raise FormulaError(
                f"{show(e)} {'writes' if writes else 'reads'} position {low if low < 0 else high} "
                f"of axis {axis}{' at ' if at else ''}{', '.join(at)}, but {e.payload} has shape "
                f"{shape}: change the subscript or the bounds"
                + ("" if writes else ", or give a value for outside, such as padding=0")
            )

    def _operand(self, name: str) -> int:
        if name not in self.operands:
            self.operands.append(name)
        return self.operands.index(name)

    def _nest(self) -> Nest:
        statement = self._statement
        leaves: list[Read | Affine] = []
        replacements: dict[Expr, Expr] = {}
        for e in walk([statement.value], stop=lambda e: e.op == "element"):
            if e.op == "number":
                replacements[e] = constant(e.payload)
            elif e.op == "size" or (e.op == "setting" and e.kind is Kind.INT):
                replacements[e] = self._with_sizes(e)
            elif e.op == "element" and 0 in self._shapes[e.payload]:
                replacements[e] = constant(self._read(e).padding)
            elif e.op in ("index", "setting", "element"):
                replacements[e] = argument(len(leaves), e.kind)
                leaves.append(self._affine(e) if e.op == "index" else self._read(e))

        target = tuple(map(self._affine, statement.target.args))
        shape = self._shapes[statement.array] if self._adds else tuple(map(self._reach, target))
        self._check_inside(statement.target, target, shape)
        operands = tuple(self._shapes.get(name, ()) for name in self.operands)
        values = substitute([statement.value], replacements)
        return Nest(
            self._extents, operands, tuple(leaves), values, shape, target, statement.reduction
        )

    def _reach(self, subscript: Affine) -> int:
        empty = any(self._extents[v] == 0 for v in subscript.variables)
        return 0 if empty else max(subscript.span(self._extents)[1] + 1, 0)

    def _read(self, e: Expr) -> Read:
        subscripts = tuple(map(self._affine, e.args))
        if e.payload not in self._program.padding:
            self._check_inside(e, subscripts, self._shapes.get(e.payload, ()))
        return Read(self._operand(e.payload), subscripts, self._program.padding.get(e.payload, 0))
