"""LayerGraph: the graph of a layer, or of its gradient, as a pure function of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import Context, auto_forward, context_scope, no_grad, recompute
from nnlayers.graph.differentiate import grad
from nnlayers.graph.elementwise import cast, copier
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Variables
from nnlayers.graph.node import Node
from nnlayers.graph.random import THREAD_STATE, Seed
from nnlayers.graph.spec import Spec, is_float
from nnlayers.graph.storage import tick
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import broadcast, reshape, window
from nnlayers.ir.expression import Int
from nnlayers.parameter import ParameterName, parameter_scope

#: The last input of a layer that draws random numbers: a generator's key and counter.
KEY = Spec((2,), np.int64)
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
    #: Whether its last input is a `KEY` that is not among the layer's arguments.
    draws: bool = False

    def gradient(self, seeded: Sequence[int], wanted: Sequence[int]) -> LayerGraph:
        """From the inputs and the `seeded` outputs' gradients to the `wanted` inputs' gradients."""
        with _building(self.context):
            ys, xs = [self.outputs[i] for i in seeded], [self.inputs[i] for i in wanted]
            seeds = tuple(map(_placeholder, ys))
            pairs = zip(xs, grad(ys, xs, seeds), strict=True)
            results = tuple(broadcast(cast(g, x.dtype), x.shape) for x, g in pairs)
        return LayerGraph(self.name, self.context, self.inputs + seeds, results)

    def instantiate(self, offsets: Sequence[int]) -> tuple[Variables, Variables]:
        """The leaves and roots of a graph to plan, in which each root has memory of its own.

        Each input starts `offsets` bytes into its leaf, which tells the plan how it is aligned.
        """
        with _building(self.context):
            leaves, inputs = [], []
            for x, offset in zip(self.inputs, offsets, strict=True):
                start = offset // x.dtype.itemsize
                leaves.append(Variable._blank((start + x.size,), x.dtype))
                elements = window(leaves[-1], slice(start, None)) if start else leaves[-1]
                inputs.append(reshape(elements, x.shape))
            roots = list(_copy(self.outputs, self.inputs, inputs, _call_again))
            taken = {x._data._storage for node in ordered_nodes(roots) for x in _leaves_of(node)}
            taken |= {x._data._storage for x in leaves}
            for i, (y, original) in enumerate(zip(roots, self.outputs, strict=True)):
                if y.parent is None or y._data._storage in taken or y.dtype != original.dtype:
                    roots[i] = copier(y.dtype, original.dtype)(y)
                taken.add(roots[i]._data._storage)
        return tuple(leaves), tuple(roots)


def trace(
    layer: Callable[..., Any], name: str, context: Context, specs: Sequence[Spec]
) -> LayerGraph:
    """The trace of `layer`, which takes one Variable for each of `specs`."""
    started = tick()
    # In a scope of its own, a layer that is refused leaves no parameters behind.
    with _building(context), parameter_scope("", {}):
        inputs = tuple(map(_placeholder, specs))
        returned = layer(*inputs)
        outputs = tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)
        if not outputs or not all(isinstance(y, Variable) for y in outputs):
            raise TypeError(f"{name} must return a Variable or a tuple of them, got {returned!r}")
        nodes = ordered_nodes(outputs)
        writers = [node for node in nodes if node._writes]
        for node in writers:
            _refuse_state(name, node)
        leaves = [x for node in nodes for x in _leaves_of(node)]
        for x in leaves + [y for y in outputs if y.parent is None]:
            if not any(x is own for own in inputs):
                _refuse_outside_value(name, x, started)
        if not writers:
            return LayerGraph(name, context, inputs, outputs)

        key = _placeholder(KEY)

        def call(node: Node, sources: Variables) -> Variables:
            if not node._writes:
                return _call_again(node, sources)
            # With a key each, draws do not depend on which others a gradient repeats.
            own = _nth_key(key, n=writers.index(node))
            return (*_as_tuple(_Drawing(node.function)(*sources, own)), own)

        return LayerGraph(name, context, (*inputs, key), _copy(outputs, inputs, inputs, call), True)


@contextmanager
def _building(context: Context) -> Iterator[None]:
    with context_scope(context), auto_forward(False), no_grad(False), recompute(False):
        yield


def _placeholder(like: Spec | Variable) -> Variable:
    x = Variable._blank(like.shape, like.dtype)
    x._data._storage.clear(_NO_VALUES)
    return x.apply(need_grad=is_float(like.dtype))


def _leaves_of(node: Node) -> list[Variable]:
    return [x for x in node.inputs if x.parent is None]


def _refuse_state(name: str, node: Node) -> None:
    if any(isinstance(value, Seed) for value in node.arguments.values()):
        raise ValueError(
            f"{name} gives {node.name} a seed, but under nn.to_torch random numbers follow "
            "torch.manual_seed: leave the seed out"
        )
    if any(node._sources[i] is not THREAD_STATE.get() for i in node._writes):
        raise ValueError(
            f"{name} calls {node.name}, which writes state, and nn.to_torch cannot change a "
            "tensor: return the new values instead"
        )


def _refuse_outside_value(name: str, x: Variable, started: int) -> None:
    """A leaf that the layer filled itself is a constant. Any other could change unseen."""
    if isinstance(x.name, ParameterName) or x.need_grad:
        raise ValueError(
            f"{name} uses the nnlayers parameter {x!r}, which PyTorch could not train: make it a "
            "torch.nn.Parameter, and pass that as an argument"
        )
    if x._data._storage.written < started:
        raise ValueError(
            f"{name} uses {x!r}, which is not among its arguments: pass it as a tensor, or as a "
            "NumPy array if it is a constant"
        )


@elementwise
def _nth_key(key: Int, *, n: int) -> Int:
    return key + n


class _Drawing(Composite):
    """A random function that takes its generator's state as a last input, and leaves it as is."""

    def __init__(self, function: Any) -> None:
        self.function = function

    @property
    def name(self) -> str:
        return str(self.function.name)

    def expand(self, inputs: Variables) -> Variables:
        return tuple(self.function._expand_on(inputs)[0])


def _as_tuple(results: Any) -> Variables:
    return results if isinstance(results, tuple) else (results,)


def _call_again(node: Node, sources: Variables) -> Variables:
    return _as_tuple(node._call(*sources))


def _copy(
    outputs: Variables,
    old: Sequence[Variable],
    new: Sequence[Variable],
    call: Callable[[Node, Variables], Variables],
) -> Variables:
    """`outputs` with `new` leaves in place of `old`. `call` gives each node's new results."""
    leaves = dict(zip(map(id, old), new, strict=True))
    results: dict[Node, Variables] = {}

    def twin(x: Variable) -> Variable:
        node = x.parent
        return leaves.get(id(x), x) if node is None else results[node][node._position(x)]

    for node in ordered_nodes(outputs):
        with context_scope(node.context):
            results[node] = call(node, tuple(map(twin, node.inputs)))
        for y, original in zip(results[node], node.outputs, strict=False):
            y._need_grad = original._need_grad
    return tuple(map(twin, outputs))
