"""LayerGraph: a layer or its gradient, expanded once into a pure function of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import Context, auto_forward, context_scope, no_grad, recompute
from nnlayers.graph.differentiate import pull_back
from nnlayers.graph.elementwise import Arange, Elementwise, cast, full
from nnlayers.graph.function import BUILDER, Specs, Variables
from nnlayers.graph.node import Node
from nnlayers.graph.spec import Spec, is_float
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias, Assemble, Reshape, View, detach, reshape, window
from nnlayers.plan.choose import Chooser
from nnlayers.plan.job import Job, Keep, Options
from nnlayers.plan.lower import lower
from nnlayers.plan.ops import Value
from nnlayers.plan.simplify import remove_dead
from nnlayers.plan.trace import Trace
from nnlayers.pytorch.residuals import MissingResidualError, Residual, reading_saved, residuals_in

_OPTIONS = Options(forward=Keep.NONE, hot=True, saves_state=False)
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
    #: Further such values that no node shows, each with a placeholder of its shape and type.
    residuals: Mapping[Residual, Variable] = field(default_factory=dict)
    #: The position of the output with the same elements, for those of both kinds that have one.
    among_outputs: Mapping[Variable, int] = field(default_factory=dict)

    @property
    def kept(self) -> Variables:
        return (*self.saved, *self.residuals.values())

    @property
    def results(self) -> Variables:
        """The outputs, and then what is kept besides."""
        return self.outputs + tuple(y for y in self.kept if y not in self.among_outputs)

    def gradient(self, seeded: Sequence[int], wanted: Sequence[int]) -> LayerGraph:
        """The `wanted` inputs' gradients, from the inputs, `kept` and the `seeded` outputs'."""
        inputs = self.inputs + self.kept + tuple(placeholder(self.outputs[i]) for i in seeded)
        with building(self.context), BUILDER.scope(Tracer()):
            gradients = _as_tuple(_Gradient(self, seeded, wanted)(*inputs))
        return LayerGraph(self.name, self.context, inputs, gradients)

    def saving(self, wanted: Sequence[int]) -> LayerGraph:
        """This graph, with the costly values that the `wanted` inputs' gradients read as `kept`.

        One that is larger than every input and output is left out.
        """
        largest = max(x.size for x in self.inputs + self.outputs)
        costly = (n for n in ordered_nodes(self.outputs) if not isinstance(n.function, _CHEAP))
        offered = tuple(y for node in costly for y in node.outputs if y.size <= largest)
        floats = [i for i, y in enumerate(self.outputs) if is_float(y.dtype)]
        if not (offered and floats):
            return self
        # Only the planner knows what is read, since it may fuse several functions into attention.
        residuals = {r: y for r, y in self._all_residuals().items() if y.size <= largest}
        gradient = replace(self, saved=offered, residuals=residuals).gradient(floats, wanted)
        leaves, trace = gradient.instantiate([0] * len(gradient.inputs))
        try:
            read = set(remove_dead(lower(trace, native=True)[0]).loads.values())
        except NotImplementedError:  # A function has no gradient, which is for backward to say.
            return self
        slots = (trace.slots[leaf._data._storage] for leaf in leaves[len(self.inputs) :])
        is_read = [slot in read for slot in slots]
        residuals = dict(compress(residuals.items(), is_read[len(offered) :]))
        saving = replace(self, saved=tuple(compress(offered, is_read)), residuals=residuals)
        return replace(saving, among_outputs=saving._kept_outputs()) if saving.kept else saving

    def _kept_outputs(self) -> dict[Variable, int]:
        _, trace = self.instantiate([0] * len(self.inputs))
        graph, _ = lower(trace, native=True)
        reshapes = (op for op in graph.ops if isinstance(op.function, Reshape))
        reshaped = {op.outputs[0]: op.inputs[0] for op in reshapes}
        stored = {slot: copy.inputs[0] for slot, copy in graph.stores}

        def array(root: Variable) -> Value:
            value = stored[trace.slots[root._data._storage]]
            while value in reshaped:
                value = reshaped[value]
            return value

        arrays, count = list(map(array, trace.job.roots)), len(self.outputs)
        firsts = zip(self.kept, map(arrays.index, arrays[count:]), strict=True)
        return {y: i for y, i in firsts if i < count}

    def _all_residuals(self) -> dict[Residual, Variable]:
        instance = _Instance(self)
        lower(self._traced(instance, [0] * len(self.inputs))[1], native=True)
        return {r: placeholder(Spec(y.shape, y.dtype)) for r, y in instance.found.items()}

    def instantiate(self, offsets: Sequence[int]) -> tuple[Variables, Trace]:
        """The leaves of a graph to plan, and its trace, whose roots are the results.

        Each input starts `offsets` bytes into its leaf, which tells the plan how it is aligned.
        """
        return self._traced(_Instance(self), offsets)

    def _traced(self, instance: _Instance, offsets: Sequence[int]) -> tuple[Variables, Trace]:
        leaves = tuple(
            Variable._blank((offset // x.dtype.itemsize + x.size,), x.dtype)
            for x, offset in zip(self.inputs, offsets, strict=True)
        )
        with building(self.context):
            roots = _as_tuple(instance(*leaves))
        return leaves, Trace(Job(roots, _OPTIONS))


class _Instance(Composite):
    def __init__(self, graph: LayerGraph) -> None:
        self.graph = graph
        #: The residuals of its latest expansion. Its copies share this.
        self.found: dict[Residual, Value] = {}

    @property
    def name(self) -> str:
        return self.graph.name

    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(y.shape, y.dtype) for y in self.graph.results)

    def expand(self, inputs: Variables) -> Variables:
        graph, chooser = self.graph, BUILDER.get()
        assert isinstance(chooser, Chooser)
        self.found.clear()
        # As in a gradient, an Alias hides each input's origin, so that both pick the same kernels.
        shaped = [
            Alias()(reshape(window(flat, slice(flat.size - x.size, None)), x.shape))
            for flat, x in zip(inputs, graph.inputs, strict=True)
        ]
        call = functools.partial(_call_noting, chooser, self.found)
        results = rebuilt(graph.outputs + graph.saved, graph.inputs, shaped, call)
        if not self.found.keys() >= graph.residuals.keys():
            raise MissingResidualError
        results += tuple(chooser.symbol(self.found[residual]) for residual in graph.residuals)
        count = len(graph.outputs)
        apart = (x not in graph.among_outputs for x in graph.kept)
        results = (*results[:count], *compress(results[count:], apart))
        return tuple(cast(y, like.dtype) for y, like in zip(results, graph.results, strict=True))


class _Gradient(Composite):
    """It stays one node until it is planned, so that the planner sees the layer's forward first."""

    def __init__(self, graph: LayerGraph, seeded: Sequence[int], wanted: Sequence[int]) -> None:
        self.graph, self.seeded, self.wanted = graph, seeded, wanted

    def setup(self, inputs: Specs) -> Specs:
        return tuple(inputs[i] for i in self.wanted)

    def expand(self, inputs: Variables) -> Variables:
        graph, count, chooser = self.graph, len(self.graph.inputs), BUILDER.get()
        assert isinstance(chooser, Chooser)
        saved = dict(zip(map(id, graph.saved), inputs[count:], strict=False))
        start, found = len(chooser.ops), dict[Residual, Value]()

        def call(node: Node, sources: Variables) -> Variables:
            results = _call_noting(chooser, found, node, sources)
            # The planner may take a reshape straight from attention's result, past its source.
            if isinstance(node.function, Reshape) and id(node.inputs[0]) in saved:
                saved[id(node.outputs[0])] = reshape(saved[id(node.inputs[0])], results[0].shape)
            for old, new in zip(node.outputs, results, strict=True):
                if id(old) in saved:  # It keeps its gradient, and is not computed again.
                    chooser.values[new] = chooser.value(cast(saved[id(old)], new.dtype))
            return results

        operands = [Alias()(x) for x in inputs[:count]]
        ys = rebuilt(graph.outputs, graph.inputs, operands, call)
        seeds = zip((ys[i] for i in self.seeded), inputs[count + len(graph.kept) :], strict=True)
        xs = [operands[i] for i in self.wanted]
        gradients = tuple(
            full(x.shape, 0, x.dtype) if g is None else cast(g, x.dtype)
            for x, g in zip(xs, pull_back(list(seeds), xs), strict=True)
        )
        given = zip(graph.residuals, inputs[count + len(graph.saved) :], strict=False)
        if kept := {found[r]: chooser.value(x) for r, x in given if r in found}:
            chooser.ops[start:] = reading_saved(chooser.ops[start:], kept)
        return gradients


def _call_noting(
    chooser: Chooser, found: dict[Residual, Value], node: Node, sources: Variables
) -> Variables:
    start = len(chooser.ops)
    results = call_again(node, sources)
    found.update(residuals_in(node, chooser.ops[start:]))
    return results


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
