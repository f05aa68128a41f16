"""Falling back to the NumPy reference: when that counts as one, and telling the user."""

from __future__ import annotations

import warnings

from nnlayers.graph.function import Function
from nnlayers.graph.memory import HOST
from nnlayers.plan.stage import Stage

_warned: set[str] = set()


class RunsOnHost:
    """A base for a Function that is meant to run on the host under every context."""


class FastReference:
    """A base for a Function whose `forward` is a tuned library call, which suits the CPU."""


def prefers_reference(function: Function) -> bool:
    return isinstance(function, FastReference) and function.context.memory is HOST


def report_fallback(stage: Stage) -> None:
    """Raise or warn, as the context asks, if `stage` runs on the reference in place of a kernel."""
    function, context = stage.function, stage.function.context
    if stage.extension != "numpy" or context.extension == "numpy" or not stage.origins:
        return
    if function.name == "Copy" or isinstance(function, RunsOnHost) or prefers_reference(function):
        return
    missing = f"{function.name} has no {context.extension} kernel for {context.type_config} inputs"
    if not context.fallback:
        shapes = ", ".join(str(ref.shape) for ref in stage.inputs)
        raise NotImplementedError(f"{missing} of shapes {shapes}, and fallback=False")
    if context.memory is not HOST and function.name not in _warned:
        _warned.add(function.name)
        warnings.warn(f"{missing}, so it runs on the host, which is slow", stacklevel=2)
