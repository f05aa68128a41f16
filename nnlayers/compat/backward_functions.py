"""`nnabla.backward_functions`: rules by which `nnabla.grad` differentiates PythonFunctions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from nnlayers.function import _GRAPH_RULES, PythonFunction
from nnlayers.graph import differentiate
from nnlayers.graph.function import Gradients, Variables
from nnlayers.graph.variable import Variable

__all__ = ["register", "registry"]

registry: dict[str, Callable[..., Any]] = {}


def register(func_name: str, func: Callable[..., Any]) -> None:
    """Let `func` build the gradients of the PythonFunctions named `func_name`.

    It takes `(grad_inputs, inputs, input_shapes, outputs, output_shapes)` or, as in older
    scripts, one list of the gradients and the inputs; and the function's `args` as keywords.
    """
    registry[func_name] = func


def _apply(
    function: PythonFunction, grads: Variables, inputs: Variables, outputs: Variables
) -> Gradients:
    rule, settings = registry[function.name], getattr(function, "args", None) or {}
    if len(inspect.signature(rule).parameters.keys() - settings.keys()) < 5:
        found = rule([*grads, *inputs], **settings)
    else:
        input_shapes, output_shapes = ([x.shape for x in side] for side in (inputs, outputs))
        found = rule([*grads], [*inputs], input_shapes, [*outputs], output_shapes, **settings)
    return tuple(found) if isinstance(found, (tuple, list)) else (found,)


@functools.wraps(differentiate.grad)
def grad(*args: Any, **kwargs: Any) -> list[Variable]:
    # Only here: `backward` goes on using `backward_impl`, which a rule need not match in full.
    with _GRAPH_RULES.scope(dict.fromkeys(registry, _apply)):
        return differentiate.grad(*args, **kwargs)
