"""`@elementwise`: a Python function of scalars, traced once and run as a kernel."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnlayers.graph.blame import blaming
from nnlayers.graph.context import Mode
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.function import BUILDER
from nnlayers.graph.upcalls import OPERATIONS
from nnlayers.kernels.expression import (
    Expr,
    FormulaError,
    Kind,
    argument,
    check_size,
    constant,
    convert,
    node,
    number,
    stated,
    substitute,
    walk,
    wrap,
)
from nnlayers.kernels.limits import bounded_growth

_SETTING_TYPES = ("float", "int", "bool", "str")


def _annotation(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")


@dataclass(frozen=True)
class _Rule:
    """A stated gradient, for one output. It takes the inputs and then the traced numbers."""

    formula: Formula
    output: int
    output_count: int
    traced: tuple[str, ...]
    fixed: tuple[tuple[str, Any], ...]

    def __call__(self, incoming: Expr, *operands: Expr) -> Sequence[Any]:
        count = len(operands) - len(self.traced)
        grads = [incoming if i == self.output else constant(0.0) for i in range(self.output_count)]
        settings = dict(zip(self.traced, operands[count:], strict=True), **dict(self.fixed))
        assert self.formula._gradient is not None
        with blaming(f"the gradient of {self.formula.__name__}"), _TRACING.scope(True):
            result = self.formula._gradient(*grads, *operands[:count], **settings)
        parts = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        if len(parts) != count:
            raise FormulaError(
                f"{self.formula.__name__}: its gradient must return one value for each of "
                f"{count} inputs, got {len(parts)}"
            )
        return (*parts, *(None,) * len(self.traced))


class Formula:
    """What `@elementwise` returns. Call it on Variables, or inside another formula.

    A parameter is a setting if it is keyword-only or annotated `float`, `int`, `bool` or `str`,
    and otherwise an input. A number reaches the kernel at launch, so changing it compiles nothing.
    Any other setting, and one annotated `int` or `bool`, is an ordinary Python value to the body.
    """

    __name__: str

    def __init__(self, body: Callable[..., Any], type_name: str | None = None) -> None:
        if not callable(body):
            raise TypeError(f"elementwise: expected a function, got {type(body).__name__}")
        self.__name__ = type(body).__name__
        functools.update_wrapper(self, body, updated=())
        self._body = body
        self._type_name = type_name or self.__name__
        self._gradient: Callable[..., Any] | None = None
        #: Picks the few numbers that are worth a kernel of their own.
        self._fixes: Callable[[Any], bool] = lambda value: False
        self._signature = inspect.signature(body)
        parameters = self._signature.parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            raise TypeError(f"{self.__name__}: a formula cannot take **keywords: name each one")
        self._annotations = {p.name: _annotation(p.annotation) for p in parameters}
        self._settings = {
            p.name
            for p in parameters
            if p.kind is p.KEYWORD_ONLY or self._annotations[p.name].startswith(_SETTING_TYPES)
        }
        self._variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self._trace = functools.lru_cache(maxsize=64, typed=True)(self._trace_anew)

    def __repr__(self) -> str:
        return f"<formula {self.__name__}{self._signature}>"

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """State the gradient: `rule(*output_grads, *inputs, **settings)` gives one per input.

        Higher orders differentiate the rule.
        """
        self._gradient = rule
        self._trace.cache_clear()
        return rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        inputs: list[Any] = []
        names, settings = [], {}
        for name, value in bound.arguments.items():
            if name in self._settings:
                lone = isinstance(value, np.ndarray) and value.size == 1  # Such as a `loss.d`.
                settings[name] = value.item() if lone else value
            else:
                values = value if name == self._variadic else (value,)
                names += [name] * len(values)
                inputs += values
        traced = {k: v for k, v in settings.items() if self._is_traced(k, v)}
        fixed = tuple((k, v) for k, v in settings.items() if k not in traced)
        results, several = self._trace(tuple(names), tuple(traced), fixed)

        replacements = {
            argument(len(inputs) + i): value if isinstance(value, Expr) else number(value)
            for i, value in enumerate(traced.values())
        }
        operands = (*inputs, *traced.values())
        if any(isinstance(x, Expr) for x in operands) or _TRACING.get():
            replacements |= {
                self._leaf(i, name): wrap(x)
                for i, (name, x) in enumerate(zip(names, inputs, strict=True))
            }
            outputs = substitute(results, replacements)
            return outputs if several else outputs[0]
        for name, x in zip(names, inputs, strict=True):
            if x is None:
                raise TypeError(f"{self.__name__}: {name} must be a Variable, got None")
        results = substitute(results, replacements) if replacements else results
        try:
            function = Elementwise(results, self._type_name, tuple(settings.items()))
            return BUILDER.get().call(function, inputs) if several else function(*inputs)
        except (ValueError, TypeError) as error:
            detail = str(error).removeprefix(f"{self._type_name}: ")
            error.args = (f"{self.__name__}: {detail}",)
            raise

    def _is_traced(self, name: str, value: Any) -> bool:
        if isinstance(value, Expr):
            return True
        if self._annotations[name].startswith(("int", "bool")) or isinstance(value, bool):
            return False
        if isinstance(value, numbers.Real):
            return not self._fixes(value)
        if value is None or isinstance(value, (str, tuple)):
            return False
        raise TypeError(f"{self.__name__}: {name} must be a number, got {type(value).__name__}")

    def _leaf(self, position: int, name: str) -> Expr:
        return argument(position, Kind.INT if self._annotations[name] == "Int" else Kind.FLOAT)

    def _trace_anew(
        self, names: tuple[str, ...], traced: tuple[str, ...], fixed: tuple[tuple[str, Any], ...]
    ) -> tuple[tuple[Expr, ...], bool]:
        arguments = [self._leaf(i, name) for i, name in enumerate(names)]
        arguments += [argument(len(names) + i) for i in range(len(traced))]
        # The body gets leaves of its own, so that any taken from another formula stand out.
        own = [node("parameter", (), leaf.kind, object()) for leaf in arguments]
        values: dict[str, Any] = dict(zip((*names, *traced), own, strict=True), **dict(fixed))
        if self._variadic is not None:
            pairs = zip(names, own, strict=False)
            values[self._variadic] = tuple(x for name, x in pairs if name == self._variadic)
        bound = inspect.BoundArguments(self._signature, values)
        with blaming(self.__name__), _TRACING.scope(True), bounded_growth():
            returned = self._body(*bound.args, **bound.kwargs)
            results = self._checked(returned, set(own))
        results = substitute(results, dict(zip(own, arguments, strict=True)))
        if self._gradient is not None:
            results = tuple(
                stated(e, arguments, _Rule(self, i, len(results), traced, fixed))
                for i, e in enumerate(results)
            )
        return results, isinstance(returned, (tuple, list))

    def _checked(self, returned: Any, own: set[Expr]) -> tuple[Expr, ...]:
        parts = returned if isinstance(returned, (tuple, list)) else (returned,)
        if not parts or any(part is None for part in parts):
            raise FormulaError(f"it must return a value or a tuple of values, got {returned!r}")
        declared = _annotation(self._signature.return_annotation)
        results = tuple(convert(e, Kind.INT if "Int" in declared else Kind.FLOAT) for e in parts)
        check_size(results)
        if any(e.op == "parameter" and e not in own for e in walk(results)):
            raise FormulaError("it uses a value of another formula: pass that as an argument")
        return results


_TRACING = Mode("tracing", False)


def elementwise(body: Callable[..., Any]) -> Formula:
    """Turn a function of scalars into a layer, with kernels and gradients of any order.

    Positional parameters are Variables, which broadcast; keyword-only ones are numbers. The body
    may use arithmetic, comparisons, `F.where` and other elementwise functions, and may return a
    tuple. `@layer.gradient` states a gradient in place of the derived one. A formula may have
    20,000 operations, in chains of at most 2,000.
    """
    return Formula(body)


def formula(type_name: str) -> Callable[[Callable[..., Any]], Formula]:
    """`@elementwise` for a built-in operation, whose nodes carry nnabla's `type_name`."""

    def decorate(body: Callable[..., Any]) -> Formula:
        defined = OPERATIONS[type_name] = Formula(body, type_name)
        return defined

    return decorate
