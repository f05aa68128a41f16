"""`nn.export_onnx`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.function import BUILDER
from nnlayers.graph.node import Node
from nnlayers.graph.spec import as_axis
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.io.files import File, atomic_write
from nnlayers.io.onnx.model import Port, serialized
from nnlayers.io.onnx.rebatch import Rebatcher, describe
from nnlayers.io.onnx.sketch import Sketch
from nnlayers.io.onnx.symbolic import generalize
from nnlayers.io.onnx.translator import Translator
from nnlayers.parameter import get_parameters

Named = Mapping[str, Variable]
BatchAxes = Mapping[str, int | None] | int | Literal["auto"] | None

# The batch axis of each input of a recurrent layer: the sequence, then the states.
_RECURRENT_AXES = {"RNN": (1, 2), "GRU": (1, 2), "LSTM": (1, 2, 2)}


class _Translation(NamedTuple):
    sketch: Sketch
    #: Stand-ins for the inputs, then the outputs.
    ports: list[Port]


def export_onnx(
    path: File, inputs: Named, outputs: Named, *, batch_axes: BatchAxes = "auto"
) -> None:
    """Write what computes `outputs` from `inputs` as a float32 ONNX model, for any batch size.

    Every other leaf is stored with its present values, and the model updates no state.

    Args:
        batch_axes: the batch axis of every input, or of each by name, where None means that it
            has none. By default it is the first axis of each input that is as long as the first
            input, or where a recurrent layer takes its batch. None fixes the batch size.
    """
    _check_names(inputs, outputs)
    nodes = _nodes_between(set(inputs.values()), list(outputs.values()))
    axes = _batch_axes(inputs, nodes, batch_axes)
    if not axes:
        sketch, ports = _translated(nodes, inputs, outputs, {}, 1, 1)
    else:
        first, axis = next(iter(axes.items()))
        sizes = _unmistakable_sizes(nodes)
        all_three = [_translated(nodes, inputs, outputs, axes, first.shape[axis], n) for n in sizes]
        sketch = all_three[0].sketch
        ports = [_general(each, sizes) for each in zip(*(t.ports for t in all_three), strict=True)]
        source = next(port for x, port in zip(inputs.values(), ports, strict=False) if x is first)
        generalize([t.sketch for t in all_three], sizes, source.tensor, axis)
        sketch.prune(port.tensor for port in ports)
    named = list(zip([*inputs, *outputs], ports, strict=True))
    contents = serialized(sketch, dict(named[: len(inputs)]), dict(named[len(inputs) :]))
    with atomic_write(path) as scratch:
        scratch.write_bytes(contents)


def _check_names(inputs: Named, outputs: Named) -> None:
    for what, named in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(named, Mapping) or not all(
            name and isinstance(name, str) and isinstance(x, Variable) for name, x in named.items()
        ):
            raise TypeError(f"export_onnx: {what} must map names to Variables, got {named!r}")
    if not outputs:
        raise ValueError("export_onnx: outputs is empty")
    if both := set(inputs) & set(outputs):
        raise ValueError(f"export_onnx: {sorted(both)} name both inputs and outputs")
    if len(set(inputs.values())) < len(inputs):
        raise ValueError("export_onnx: inputs holds one Variable under two names")


def _nodes_between(inputs: Collection[Variable], outputs: Sequence[Variable]) -> list[Node]:
    needed = {y._parent for y in outputs if y not in inputs}
    nodes = []
    for node in reversed(ordered_nodes(outputs)):
        if node in needed:
            nodes.append(node)
            needed.update(x._parent for x in node.inputs if x not in inputs)
    return nodes[::-1]


def _batch_axes(inputs: Named, nodes: Sequence[Node], given: BatchAxes) -> dict[Variable, int]:
    if given == "auto":
        recurrent = {
            x: axis
            for node in nodes
            for x, axis in zip(node.inputs, _RECURRENT_AXES.get(node.name, ()), strict=False)
        }
        guessed = {x: recurrent.get(x, 0) for x in inputs.values() if x.ndim}
        sizes = [x.shape[axis] for x, axis in guessed.items()]
        return {x: axis for x, axis in guessed.items() if x.shape[axis] == sizes[0] > 0}
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(inputs, given)
    if set(by_name) != set(inputs) or any(isinstance(axis, str) for axis in by_name.values()):
        raise ValueError(
            f"export_onnx: batch_axes needs an axis or None for each of {list(inputs)}, "
            f"got {given!r}"
        )
    axes = {
        inputs[name]: as_axis(axis, inputs[name].ndim, f"export_onnx: {name}'s batch axis")
        for name, axis in by_name.items()
        if axis is not None
    }
    sizes = [x.shape[axis] for x, axis in axes.items()]
    if len(set(sizes)) > 1 or 0 in sizes:
        raise ValueError(f"export_onnx: the batch axes must have one positive size, got {sizes}")
    return axes


def _unmistakable_sizes(nodes: Sequence[Node]) -> list[int]:
    """Three primes that divide no size in the graph."""
    sizes = {n for node in nodes for x in (*node.inputs, *node.outputs) for n in x.shape if n}
    primes = (p for p in itertools.count(101) if all(p % d for d in range(2, math.isqrt(p) + 1)))
    return list(itertools.islice((p for p in primes if all(n % p for n in sizes)), 3))


def _translated(
    nodes: Sequence[Node],
    inputs: Named,
    outputs: Named,
    axes: Mapping[Variable, int],
    old: int,
    new: int,
) -> _Translation:
    parameters = get_parameters(grad_only=False)
    translator = Translator({x._data._storage: name for name, x in parameters.items()})
    with BUILDER.scope(translator), CONTEXT.scope(Context(["numpy"])):
        shapes = {
            x: tuple(new if axis == axes.get(x) else n for axis, n in enumerate(x.shape))
            for x in inputs.values()
        }
        stand_ins = {x: translator.placeholder(shape, x.dtype) for x, shape in shapes.items()}
        rebuilt = Rebatcher(stand_ins, old, new)
        for node in nodes:
            translator.sketch.origin = describe(node)
            rebuilt.rebuild(node)
        ends = [translator.known(rebuilt[x]) for x in (*inputs.values(), *outputs.values())]
    ports = [Port(translator.tensor(x), list(x.shape), x.dtype) for x in ends]
    translator.sketch.prune(port.tensor for port in ports)
    return _Translation(translator.sketch, ports)


def _general(ports: Sequence[Port], sizes: list[int]) -> Port:
    columns = zip(*(port.shape for port in ports), strict=True)
    shape = ["batch" if [*c] == sizes else c[0] if len({*c}) == 1 else None for c in columns]
    return ports[0]._replace(shape=shape)
