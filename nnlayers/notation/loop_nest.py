"""`nn.loop_nest`: layers written as statements about array elements."""

from __future__ import annotations

import inspect
import keyword
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nnlayers.graph.composite import Composite
from nnlayers.graph.function import Variables
from nnlayers.ir.expression import Expr, FormulaError, Kind, constant, walk
from nnlayers.ir.printing import show
from nnlayers.notation.interpreter import Interpreter
from nnlayers.notation.nest_parser import parse_nest, parse_size
from nnlayers.notation.parser import Functions
from nnlayers.notation.program import as_loops, assemble
from nnlayers.notation.sizing import MAX_POINTS
from nnlayers.notation.statement import Bound, Program, index
from nnlayers.notation.vocabulary import vocabulary

Size = int | str
Padding = float | Mapping[str, float] | None


class LoopNest:
    """A layer from `loop_nest` or a `NestBuilder`. `str` gives the loops that it stands for.

    Call it with its arrays in order or by name, and with its arguments by name.
    """

    def __init__(
        self, program: Program, name: str, parse: Callable[[], Program] | None = None
    ) -> None:
        """`parse` gives the program anew, if it calls formulas that may read changing globals."""
        self._program, self.__name__, self._parse = program, name, parse
        make = inspect.Parameter
        arrays = [make(x, make.POSITIONAL_OR_KEYWORD) for x in program.inputs]
        settings = [make(k, make.KEYWORD_ONLY, default=v) for k, v in program.settings.items()]
        self.__signature__ = inspect.Signature(arrays + settings)

    def __repr__(self) -> str:
        return f"<loop nest {self.__name__}{self.__signature__}>"

    def __str__(self) -> str:
        return as_loops(self._program, self.__name__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program = self._parse() if self._parse else self._program
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self.__signature__}: {error}") from None
        bound.apply_defaults()
        given = bound.arguments
        try:
            if any(isinstance(x, Expr) for x in given.values()):
                raise FormulaError("a formula cannot call a nest: apply the nest outside it")
            settings = tuple((k, _like(k, v, given[k])) for k, v in program.settings.items())
            return _Call(program, self.__name__, settings)(*(given[x] for x in program.inputs))
        except FormulaError as error:
            error.args = (f"{self.__name__}: {error}",)
            raise


def _like(name: str, default: float, value: object) -> float:
    if isinstance(default, float) or not isinstance(value, numbers.Real):
        return float(as_number(name, value))
    if not isinstance(value, numbers.Integral):
        raise FormulaError(
            f"{name} must be an integer, like its default, got {value}: for fractions, make the "
            f"default {default}.0"
        )
    return as_number(name, value)


class _Call(Composite):
    def __init__(
        self, program: Program, name: str, settings: tuple[tuple[str, float], ...]
    ) -> None:
        self.program, self._name, self.settings = program, name, settings

    @property
    def name(self) -> str:
        return self._name

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.settings)

    def expand(self, inputs: Variables) -> Variables:
        return Interpreter(self.program, inputs, dict(self.settings)).outputs()


def as_number(name: str, value: object) -> float:
    """An int or a float of Python's own."""
    if not isinstance(value, numbers.Real):
        raise FormulaError(f"{name} must be a number, got {value!r}")
    if not isinstance(value, numbers.Integral):
        return float(value)
    if abs(int(value)) > MAX_POINTS:
        raise FormulaError(f"{name} must not pass 2**48")
    return int(value)


