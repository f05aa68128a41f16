"""LayerGraph: a layer or its gradient, expanded once into a pure function of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import Context, auto_forward, context_scope, no_grad, recompute
from nnlayers.graph.differentiate import pull_back
from nnlayers.graph.elementwise import Arange, Elementwise, cast, full
from nnlayers.graph.function import BUILDER, Variables
from nnlayers.graph.node import Node
from nnlayers.graph.spec import Spec, is_float
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Assemble, View, detach, reshape, window

#: Backward computes these again, since they fuse into its kernels.
_CHEAP = (Elementwise, Arange, View, Assemble)
_NO_VALUES = (
    "nn.to_torch traces a layer with shapes and no values, so neither its Python code nor the "
    "shape of a result can depend on values"
)


@dataclass(frozen=True, eq=False)
class LayerGraph:
    """It writes no state, so a gradient can compute again whatever it needs of the layer."""

    name: str
    context: Context
    inputs: Variables
    outputs: Variables
    #: Whether its last input is a random key, which is not among the layer's arguments.
    draws: bool = False
    #: Intermediate values that it computes after the outputs, and that its gradients take.
    saved: Variables = ()

    @property
    def results(self) -> Variables:
        return self.outputs + self.saved

    def gradient(self, seeded: Sequence[int], wanted: Sequence[int]) -> LayerGraph:
        """The `wanted` inputs' gradients, from the inputs, `saved` and the `seeded` outputs'."""
        with building(self.context), BUILDER.scope(Tracer()):
            ys, xs = [self.outputs[i] for i in seeded], [self.inputs[i] for i in wanted]
            seeds = tuple(map(placeholder, ys))
            found = pull_back(list(zip(ys, seeds, strict=True)), xs)
            gradients = tuple(
                full(x.shape, 0, x.dtype) if g is None else cast(g, x.dtype)
                for x, g in zip(xs, found, strict=True)
            )
        return LayerGraph(self.name, self.context, self.inputs + self.saved + seeds, gradients)

    def saving(self, wanted: Sequence[int]) -> LayerGraph:
        """This graph, with the costly values that the `wanted` inputs' gradients read as `saved`.

        One that is larger than every input and output, as attention's scores are, is left out.
        """
        floats = [i for i, y in enumerate(self.outputs) if is_float(y.dtype)]
        try:
            stack = list(self.gradient(floats, wanted).outputs)
        except NotImplementedError:  # A function has no gradient, which is for backward to say.
            return self
        costly = {n for n in ordered_nodes(self.outputs) if not isinstance(n.function, _CHEAP)}
        largest = max(x.size for x in self.inputs + self.outputs)
        saved: dict[int, Variable] = {}
        seen: set[Node] = set()
        while stack:
            x = stack.pop()
            if x.parent in costly and x.size <= largest:
                saved[id(x)] = x
            elif x.parent is not None and x.parent not in seen:
                seen.add(x.parent)
                stack += x.parent.inputs
        return replace(self, saved=tuple(saved.values()))

    def instantiate(self, offsets: Sequence[int]) -> tuple[Variables, Variables]:
        """The leaves and roots of a graph to plan.

        Each input starts `offsets` bytes into its leaf, which tells the plan how it is aligned.
        """
        leaves = tuple(
            Variable._blank((offset // x.dtype.itemsize + x.size,), x.dtype)
            for x, offset in zip(self.inputs, offsets, strict=True)
        )
        with building(self.context):
            return leaves, _as_tuple(_Instance(self)(*leaves))


class _Instance(Composite):
    def __init__(self, graph: LayerGraph) -> None:
        self.graph = graph

    @property
    def name(self) -> str:
        return self.graph.name

    def expand(self, inputs: Variables) -> Variables:
        graph = self.graph
        shaped = [
            reshape(window(flat, slice(flat.size - x.size, None)), x.shape)
            for flat, x in zip(inputs, graph.inputs, strict=True)
        ]
        results = rebuilt(graph.results, graph.inputs, shaped, call_again)
        return tuple(cast(y, like.dtype) for y, like in zip(results, graph.results, strict=True))


@contextmanager
def building(context: Context) -> Iterator[None]:
    """Inside the `with` block, none of the user's own modes applies."""
    with context_scope(context), auto_forward(False), no_grad(False), recompute(False):
        yield


def placeholder(like: Spec | Variable) -> Variable:
    x = Variable._blank(like.shape, like.dtype)
    x._data._storage.clear(_NO_VALUES)
    return x.apply(need_grad=is_float(like.dtype))


def rebuilt(
    outputs: Variables,
    old: Sequence[Variable],
    new: Sequence[Variable],
    call: Callable[[Node, Variables], Variables],
) -> Variables:
    """`outputs` with `new` in place of `old`. `call` gives each node's new results."""
    replaced = dict(zip(map(id, old), new, strict=True))
    results: dict[Node, Variables] = {}

    def twin(x: Variable) -> Variable:
        if id(x) in replaced or x.parent is None:
            return replaced.get(id(x), x)
        y = results[x.parent][x.parent._position(x)]
        return detach(y) if x._need_grad is False else y

    for node in ordered_nodes(outputs):
        with context_scope(node.context):
            results[node] = call(node, tuple(map(twin, node.inputs)))
    return tuple(map(twin, outputs))


def call_again(node: Node, sources: Variables) -> Variables:
    return _as_tuple(node._call(*sources))


def _as_tuple(results: Any) -> Variables:
    return results if isinstance(results, tuple) else (results,)
