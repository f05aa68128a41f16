"""Index notation as text: `y[n, r] += x[n, r + p] * w[p]`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping

from nnlayers.ir.expression import Expr, FormulaError, Kind, constant
from nnlayers.ir.limits import bounded_growth
from nnlayers.notation.parser import CONSTANTS, Functions, Parser
from nnlayers.notation.statement import Statement, element, index, setting, size

# Python has no max=, min= or logsumexp=, so operators that are never useful here stand in for them.
_EXTREME = re.compile(r"(?<=[\]\w])([ \t]*)\b(max|min|logsumexp)=(?!=)")
_STAND_INS = {"max": ">>= ", "min": "<<= ", "logsumexp": "@=        "}
_REDUCTIONS: dict[type[ast.AST], str] = {
    ast.Add: "sum",
    ast.RShift: "max",
    ast.LShift: "min",
    ast.MatMult: "logsumexp",
}


class _SizeParser(Parser):
    def subscript(self, part: ast.Subscript) -> Expr:
        match part.value:
            case ast.Attribute(value=ast.Name(id=array), attr="shape"):
                axis = self.expression(part.slice)
                if axis.op == "constant" and axis.kind is Kind.INT:
                    return size(array, axis.payload)
        raise FormulaError("expected an element, as in x[i, j], or a size, as in x.shape[0]")


class _NestParser(_SizeParser):
    _reads: dict[Expr, None]

    def as_python(self, text: str) -> str:
        return _EXTREME.sub(lambda found: found[1] + _STAND_INS[found[2]], text)

    def name(self, name: str) -> Expr:
        known = name in self.names or name in CONSTANTS
        return super().name(name) if known else self._element(name, ())

    def _element(self, array: str, subscripts: Iterable[Expr]) -> Expr:
        found = element(array, subscripts)
        self._reads[found] = None
        return found

    def subscript(self, part: ast.Subscript) -> Expr:
        if not isinstance(part.value, ast.Name):
            return super().subscript(part)
        parts = part.slice.elts if isinstance(part.slice, ast.Tuple) else [part.slice]
        before = dict(self._reads)
        found = self._element(part.value.id, map(self.expression, parts))
        # An array is written down before those in its subscripts.
        self._reads = {**before, found: None, **self._reads}
        return found

    def statement(self, part: ast.stmt, reduction: str) -> Statement:
        match part:
            case ast.Assign(targets=[target], value=value):
                accumulates = False
            case ast.AugAssign(target, op, value) if type(op) in _REDUCTIONS:
                accumulates, reduction = True, _REDUCTIONS[type(op)]
            case _:
                raise self.error(
                    part, "expected y[...] = value, or +=, max=, min= or logsumexp= for the ="
                )
        self._reads = {}
        written = self.expression(target)
        self._reads.pop(written, None)
        if written.op != "element":
            raise self.error(target, "the left side must be an element of a result, such as y[i]")
        with self.explaining_errors(part):
            term = self.expression(value)
            return Statement(written, term, reduction, accumulates, tuple(self._reads))


def _names_in_subscripts(body: Iterable[ast.AST]) -> set[str]:
    """The names that stand alone in a subscript, and not before a bracket or a dot."""
    names = set()
    stack = [(part, False) for part in body]
    while stack:
        part, inside = stack.pop()
        if isinstance(part, ast.Subscript):
            stack.append((part.slice, True))
        elif isinstance(part, ast.Call):
            stack += [(child, inside) for child in (*part.args, *part.keywords)]
        elif isinstance(part, ast.Name) and inside:
            names.add(part.id)
        else:
            stack += [(child, inside) for child in ast.iter_child_nodes(part)]
    return names


def _settings(defaults: Mapping[str, float]) -> dict[str, Expr]:
    return {name: setting(name, default) for name, default in defaults.items()}


@bounded_growth()
def parse_nest(
    text: str,
    reduction: str,
    functions: Functions,
    settings: Mapping[str, float],
    bounded: Iterable[str],
) -> list[Statement]:
    """The statements of `text`. Those with a plain `=` use `reduction`.

    A name is a setting, or else an index if it is `bounded` or in a subscript, or else an array.
    """
    parser = _NestParser(text, functions, {})
    indices = {name: index(name) for name in (*_names_in_subscripts(parser.body), *bounded)}
    parser.names = indices | _settings(settings)
    return [parser.statement(part, reduction) for part in parser.body]


@bounded_growth()
def parse_size(value: str | float, functions: Functions, settings: Mapping[str, float]) -> Expr:
    """A number, or text such as `x.shape[1] // stride`."""
    if not isinstance(value, str):
        return constant(value)
    parser = _SizeParser(value, functions, _settings(settings))
    match parser.body:
        case [ast.Expr(value=part)]:
            return parser.expression(part)
    raise FormulaError(f"expected a size, such as x.shape[0], got {value!r}")
