"""`nn.NestBuilder`: a loop nest put together object by object."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nnlayers.ir.expression import Expr, FormulaError, Scalar, wrap
from nnlayers.notation.loop_nest import (
    LoopNest,
    Padding,
    as_bound,
    as_name,
    as_number,
    as_padding,
    as_reduction,
    as_sizes,
)
from nnlayers.notation.program import assemble, with_inputs
from nnlayers.notation.statement import Bound, Statement, element, index, nodes, setting, size


@dataclass(frozen=True)
class _Sizes:
    array: str
    __iter__ = None

    def __getitem__(self, axis: int) -> Expr:
        return size(self.array, axis)


@dataclass(frozen=True)
class Domain:
    """An array of a nest. `x[i, j]` is one of its elements, and `x.shape[0]` one of its sizes."""

    name: str
    __iter__ = None

    def __getitem__(self, subscripts: Any) -> Expr:
        return element(self.name, subscripts if isinstance(subscripts, tuple) else (subscripts,))

    @property
    def shape(self) -> _Sizes:
        return _Sizes(self.name)


class NestBuilder:
    """Builds what `loop_nest` does, from objects. Values are written as in `@elementwise`."""

    def __init__(self, name: str = "loop_nest", *, padding: Padding = None) -> None:
        self._name, self._padding = name, as_padding(padding)
        self._domains: dict[str, None] = {}
        self._settings: dict[str, float] = {}
        self._bounds: dict[Expr, Bound] = {}
        self._shapes: dict[str, tuple[Expr, ...]] = {}
        self._statements: list[Statement] = []

    def domain(self, name: str) -> Domain:
        """An array. Those that no statement writes are the inputs, in the order of these calls."""
        self._domains[as_name(name)] = None
        return Domain(name)

    def domains(self, *names: str) -> tuple[Domain, ...]:
        return tuple(map(self.domain, names))

    def variable(self, name: str) -> Expr:
        """A loop variable, whose bounds are inferred unless `bound` states them."""
        return index(as_name(name))

    def variables(self, *names: str) -> tuple[Expr, ...]:
        return tuple(map(self.variable, names))

    def argument(self, name: str, default: float) -> Expr:
        """A keyword number. An integer may be part of subscripts and bounds."""
        self._settings[as_name(name)] = as_number(name, default)
        return setting(name, self._settings[name])

    def bound(self, variable: Expr, *ends: Scalar) -> None:
        """Give `variable` a stop, or a start and a stop, as `range` takes them."""
        if not isinstance(variable, Expr) or variable.op != "index":
            raise FormulaError(f"bound: expected a loop variable, got {variable!r}")
        self._bounds[variable] = as_bound(variable.payload, list(map(wrap, ends)))

    def shape(self, result: Domain, *sizes: Scalar) -> None:
        """State the sizes of an array that a statement writes."""
        if not isinstance(result, Domain):
            raise FormulaError(f"shape: expected a domain, got {result!r}")
        self._shapes[result.name] = as_sizes(f"the shape of {result.name}", list(map(wrap, sizes)))

    def push(self, target: Expr, value: Scalar, reduce: str = "sum") -> None:
        """Reduce `value` into the element `target`, on top of anything pushed to it before."""
        if not isinstance(target, Expr) or target.op != "element":
            raise FormulaError(f"push: the target must be an element, such as y[i], got {target!r}")
        term = wrap(value)
        reads = tuple(nodes("element", [*target.args, term]))
        self._statements.append(Statement(target, term, as_reduction(reduce), True, reads))

    def returns(self, *results: Domain) -> LoopNest:
        """The finished layer, whose outputs are `results`."""
        if not results or not all(isinstance(y, Domain) for y in results):
            raise FormulaError(f"returns: expected one domain or more, got {results!r}")
        outputs, settings = [y.name for y in results], dict(self._settings)
        program = assemble(
            self._statements, self._bounds, self._padding, settings, outputs, self._shapes
        )
        declared = [name for name in self._domains if name in program.inputs]
        return LoopNest(with_inputs(program, declared), self._name)
