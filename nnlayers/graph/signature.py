"""A Python function's parameters: which of them are inputs, and what a call gives to each."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from typing import Any

from nnlayers.graph.variable import Variable


class Binder:
    """As `Signature.bind` with `apply_defaults`, which are too slow to run for every node."""

    def __init__(self, signature: inspect.Signature) -> None:
        self._signature = signature
        parameters = signature.parameters.values()
        self._defaults = {p.name: p.default for p in parameters}
        self._positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        #: The forms of call that are known to be valid: a count of arguments, then the keywords.
        self._valid: set[tuple[object, ...]] = set()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value, in the order of the signature."""
        count = len(self._positional)
        form = (min(len(args), count + 1), *kwargs)
        if form not in self._valid:
            self._signature.bind(*args, **kwargs)
            self._valid.add(form)
        values = self._defaults | kwargs
        values.update(zip(self._positional, args, strict=False))
        if self.variadic:
            values[self.variadic] = args[count:]
        return values


def input_parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """The parameters that take a Variable, each with whether it also takes None."""
    hints = typing.get_type_hints(function)
    hints.pop("return", None)
    options = {name: typing.get_args(hint) or (hint,) for name, hint in hints.items()}
    return {name: type(None) in kinds for name, kinds in options.items() if Variable in kinds}
