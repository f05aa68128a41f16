"""Formulas written as text. Python's parser reads them; nothing here runs them."""

from __future__ import annotations

import ast
import difflib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nnlayers.ir.expression import Expr, FormulaError, check_size, constant, wrap
from nnlayers.ir.limits import bounded_growth

MAX_CHARACTERS = 20_000
MAX_NESTING = 150
_SHOWN_AROUND = 60

Functions = Mapping[str, Callable[..., Any]]
CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
_OPERATORS: dict[type[ast.AST], Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FIXES: dict[type[ast.AST], str] = {
    ast.IfExp: "write where(condition, a, b) in place of `if`",
    ast.BoolOp: "write (a) & (b) in place of `and`, and (a) | (b) in place of `or`",
    ast.Not: "write ~(a) in place of `not`",
    ast.BitXor: "write ** for a power",
    ast.Compare: "compare two values at a time, as in (a < b) & (b < c)",
    ast.Slice: "name an index for this axis in place of a slice",
}


def suggestion(name: str, known: Iterable[str]) -> str:
    """How to fix a mistyped name."""
    known = sorted(known)
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def point_at(line: str, start: int, stop: int) -> str:
    """The part of `line` around some of its columns, with a row of carets under them."""
    first = max(start - _SHOWN_AROUND, 0)
    carets = "^" * min(max(stop - start, 1), _SHOWN_AROUND)
    return f"    {line[first : start + _SHOWN_AROUND]}\n    {' ' * (start - first)}{carets}"


class ParseError(FormulaError):
    """An error that already shows its place."""


class Parser:
    """Reads `text` into `body`, whose parts `expression` turns into trees over `names`."""

    def __init__(self, text: str, functions: Functions, names: Mapping[str, Expr]) -> None:
        if not isinstance(text, str):
            raise FormulaError(f"expected the text of a formula, got {type(text).__name__}")
        if len(text) > MAX_CHARACTERS:
            raise FormulaError(f"the text has more than {MAX_CHARACTERS} characters: split it")
        self.functions, self.names = functions, dict(names)
        self._lines = [line.strip() for line in text.splitlines()] or [""]
        too_deep = f"it nests more than {MAX_NESTING} deep: name its parts in separate statements"
        try:
            self.body = ast.parse(self.as_python("\n".join(self._lines))).body
        except SyntaxError as error:
            start = (error.offset or 1) - 1
            raise self._error(error.msg, error.lineno or 1, start, start + 1) from None
        except (RecursionError, MemoryError):
            raise FormulaError(too_deep) from None
        except ValueError as error:
            raise FormulaError(f"the text cannot be read: {error}") from None
        level: list[ast.AST] = list(self.body)
        for _ in range(MAX_NESTING):
            level = [child for parent in level for child in ast.iter_child_nodes(parent)]
        if level:
            raise FormulaError(too_deep)

    def as_python(self, text: str) -> str:
        """`text` in Python's grammar, with every character in its old column."""
        return text

    def _error(self, message: str, line: int, start: int, stop: int) -> ParseError:
        line = min(line, len(self._lines))
        where = f"line {line}: " if len(self._lines) > 1 else ""
        return ParseError(f"{where}{message}\n{point_at(self._lines[line - 1], start, stop)}")

    def error(self, part: ast.expr | ast.stmt, message: str) -> ParseError:
        line = self._lines[part.lineno - 1].encode()  # The parser counts bytes.
        stop = part.end_col_offset if part.end_lineno == part.lineno else None
        columns = (len(line[:at].decode(errors="ignore")) for at in (part.col_offset, stop))
        return self._error(message, part.lineno, *columns)

    @contextmanager
    def explaining_errors(self, part: ast.expr | ast.stmt) -> Iterator[None]:
        """Errors raised inside point at `part`, unless they point somewhere already."""
        try:
            yield
        except ParseError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise self.error(part, str(error)) from None

    def expression(self, part: ast.expr) -> Expr:
        with self.explaining_errors(part):
            match part:
                case ast.Constant(value=int() | float() as value):
                    return constant(float(value) if abs(value) >= 2**63 else value)
                case ast.Name(id=name):
                    return self.name(name)
                case ast.Subscript():
                    return self.subscript(part)
                case ast.Call():
                    return self._call(part)
                case ast.UnaryOp(op=op, operand=a) if type(op) in _OPERATORS:
                    return _OPERATORS[type(op)](self.expression(a))
                case ast.BinOp(op=ast.FloorDiv() | ast.Mod(), right=ast.Constant(value=0)):
                    raise FormulaError("it divides by zero")
                case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                    return _OPERATORS[type(op)](self.expression(a), self.expression(b))
            fix = _FIXES.get(type(part)) or _FIXES.get(type(getattr(part, "op", part)))
            raise FormulaError(fix or "expected numbers, names, arithmetic and function calls")

    def name(self, name: str) -> Expr:
        if name in self.names:
            return self.names[name]
        if name in CONSTANTS:
            return constant(CONSTANTS[name])
        raise FormulaError(f"unknown name {name}: {suggestion(name, [*self.names, *CONSTANTS])}")

    def subscript(self, part: ast.Subscript) -> Expr:
        raise FormulaError("a formula has no subscripts: write a nest for those")

    def _call(self, call: ast.Call) -> Expr:
        match call.func:
            case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="F"), attr=name):
                if name not in self.functions:
                    fix = suggestion(name, self.functions)
                    if name in ("sum", "mean"):
                        fix = "a nest sums over each index that is absent from its left side"
                    raise self.error(call.func, f"unknown function {name}: {fix}")
            case _:
                raise self.error(call.func, "call a function by its bare name, as in exp(x)")
        if not call.args:
            raise FormulaError(f"{name} needs an operand, as in {name}(x)")
        args = [self.expression(call.args[0]), *map(self._argument, call.args[1:])]
        keywords = {str(keyword.arg): self._argument(keyword.value) for keyword in call.keywords}
        result = self.functions[name](*args, **keywords)
        if isinstance(result, tuple):
            raise FormulaError(f"{name} has several results, and text can use only one")
        return wrap(result)

    def _argument(self, part: ast.expr) -> Any:
        """A literal stays a Python value, since it may be one of the function's settings."""
        if isinstance(part, ast.Constant) and isinstance(part.value, str):
            return part.value
        value = self.expression(part)
        return value.payload if value.op == "constant" else value


@bounded_growth()
def parse_formula(text: str, functions: Functions, names: Mapping[str, Expr]) -> tuple[Expr, ...]:
    """The results of `text`: any lines of `name = value`, and then one value or several."""
    parser = Parser(text, functions, names)
    if not parser.body:
        raise FormulaError("the formula is empty: write one, such as x * sigmoid(x)")
    *steps, last = parser.body
    for step in steps:
        match step:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                parser.names[name] = parser.expression(value)
            case _:
                raise parser.error(step, "expected name = value before the last line")
    match last:
        case ast.Expr(value) | ast.Return(ast.expr() as value) | ast.Assign([ast.Name()], value):
            parts = value.elts if isinstance(value, ast.Tuple) and value.elts else [value]
            results = tuple(map(parser.expression, parts))
            check_size(results)
            return results
    raise parser.error(last, "the last line must be the result, such as x * sigmoid(x)")
