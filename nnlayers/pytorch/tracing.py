"""Calls a user's layer on placeholders, and refuses one that is not a pure function of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import Context
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import BUILDER, Variables
from nnlayers.graph.node import Node
from nnlayers.graph.random import THREAD_STATE, Seed
from nnlayers.graph.spec import Spec
from nnlayers.graph.storage import tick
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import Int
from nnlayers.parameter import ParameterName, parameter_scope
from nnlayers.pytorch.layer_graph import LayerGraph, building, call_again, placeholder, rebuilt

#: The last input of a layer that draws random numbers: a generator's key and counter.
KEY = Spec((2,), np.int64)


def trace(
    layer: Callable[..., Any], name: str, context: Context, specs: Sequence[Spec]
) -> LayerGraph:
    """The graph of `layer`, which takes one Variable for each of `specs`."""
    started, inputs, key = tick(), tuple(map(placeholder, specs)), placeholder(KEY)
    # In a scope of its own, a layer that is refused leaves no parameters behind.
    with building(context), parameter_scope("", {}):
        returned = layer(*inputs)
        outputs = tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)
        if not outputs or not all(isinstance(y, Variable) for y in outputs):
            raise TypeError(f"{name} must return a Variable or a tuple of them, got {returned!r}")
        writers = [node for node in ordered_nodes(outputs) if node._writes]
        for node in writers:
            _refuse_state(name, node)
        outputs = _expanded(outputs, writers, key)

    inputs += (key,) if writers else ()
    own = set(map(id, inputs))
    for x in (*outputs, *(x for node in ordered_nodes(outputs) for x in node.inputs)):
        if x.parent is None and id(x) not in own:
            _refuse_outside_value(name, x, started)
    return LayerGraph(name, context, inputs, outputs, draws=bool(writers))


def _expanded(outputs: Variables, drawing: Sequence[Node], key: Variable) -> Variables:
    """`outputs` with composites inlined, and with `key` in place of the thread's generator."""
    numbers = {node: n for n, node in enumerate(drawing)}

    def call(node: Node, sources: Variables) -> Variables:
        if node not in numbers:
            return call_again(node, sources)
        assert isinstance(node.function, Composite)
        # With a key each, a function's draws do not depend on which others a gradient repeats.
        state = _nth_key(key, n=numbers[node])
        return (*node.function._expand_on((*sources, state))[0], state)

    with BUILDER.scope(Tracer()):
        return rebuilt(outputs, (), (), call)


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