def as_name(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise FormulaError(f"{name!r} cannot be a name: use letters, digits and _, as in Python")
    return name


def as_reduction(reduce: object) -> str:
    if reduce not in ("sum", "max", "min", "logsumexp"):
        raise FormulaError(f"reduce must be 'sum', 'max', 'min' or 'logsumexp', got {reduce!r}")
    return str(reduce)


def as_bound(name: str, ends: Sequence[Expr]) -> Bound:
    """From a stop, or a start and a stop."""
    if len(ends) not in (1, 2):
        raise FormulaError(f"the bounds of {name} must be a stop, or a start and a stop")
    ends = as_sizes(f"the bound of {name}", ends)
    return Bound(constant(0) if len(ends) == 1 else ends[0], ends[-1])


def as_sizes(what: str, sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    for size in sizes:
        if any(e.kind is not Kind.INT or e.op == "index" for e in walk([size])):
            raise FormulaError(
                f"{what} must be made of integers and sizes, such as x.shape[0] // 2, "
                f"got {show(size)}"
            )
    return tuple(sizes)


def as_padding(padding: Padding) -> Padding:
    if isinstance(padding, Mapping):
        return {name: as_number(f"the padding of {name}", v) for name, v in padding.items()}
    return None if padding is None else as_number("padding", padding)


def _parse_sizes(
    what: str, given: Any, functions: Functions, settings: dict[str, float]
) -> tuple[Expr, ...]:
    listed = given if isinstance(given, (tuple, list)) else [given]
    sizes = [size if isinstance(size, str) else as_number(what, size) for size in listed]
    return as_sizes(what, [parse_size(size, functions, settings) for size in sizes])


def _parse_bound(name: str, given: Any, functions: Functions, settings: dict[str, float]) -> Bound:
    if isinstance(given, range) and given.step == 1:
        given = (given.start, given.stop)
    return as_bound(name, _parse_sizes(f"the bound of {name}", given, functions, settings))


def loop_nest(
    text: str,
    *,
    reduce: str = "sum",
    bounds: Mapping[str, Size | tuple[Size, Size] | range] | None = None,
    padding: Padding = None,
    shapes: Mapping[str, Size | Sequence[Size]] | None = None,
    arguments: Mapping[str, float] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    outputs: Sequence[str] | None = None,
    name: str = "loop_nest",
) -> LoopNest:
    """A layer from index notation, such as `y[n, r] += x[n, r + p] * w[p]`.

    Each line is a statement, which may read earlier results. An index that is absent from the
    left side is reduced. The inputs are the arrays that no statement writes, in order of first
    appearance. A statement may read its own result at earlier, or later, positions along one
    index, and a subscript may be an element of an array.

    Args:
        reduce: "sum", "max", "min" or "logsumexp", for statements with `=`. Those with `+=`, `max=`
            and the like say it themselves, and add to what earlier statements put in their array.
        bounds: an index's stop, or its start and stop: integers, or text like "x.shape[1] // 2".
            The others are inferred from the arrays.
        padding: what a read outside an array gives, for all arrays or by name. It is also where a
            recurrence starts from.
        shapes: a result's sizes, written as bounds are. A loaded subscript on the left needs them.
        arguments: the defaults of keyword numbers. An integer may be part of subscripts and bounds.
        functions: formulas that the text may call, besides the elementwise functions of F.
        outputs: the arrays to return; by default, those that no later statement reads.
    """
    try:
        named = {"bounds": bounds, "shapes": shapes, "arguments": arguments, "functions": functions}
        for option, given in named.items():
            if given and not isinstance(given, Mapping):
                raise FormulaError(f"{option} must be a dict by name, got {given!r}")
        if outputs and not isinstance(outputs, Iterable):
            raise FormulaError(f"outputs must be a list of names, got {outputs!r}")
        known = {**vocabulary(), **(functions or {})}
        settings = {as_name(k): as_number(k, v) for k, v in (arguments or {}).items()}
        stated = {index(k): _parse_bound(k, v, known, settings) for k, v in (bounds or {}).items()}
        sizes = {
            k: _parse_sizes(f"the shape of {k}", v, known, settings)
            for k, v in (shapes or {}).items()
        }
        returned = [outputs] if isinstance(outputs, str) else list(outputs or ())
        bounded, padded = list(bounds or ()), as_padding(padding)

        def parse() -> Program:
            statements = parse_nest(text, as_reduction(reduce), known, settings, bounded)
            if reduce != "sum" and not any(st.reduction == reduce for st in statements):
                raise FormulaError(f"reduce={reduce!r} applies to no statement: write = and not +=")
            return assemble(statements, stated, padded, settings, returned, sizes)

        return LoopNest(parse(), name, parse if functions else None)
    except FormulaError as error:
        error.args = (f"{name}: {error}",)
        raise
