"""Adds Functions to the user's graph."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from nnlayers.graph import precision
from nnlayers.graph.comparison import Comparison
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, NO_GRAD, RECOMPUTE
from nnlayers.graph.formula_errors import PACKAGE_FOLDER
from nnlayers.graph.function import Function, as_variable
from nnlayers.graph.keys import Key
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.random import THREAD_STATE, UNSEEDED
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Reshape
from nnlayers.services import services


def _users_line() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe(3)  # Past `_add_node` and `call`.
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame = frame.f_back
    return ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def _compute_missing(inputs: Sequence[Variable]) -> None:
    """A call that runs at once must not take a result that has never run for zeros."""
    missing = [x for x in inputs if x._parent is not None and not x._data._storage.written]
    if missing:
        services.executor.evaluate(missing, 0)


def _compute_again(nodes: Sequence[Node]) -> None:
    """Repeat nodes that have run, unless that would write state twice or read newer inputs."""
    times = {
        x._data._storage: x._data._storage.written for n in nodes for x in n.inputs + n.outputs
    }
    for node in nodes:
        ran = times[node._arrays[0]._storage]
        if not node._writes and all(times[x._data._storage] <= ran for x in node.inputs):
            services.executor.evaluate(node.outputs, node._serial)


class GraphBuilder:
    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        immediate = NdArray in map(type, inputs)
        eager = immediate or AUTO_FORWARD.get()
        has_graph = not (immediate or (eager and NO_GRAD.get()))
        variables = tuple(map(as_variable, inputs))
        if immediate:
            _compute_missing(variables)
        results = self._add_node(function, variables, has_graph, eager)
        node = results[0]._parent
        assert node is not None
        if eager:
            services.executor.evaluate(results, node._serial)
        outputs = results[: len(results) - len(node._writes)]
        if has_graph:
            return outputs
        for y in outputs:
            y._data._comparison = Comparison()
        return tuple(y._data if immediate else Variable._on(y._data) for y in outputs)

    def _add_node(
        self, call: Function, inputs: tuple[Variable, ...], has_graph: bool, eager: bool
    ) -> tuple[Variable, ...]:
        context = CONTEXT.get()
        function, _, specs = call._prepared(context, inputs)
        wide = False
        if precision.is_narrow(context.dtype):
            usage = precision.usage_of(function, len(inputs))
            changed = precision.widen_sources(inputs[i] for i in usage.indices)
            if eager:
                _compute_again(changed)
            wide = precision.stays_wide(usage, inputs, has_graph)
            if wide:
                function, _, specs = call._prepared(context.widened(), inputs)
            wide = wide or usage.widens
        sources = inputs
        writes: tuple[int, ...] = ()
        if isinstance(function, Composite):
            state = tuple(THREAD_STATE.get() if x is UNSEEDED else x for x in function._state)
            sources, writes = inputs + state, function._writes
            specs += tuple(Spec(sources[i].shape, sources[i].dtype) for i in writes)
        node = Node(call._copy(), function, sources, writes, len(inputs))
        node._key = Key(call)
        node._line = _users_line()
        for source in inputs:
            if source._readers is None:
                source._readers = weakref.WeakSet()
            source._readers.add(node)

        results = tuple(Variable._blank(spec.shape, spec.dtype) for spec in specs)
        if isinstance(function, Reshape):
            results[0]._data._storage = inputs[0]._data._storage
        for old_state in results[len(results) - len(writes) :]:
            old_state._data._storage.clear(f"{call.name} has not run: call forward before backward")
        need_grad, recompute = node.need_grad, RECOMPUTE.get()
        for result in results:
            result._inherits_grad, result._recompute = need_grad, recompute
            if wide and result.dtype.itemsize >= 4:
                result._wide = True
        node._adopt(results)
        return results
