"""Batching in the user's graph: build it for one sample, then add a node for all beside each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nnlayers.graph import views
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, NO_GRAD
from nnlayers.graph.edits import next_serial
from nnlayers.graph.function import BUILDER, Builder, Function, Variables, as_variable
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.random import THREAD_STATE
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.transforms.batch import Batch
from nnlayers.transforms.batching import Mapped, batched, is_generator

_NO_VALUES = (
    "vmap: the mapped function sees shapes but no values. It cannot read them, branch on them, or "
    "call a function whose shape depends on a sample's, such as nonzero, unique or bool_gather"
)
_Build = Callable[[Variables], Sequence[Variable]]


class Recorder:
    """The builder inside the mapped function. Its results refuse to be read."""

    def __init__(self, outer: Builder, eager: bool) -> None:
        self.builder: Builder = outer.builder if isinstance(outer, Recorder) else outer
        self.eager: bool = outer.eager if isinstance(outer, Recorder) else eager
        #: The nodes that write state, which run under auto_forward even if nothing reads them.
        self.writers: list[Node] = []

    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        with AUTO_FORWARD.scope(False):
            outputs = self.builder.call(function, list(map(as_variable, inputs)))
        node, kinds = outputs[0]._parent, set(map(type, inputs))
        if NdArray in kinds and Variable not in kinds and not _draws(node):
            return self.builder.call(function, inputs)  # It is the same for all samples.
        if node._writes:
            self.writers.append(node)
        for y in outputs:
            if not isinstance(node.function, views.Reshape):  # That may be a parameter's storage.
                y._data._storage.clear(_NO_VALUES)
            if self.eager and NO_GRAD.get():
                y.need_grad = False
        return outputs


class _Batched(Mapped):
    """The `wanted` results of one node, among which are the old values of the state it writes."""

    def __init__(
        self, call: Function, mapped: tuple[bool, ...], size: int, wanted: tuple[int, ...]
    ) -> None:
        super().__init__(call, mapped, size)
        self.wanted = wanted

    def expand(self, inputs: Variables) -> Variables:
        def build(samples: Variables) -> Variables:
            return BUILDER.get().call(self.call, samples)

        results = batched(build, self.batches(inputs), self.size, self.call.name)
        return tuple(results[i].stacked() for i in self.wanted)


def extend_graph(
    build: _Build, inputs: Sequence[Batch], eager: bool
) -> tuple[list[Batch], list[Variable]]:
    """The outputs of `build` for all samples, and a result of each new node in the order built."""
    size, outer = inputs[0].size, BUILDER.get()
    recorder = Recorder(outer, eager)
    with BUILDER.scope(recorder), NO_GRAD.scope(False):
        samples = tuple(map(_sample_of, inputs))
    found = {_place(x): batch for x, batch in zip(samples, inputs, strict=True)}
    since = next_serial()
    with BUILDER.scope(recorder):
        outputs = build(samples)

    def batch_of(x: Variable) -> Batch:
        if x._parent is None and x._data._storage.cleared is _NO_VALUES:
            raise ValueError(
                "vmap: a Variable cannot be unlinked in the mapped function: detach it"
            )
        batch = found.get(_place(x))
        if batch is None:
            return Batch(x, size, mapped=False)
        if x._need_grad is False:
            return Batch(views.detach(batch.value).apply(need_grad=False), size)
        return batch

    roots = [*(node.outputs[0] for node in recorder.writers), *outputs]
    nodes = ordered_nodes(roots, since)
    used = {_place(x) for x in (*roots, *(x for node in nodes for x in node._sources))}
    built = {}
    for node in nodes:
        sources = list(map(batch_of, node.inputs))
        if any(x.mapped for x in sources) or _draws(node):
            wanted = tuple(i for i in range(len(node._arrays)) if (node, i) in used)
            results = _batched_node(node, sources, size, wanted)
            found.update(((node, i), Batch(y, size)) for i, y in zip(wanted, results, strict=True))
            built[node._serial] = results[0]
        else:
            built[node._serial] = node.outputs[0]
            if node._writes and isinstance(outer, Recorder):
                outer.writers.append(node)
    return list(map(batch_of, outputs)), [built[serial] for serial in sorted(built)]


def _sample_of(batch: Batch) -> Variable:
    """A result, so that only a Variable that was unlinked is a leaf without values."""
    leaf = Variable._blank(batch.shape, batch.value.dtype)
    leaf._data._storage.clear(_NO_VALUES)
    sample: Variable = views.Alias()(leaf.apply(need_grad=batch.value.need_grad))
    sample._wide = batch.value._wide
    return sample


def _place(x: Variable) -> tuple[Node, int] | None:
    return None if x._parent is None else (x._parent, x._parent._position(x))


def _draws(node: Node) -> bool:
    written = (node._sources[i] for i in node._writes)
    return any(x is THREAD_STATE.own or is_generator(x) for x in written)


def _batched_node(
    node: Node, sources: Sequence[Batch], size: int, wanted: tuple[int, ...]
) -> Variables:
    function = _Batched(node._call, tuple(x.mapped for x in sources), size, wanted)
    with CONTEXT.scope(node.context):
        results = BUILDER.get().call(function, [x.value for x in sources])
    results[0]._parent._line = node._line
    samples = node._all_results()
    for position, result in zip(wanted, results, strict=True):
        result._recompute, result._wide = samples[position]._recompute, samples[position]._wide
    return results
