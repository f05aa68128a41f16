"""`vmap`: build the graph for one sample, then give each of its nodes a twin for all samples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, NO_GRAD
from nnlayers.graph.edits import next_serial
from nnlayers.graph.function import BUILDER, Builder, Function, Variables, as_variable
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.operand import Operand
from nnlayers.graph.random import THREAD_STATE
from nnlayers.graph.spec import as_axis
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.services import services
from nnlayers.transforms.batch import Batch, move_axis
from nnlayers.transforms.batching import Mapped, batched, is_generator
from nnlayers.transforms.trees import map_with_axes

__all__ = ["vmap"]

_NO_VALUES = (
    "vmap: the mapped function sees shapes but no values. It cannot read them, branch on them, or "
    "call a function whose shape depends on a sample's, such as nonzero, unique or bool_gather"
)
_Build = Callable[[Variables], Sequence[Variable]]


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn`, which is written for one sample, as a function of a whole batch.

    It is called once, on Variables without values, and may call `nn.grad`. Random functions draw
    independently for each sample. Arguments and results may nest in tuples, lists and dicts.

    Args:
        in_axes: the axis that holds the samples, or None for an argument that they all share:
            one for all positional arguments, or one for each. Keyword arguments use axis 0.
        out_axes: where the samples go in the results, in the same form.
    """
    if not callable(fn):
        raise TypeError(f"vmap: fn must be a function, got {fn!r}")

    @functools.wraps(fn, updated=())
    def for_all_samples(*args: Any, **kwargs: Any) -> Any:
        since, outer = next_serial(), BUILDER.get()
        call = _Call(fn, args, kwargs, in_axes, out_axes)
        in_expansion = isinstance(outer, Tracer)
        eager = not in_expansion and (call.immediate or AUTO_FORWARD.get())
        with AUTO_FORWARD.scope(False):
            inputs = call.batches()
            if in_expansion:
                outputs = batched(call.on, inputs, inputs[0].size, "fn")
            else:
                outputs, in_order = _extend_graph(call.on, inputs, eager)
            results = call.arranged(outputs, since)
        if eager and (roots := in_order + results):
            if call.immediate:
                _compute_missing(roots, since)
            services.executor.evaluate(roots, since)
        if eager and (call.immediate or NO_GRAD.get()):
            return call.packed([y.data if call.immediate else as_variable(y.data) for y in results])
        return call.packed(results)

    return for_all_samples


class _Call:
    """One call of the mapped function, with its arguments and results as flat lists."""

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, in_axes: Any, out_axes: Any
    ) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.in_axes, self.out_axes = in_axes, out_axes
        self.arguments: list[tuple[Any, int | None]] = []
        self._map_arguments(lambda *pair: self.arguments.append(pair))
        # As with any function, NdArrays in give NdArrays out. Inside a vmap nothing can run yet.
        has_arrays = any(isinstance(x, NdArray) for x, _ in self.arguments)
        self.immediate = has_arrays and not isinstance(BUILDER.get(), (_Recorder, Tracer))
        self.returned: Any = None
        self.result_axes: list[int | None] = []

    def _map_arguments(self, change: Callable[[Any, int | None], Any]) -> tuple[Any, Any]:
        args = map_with_axes(change, self.args, self.in_axes, "in_axes")
        return args, map_with_axes(change, self.kwargs, 0, "in_axes")

    def batches(self) -> list[Batch]:
        """The mapped arguments."""
        values = [_samples_first(x, axis) for x, axis in self.arguments if axis is not None]
        sizes = [x.shape[0] for x in values]
        if not sizes:
            raise ValueError("vmap: in_axes must map at least one array")
        if len(set(sizes)) > 1:
            raise ValueError(f"vmap: the mapped axes must have one size, got {sizes}")
        return [Batch(x, sizes[0]) for x in values]

    def on(self, samples: Variables) -> list[Variable]:
        """The results for one sample of each mapped argument."""
        remaining, results = iter(samples), []

        def argument(x: Any, axis: int | None) -> Any:
            if axis is not None:
                return next(remaining)
            return as_variable(x) if isinstance(x, NdArray) else x

        def note(y: Any, axis: int | None) -> bool:
            if not isinstance(y, (Operand, np.ndarray, np.generic, int, float)):
                raise TypeError(f"vmap: fn must return arrays, got {y!r}")
            results.append(as_variable(y))
            self.result_axes.append(axis)
            return True

        args, kwargs = self._map_arguments(argument)
        self.returned = map_with_axes(note, self.fn(*args, **kwargs), self.out_axes, "out_axes")
        return results

    def arranged(self, outputs: Sequence[Batch], since: int) -> list[Variable]:
        """Each result with its samples where `out_axes` wants them, as a new Variable."""
        results = []
        for y, axis in zip(outputs, self.result_axes, strict=False):
            if axis is None and y.mapped:
                raise ValueError("vmap: out_axes is None for a result that depends on the sample")
            result = y.value
            if axis is not None:
                axis = as_axis(axis, len(y.shape) + 1, "vmap: out_axes")
                result = move_axis(y.stacked(), 0, axis)
            is_new = result._parent is not None and result._parent._serial >= since
            results.append(result if is_new else views.Alias()(result))
        return results

    def packed(self, results: Sequence[Any]) -> Any:
        remaining = iter(results)
        return map_with_axes(lambda *_: next(remaining), self.returned, None, "out_axes")


def _samples_first(x: Any, axis: int) -> Variable:
    if not isinstance(x, (Operand, np.ndarray)):
        raise TypeError(f"vmap: cannot map over {x!r}: pass an array, or give it in_axes None")
    variable = as_variable(x)
    return move_axis(variable, as_axis(axis, variable.ndim, "vmap: in_axes"), 0)


def _compute_missing(roots: Sequence[Variable], since: int) -> None:
    """Run the older results that `roots` read, if they have never run."""
    sources = (x for node in ordered_nodes(roots, since) for x in node._sources)
    older = (x for x in sources if x._parent is not None and x._parent._serial < since)
    if missing := [x for x in older if not x._data._storage.written]:
        services.executor.evaluate(missing, 0)


class _Recorder:
    """The builder inside the mapped function. Its results refuse to be read."""

    def __init__(self, outer: Builder, eager: bool) -> None:
        self.builder: Builder = outer.builder if isinstance(outer, _Recorder) else outer
        self.eager: bool = outer.eager if isinstance(outer, _Recorder) else eager
        #: The nodes that write state, which run under auto_forward even if nothing reads them.
        self.writers: list[Node] = []

    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if NdArray in map(type, inputs) and Variable not in map(type, inputs):
            return self.builder.call(function, inputs)
        with AUTO_FORWARD.scope(False):
            outputs = self.builder.call(function, list(map(as_variable, inputs)))
        node = outputs[0]._parent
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


def _extend_graph(
    build: _Build, inputs: Sequence[Batch], eager: bool
) -> tuple[list[Batch], list[Variable]]:
    """The outputs of `build` for all samples, and a result of each new node in the order built."""
    size, outer = inputs[0].size, BUILDER.get()
    recorder = _Recorder(outer, eager)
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
            if node._writes and isinstance(outer, _Recorder):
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
