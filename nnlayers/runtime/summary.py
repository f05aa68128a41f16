"""`nn.summary`: a graph's layers, shapes, parameters and arithmetic, with nothing computed."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from typing import NamedTuple

from nnlayers.graph.context import CONTEXT
from nnlayers.graph.function import BUILDER, Function, Variables
from nnlayers.graph.node import Node
from nnlayers.graph.spec import Shape
from nnlayers.graph.storage import Storage
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Assemble, View
from nnlayers.parameter import get_parameters
from nnlayers.runtime.report import CountsFlops, flops_of
from nnlayers.runtime.step import output_variables

__all__ = ["Layer", "Summary", "summary"]


class Layer(NamedTuple):
    function: str
    #: The scope of its parameters.
    scope: str
    shapes: tuple[Shape, ...]
    #: The elements of the parameters that no earlier layer uses, and of the trainable among them.
    parameters: int
    trainable: int
    flops: int


class Summary(list[Layer]):
    """One row for each function. It prints as a table."""

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self)

    @property
    def trainable(self) -> int:
        return sum(layer.trainable for layer in self)

    @property
    def flops(self) -> int:
        return sum(layer.flops for layer in self)

    def __repr__(self) -> str:
        rows = [("Function", "Scope", "Output", "Parameters", "FLOPs")]
        for function, scope, shapes, parameters, _, flops in self:
            output = ", ".join(map(str, shapes[:3])) + (", ..." if shapes[3:] else "")
            rows.append(
                (function, scope, output, f"{parameters:,}" if parameters else "", f"{flops:,}")
            )
        rows.append(("Total", "", "", f"{self.parameters:,}", f"{self.flops:,}"))
        rows.append(("Trainable", "", "", f"{self.trainable:,}", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{side}{width}" for side, width in zip("<<<>>", widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
        rule = "-" * len(lines[0])
        return "\n".join([lines[0], rule, *lines[1:-2], rule, *lines[-2:]])


class _Counter(Tracer):
    flops = 0

    def apply(self, call: Function, inputs: Variables) -> Variables:
        function, input_specs, specs = call._prepared(CONTEXT.get(), inputs)
        if function._overrides("expand") and not isinstance(function, CountsFlops):
            return tuple(function.expand(inputs))
        if inputs and not isinstance(function, (View, Assemble)):
            self.flops += flops_of(function, input_specs, specs)
        return self.add_node(call, function, inputs, specs)


def _flops(node: Node) -> int:
    counter = _Counter()
    with BUILDER.scope(counter), CONTEXT.scope(node.context):
        counter.call(node._call, [Variable._blank(x.shape, x.dtype) for x in node.inputs])
    return counter.flops


def summary(outputs: Variable | Iterable[Variable]) -> Summary:
    """The functions behind `outputs`, in the order in which they run.

    Parameters are the leaves that are in the current scope or need a gradient. FLOPs are those of
    one forward on the whole batch: two for each term of a product or a convolution, and one for
    each element of a formula or a reduction.
    """
    roots = output_variables(outputs, "summary")
    names = {x._data._storage: name for name, x in get_parameters(grad_only=False).items()}
    counted: set[Storage] = set()
    layers = Summary()
    for node in ordered_nodes(roots):
        leaves = {x._data._storage: x for x in node.inputs if x.parent is None}
        new = [x for s, x in leaves.items() if s not in counted and (s in names or x.need_grad)]
        counted.update(x._data._storage for x in new)
        scopes = [posixpath.dirname(names[storage]) for storage in leaves if storage in names]
        layers.append(
            Layer(
                node.name,
                posixpath.commonpath(scopes or [""]),
                tuple(y.shape for y in node.outputs),
                sum(x.size for x in new),
                sum(x.size for x in new if x.need_grad),
                _flops(node),
            )
        )
    return layers
