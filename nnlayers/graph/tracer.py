"""Builds the private graph inside an expansion, and collects the state that it overwrites."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nnlayers.graph.context import CONTEXT
from nnlayers.graph.function import BUILDER, Function, Specs, Variables, as_variable
from nnlayers.graph.node import Node
from nnlayers.graph.variable import Variable


class Tracer:
    """Inlines whatever has an expansion, and computes nothing."""

    def __init__(self) -> None:
        #: The latest value of each Variable that has been overwritten.
        self.state: dict[Variable, Variable] = {}

    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        variables = tuple(map(as_variable, inputs))
        if getattr(function, "_inlines", False):
            # Not yet looked up, so that the expansion can overwrite its own arguments.
            inlined = function._copy()
            inlined.context = CONTEXT.get()
            return tuple(inlined.expand(variables))
        return self.apply(function, tuple(self.state.get(x, x) for x in variables))

    def apply(self, call: Function, inputs: Variables) -> Variables:
        function, _, specs = call._prepared(CONTEXT.get(), inputs)
        return self.add_node(call, function, inputs, specs)

    def add_node(
        self, call: Function, function: Function, inputs: Variables, specs: Specs
    ) -> Variables:
        results = tuple(Variable._symbol(spec.shape, spec.dtype) for spec in specs)
        Node(call, function, inputs)._adopt(results)
        return results

    @contextmanager
    def isolated(self, state: Mapping[Variable, Variable]) -> Iterator[dict[Variable, Variable]]:
        """Start from `state`, which is yielded as it changes, and undo every write afterwards."""
        outer, self.state = self.state, dict(state)
        try:
            yield self.state
        finally:
            self.state = outer


def current_tracer() -> Tracer:
    tracer = BUILDER.get()
    if not isinstance(tracer, Tracer):
        raise RuntimeError("state can be written only inside a Function's expansion")
    return tracer
