"""`@operation`: a Python function of other Functions, as one named node of the user's graph."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import BUILDER, Variables
from nnlayers.graph.keys import immutable
from nnlayers.graph.known_calls import KnownCalls, split_call
from nnlayers.graph.random import Seed
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.signature import Binder, input_parameters
from nnlayers.graph.spec import is_float
from nnlayers.graph.stencil import Opaque
from nnlayers.graph.tracer import Tracer
from nnlayers.ir.expression import Expr

P = ParamSpec("P")
R = TypeVar("R")


class _Definition(Opaque):
    def __init__(self, body: Callable[..., Any], type_name: str) -> None:
        self.body, self.type_name = body, type_name
        self.binder = Binder(inspect.signature(body))
        #: The inputs, each with whether it may be None.
        self.inputs = input_parameters(body)
        hints = typing.get_type_hints(body)
        self.always_tuple = typing.get_origin(hints.pop("return", None)) is tuple
        self.known_calls = KnownCalls()
        self.numbers = {name for name, hint in hints.items() if hint is float}

    def _identity(self) -> tuple[Any, ...]:
        return (self.body,)


class Operation(Composite):
    """One call of an `@operation`. `given` names the parameter that each input fills."""

    def __init__(
        self, definition: _Definition, given: tuple[str, ...], settings: tuple[tuple[str, Any], ...]
    ) -> None:
        self.definition, self.given, self.settings = definition, given, settings

    @property
    def name(self) -> str:
        return self.definition.type_name

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.settings)

    @property
    def _replays_trace(self) -> bool:
        return self.definition.body.__module__.startswith("nnlayers.")

    def expand(self, inputs: Variables) -> Variables:
        definition, starred = self.definition, self.definition.binder.variadic
        pairs = list(zip(self.given, inputs, strict=True))
        variadic = [x for name, x in pairs if name == starred]
        named = dict.fromkeys(definition.inputs.keys() - {starred})
        named.update((name, x) for name, x in pairs if name != starred)
        result = definition.body(*variadic, **named, **dict(self.settings))
        outputs = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        # An input that is only moved still comes out in the compute type.
        context = CONTEXT.get()
        kept = (context.dtype, context.wide_dtype)
        return tuple(
            cast(y, context.dtype) if is_float(y.dtype) and y.dtype not in kept else y
            for y in outputs
        )


def operation(
    type_name: str, in_formula: Callable[..., Any] | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make each call of the function one node named `type_name`, which a plan expands.

    The parameters of type `Variable` are the node's inputs, and the rest its arguments. The
    body sees shapes but no values, and runs again for each plan. Errors that it raises are
    prefixed with the function's name. Several results come back as a tuple. Called inside a
    formula, it is `in_formula` instead.
    """

    def decorate(body: Callable[P, R]) -> Callable[P, R]:
        # Evaluating every operation's annotations at once would slow the import.
        define = functools.cache(lambda: _Definition(body, type_name))

        @functools.wraps(body)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            form, inputs = split_call(args, kwargs)
            if in_formula and form is None and Expr in map(type, (*args, *kwargs.values())):
                return in_formula(*args, **kwargs)
            definition, builder = define(), BUILDER.get()
            nested = isinstance(builder, Tracer)
            try:
                function = None if nested else definition.known_calls.get(form)
                if function is None:
                    function, bound = _bind(definition, args, kwargs, nested)
                    if not nested:
                        definition.known_calls.add(form, inputs, function, bound)
                    inputs = bound
                outputs = builder.call(function, inputs)
            except (ValueError, TypeError) as error:
                prefix = f"{body.__name__.lstrip('_')}: "
                if not nested and error.args and not str(error).startswith(prefix):
                    error.args = (prefix + str(error), *error.args[1:])
                raise
            return outputs if definition.always_tuple or len(outputs) > 1 else outputs[0]

        vars(call)["_in_formula"] = in_formula
        OPERATIONS[type_name] = call
        return call

    return decorate


def _bind(
    definition: _Definition, args: tuple[Any, ...], kwargs: dict[str, Any], nested: bool
) -> tuple[Operation, list[Any]]:
    binder = definition.binder
    given, inputs, settings = [], [], []
    for name, value in binder.bind(args, kwargs).items():
        if name not in definition.inputs:
            if name in definition.numbers and isinstance(value, (list, tuple)):
                raise TypeError(f"{name} must be a number, got {value}")
            fresh_seed = name == "seed" and not nested and value != -1
            settings.append((name, Seed(value) if fresh_seed else immutable(value)))
            continue
        for x in value if name == binder.variadic else (value,):
            if isinstance(x, Expr):
                raise TypeError(
                    "a formula can call only elementwise functions: apply this one outside it"
                )
            if x is not None:
                given.append(name)
                inputs.append(x)
            elif not definition.inputs[name]:
                raise TypeError(f"{name} must be a Variable, got None")
    return Operation(definition, tuple(given), tuple(settings)), inputs
