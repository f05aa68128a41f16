"""What every parametric function shares: its scope, and the making of its parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from nnlayers.graph.variable import Variable
from nnlayers.parameter import Initializer, call_in_scope, get_parameter_or_create

__all__ = ["get_parameter_or_create", "parametric_function_api"]

R = TypeVar("R")
Transform = Callable[[Variable], Variable] | None
Initializers = Mapping[str, Initializer] | None


def parametric_function_api(
    scope_name: Any = None, param_desc: Any = None
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Run a layer in the scope `name/scope_name`, where `name` is a new last argument."""

    def decorate(layer: Callable[..., R]) -> Callable[..., R]:
        signature = inspect.signature(layer)
        count = len(signature.parameters)

        @functools.wraps(layer)
        def scoped(*args: Any, name: str | None = None, **kwargs: Any) -> R:
            if len(args) == count + 1:
                args, name = args[:-1], args[-1]
            path = f"{name or ''}/{scope_name or layer.__name__}"
            return call_in_scope(path, layer, *args, **kwargs)

        parameters = list(signature.parameters.values())
        if all(p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "name" for p in parameters):
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter("name", kind, default=None))
            vars(scoped)["__signature__"] = signature.replace(parameters=parameters)
        return scoped

    return decorate


def trainable(
    name: str,
    shape: Sequence[float],
    initializer: Initializer,
    fixed: bool,
    apply: Transform = None,
) -> Variable:
    """A trainable parameter, frozen for this use if `fixed`, and passed through `apply`."""
    parameter = get_parameter_or_create(name, shape, initializer, True, not fixed)
    return parameter if apply is None else apply(parameter)


def untrainable(name: str, shape: Sequence[float], initializer: Initializer = None) -> Variable:
    """A parameter that solvers do not see, by default zeros."""
    return get_parameter_or_create(name, shape, initializer, need_grad=False)
