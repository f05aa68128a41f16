"""`@elementwise`: a Python function of scalars, traced and run as a kernel."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnlayers.graph.context import Mode
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.formula_errors import explaining_errors
from nnlayers.graph.function import BUILDER, Function
from nnlayers.graph.known_calls import KnownCalls, split_call
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.signature import Binder
from nnlayers.ir.expression import (
    Expr,
    FormulaError,
    Kind,
    Trees,
    applied,
    argument,
    check_size,
    constant,
    convert,
    node,
    number,
    stated,
    substitute,
    typed,
    walk,
    wrap,
)
from nnlayers.ir.limits import bounded_growth

_SETTING_TYPES = ("float", "int", "bool", "str")
_KEPT_TRACES = 64


def _annotation(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")


class _Call(NamedTuple):
    """What a trace depends on. Its arguments are the inputs, and then the traced numbers."""

    inputs: tuple[str, ...]
    traced: tuple[str, ...]
    #: The settings that stay Python values. Their types are listed too, since 1 == True.
    fixed: tuple[tuple[str, Any], ...]
    types: tuple[type, ...]


class _Trace(NamedTuple):
    results: tuple[Expr, ...]
    returns_tuple: bool


class _StatedGradient:
    """A traced gradient: `trees` has one value for each input, or None, in terms of `leaves`."""

    def __init__(self, leaves: Sequence[Expr], outputs: int) -> None:
        self.leaves = [*(argument(len(leaves) + i) for i in range(outputs)), *leaves]
        self.trees: tuple[Any, ...] = ()
        self.rules = [functools.partial(self._pull_back, i) for i in range(outputs)]

    def _pull_back(self, output: int, incoming: Expr, *operands: Expr) -> list[Expr | None]:
        grads = [incoming if i == output else constant(0.0) for i in range(len(self.rules))]
        values = dict(zip(self.leaves, (*grads, *operands), strict=True))
        parts = [
            None if tree is None else _typed_if_known([tree], values)[0] for tree in self.trees
        ]
        return parts + [None] * (len(operands) - len(parts))


#: While a formula is traced: the traces made so far, of it and of those that it calls.
_TRACES: Mode[dict[tuple[Formula, _Call], _Trace] | None] = Mode("traces", None)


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
        self._gradients: dict[_Call, _StatedGradient] = {}
        #: Whether a number is worth compiling into the kernel as a constant.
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
        self._binder = Binder(self._signature)
        # A user's body may read globals that change, so it is traced again at every call.
        self._kept_trace = functools.lru_cache(_KEPT_TRACES * _is_built_in(body))(self._trace_anew)
        self._known_calls = KnownCalls()

    def __repr__(self) -> str:
        return f"<formula {self.__name__}{self._signature}>"

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """State the gradient: `rule(*output_grads, *inputs, **settings)` gives one per input.

        Higher orders differentiate the rule.
        """
        self._gradient = rule
        keeps = self._kept_trace.cache_info().maxsize and _is_built_in(rule)
        self._kept_trace = functools.lru_cache(_KEPT_TRACES if keeps else 0)(self._trace_anew)
        self._known_calls = KnownCalls()
        return rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        form, variables = split_call(args, kwargs)
        traces = _TRACES.get()
        if traces is None and (known := self._known_calls.get(form)) is not None:
            return self._apply(known, variables, False)
        names, inputs, settings = self._bind(args, kwargs)
        traced = {k: v for k, v in settings.items() if self._is_traced(k, v)}
        fixed = tuple((k, v) for k, v in settings.items() if k not in traced)
        call = _Call(tuple(names), tuple(traced), fixed, tuple(type(v) for _, v in fixed))
        results, several = (traces and traces.get((self, call))) or self._kept_trace(call)

        leaves = self._leaves(call)
        values = [x if isinstance(x, Expr) else number(x, Kind.ANY) for x in traced.values()]
        replacements = dict(zip(leaves[len(inputs) :], values, strict=True))
        if traces is not None or any(isinstance(x, Expr) for x in (*inputs, *traced.values())):
            operands = dict(zip(leaves, map(wrap, inputs), strict=False))
            results = substitute(results, replacements | operands)
            if traces is None:
                results = _typed_if_known(results, {x: x for x in operands.values()})
            return results if several else results[0]
        for name, x in zip(names, inputs, strict=True):
            if x is None:
                raise TypeError(f"{self.__name__}: {name} must be a Variable, got None")
        if values:
            results = applied(results, leaves[: len(inputs)] + values)
        function = Elementwise(results, self._type_name, tuple(settings.items()))
        if self._kept_trace.cache_info().maxsize and not several:
            self._known_calls.add(form, variables, function, inputs)
        return self._apply(function, inputs, several)

    def _apply(self, function: Function, inputs: Sequence[Any], several: bool) -> Any:
        try:
            return BUILDER.get().call(function, inputs) if several else function(*inputs)
        except (ValueError, TypeError) as error:
            detail = str(error).removeprefix(f"{self._type_name}: ")
            error.args = (f"{self.__name__}: {detail}",)
            raise

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[str], list[Any], dict[str, Any]]:
        """The parameter that each input fills, the inputs, and the settings."""
        try:
            bound = self._binder.bind(args, kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None
        inputs: list[Any] = []
        names, settings = [], {}
        for name, value in bound.items():
            if name in self._settings:
                lone = isinstance(value, np.ndarray) and value.size == 1  # Such as a `loss.d`.
                settings[name] = value.item() if lone else value
            else:
                values = value if name == self._binder.variadic else (value,)
                names += [name] * len(values)
                inputs += values
        return names, inputs, settings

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

    def _leaves(self, call: _Call) -> list[Expr]:
        return [
            argument(i, Kind.INT if self._annotations[name] == "Int" else Kind.ANY)
            for i, name in enumerate(call.inputs + call.traced)
        ]

    def _trace_anew(self, call: _Call) -> _Trace:
        traces = _TRACES.get()
        traces = {} if traces is None else traces
        with _TRACES.scope(traces), bounded_growth():
            traces[self, call] = self._trace_body(call)
            if self._gradient is not None:
                self._state_gradient(call, traces)
        return traces[self, call]

    def _trace_body(self, call: _Call) -> _Trace:
        leaves = self._leaves(call)
        own = _private_leaves(leaves)
        values: dict[str, Any] = dict(zip(call.inputs + call.traced, own, strict=True))
        if self._binder.variadic is not None:
            pairs = zip(call.inputs, own, strict=False)
            values[self._binder.variadic] = tuple(
                x for name, x in pairs if name == self._binder.variadic
            )
        bound = inspect.BoundArguments(self._signature, values | dict(call.fixed))
        with explaining_errors(self.__name__):
            returned = self._body(*bound.args, **bound.kwargs)
            parts = _as_tuple(returned)
            if not parts or any(part is None for part in parts):
                raise FormulaError(f"it must return a value or a tuple of values, got {returned!r}")
            is_index = "Int" in _annotation(self._signature.return_annotation)
            results = [convert(part, Kind.INT if is_index else Kind.ANY) for part in parts]
            return _Trace(_over(results, own, leaves), isinstance(returned, (tuple, list)))

    def _state_gradient(self, call: _Call, traces: dict[tuple[Formula, _Call], _Trace]) -> None:
        """Attach the gradient to the trace of `call`, which the gradient itself may use.

        The last call's is kept if it traces to the same trees, so that both calls share a plan.
        """
        plain, leaves = traces[self, call], self._leaves(call)
        fresh = _StatedGradient(leaves, len(plain.results))
        for gradient in (self._gradients.get(call), fresh):
            if gradient is None or len(gradient.rules) != len(fresh.rules):
                continue
            pairs = zip(plain.results, gradient.rules, strict=True)
            results = tuple(stated(value, leaves, rule) for value, rule in pairs)
            traces[self, call] = plain._replace(results=results)
            trees = self._trace_gradient(call, gradient)
            if gradient is not fresh and Trees(trees) == gradient.trees:
                return
        fresh.trees = trees
        if len(self._gradients) >= _KEPT_TRACES:
            self._gradients.clear()
        self._gradients[call] = fresh

    def _trace_gradient(self, call: _Call, gradient: _StatedGradient) -> tuple[Any, ...]:
        assert self._gradient is not None
        own = _private_leaves(gradient.leaves)
        count = len(own) - len(call.traced)
        settings = dict(zip(call.traced, own[count:], strict=True), **dict(call.fixed))
        with explaining_errors(f"the gradient of {self.__name__}"):
            parts = _as_tuple(self._gradient(*own[:count], **settings))
            if len(parts) != len(call.inputs):
                raise FormulaError(
                    f"it must return one value for each of {len(call.inputs)} inputs, "
                    f"got {len(parts)}"
                )
            return tuple(
                None if part is None else _over([wrap(part)], own, gradient.leaves)[0]
                for part in parts
            )


def _typed_if_known(roots: Sequence[Expr], operands: dict[Expr, Expr]) -> tuple[Expr, ...]:
    known = all(x.kind is not Kind.ANY for x in operands.values())
    return typed(roots, operands) if known else substitute(roots, operands)


def _is_built_in(body: Callable[..., Any]) -> bool:
    return str(getattr(body, "__module__", "")).startswith("nnlayers.")


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


def _private_leaves(leaves: Sequence[Expr]) -> list[Expr]:
    """A body gets leaves of its own, so that any taken from another formula stand out."""
    return [node("parameter", (), leaf.kind, object()) for leaf in leaves]


def _over(results: Sequence[Expr], own: list[Expr], leaves: list[Expr]) -> tuple[Expr, ...]:
    """`results`, checked, with `leaves` in place of the body's `own`."""
    check_size(results)
    replacements = dict(zip(own, leaves, strict=True))
    if any(e.op == "parameter" and e not in replacements for e in walk(results)):
        raise FormulaError("it uses a value of another formula: pass that as an argument")
    return substitute(results, replacements)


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
