"""`vmap`: a function of one sample as a function of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnlayers.graph import views
from nnlayers.graph.context import AUTO_FORWARD, NO_GRAD
from nnlayers.graph.edits import next_serial
from nnlayers.graph.function import BUILDER, Variables, as_variable
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.operand import Operand
from nnlayers.graph.spec import as_axis
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.services import services
from nnlayers.transforms.batch import Batch, move_axis
from nnlayers.transforms.batched_graph import Recorder, extend_graph
from nnlayers.transforms.batching import batched
from nnlayers.transforms.trees import map_with_axes

__all__ = ["vmap"]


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
                outputs, in_order = extend_graph(call.on, inputs, eager)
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
        self.immediate = has_arrays and not isinstance(BUILDER.get(), (Recorder, Tracer))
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
