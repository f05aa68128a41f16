"""Adds Functions to the user's graph."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from nnlayers.graph import upcalls
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, NO_GRAD, RECOMPUTE
from nnlayers.graph.function import BUILDER, Function, as_variable
from nnlayers.graph.keys import Key
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.random import THREAD_STATE, UNSEEDED
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _users_line() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


class GraphBuilder:
    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        kinds = set(map(type, inputs))
        immediate = NdArray in kinds and not any(issubclass(kind, Variable) for kind in kinds)
        results = self._add_node(function, tuple(map(as_variable, inputs)))
        node = results[0]._parent
        assert node is not None
        if immediate or AUTO_FORWARD.get():
            upcalls.executor.evaluate(results, node._serial)
        outputs = results[: len(results) - len(node._writes)]
        if immediate:
            return tuple(y._data for y in outputs)
        if NO_GRAD.get() and AUTO_FORWARD.get():
            return tuple(Variable._on(y._data) for y in outputs)
        return outputs

    def _add_node(self, call: Function, inputs: tuple[Variable, ...]) -> tuple[Variable, ...]:
        function, _, specs = call._prepared(CONTEXT.get(), inputs)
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
        if function.shares_data:
            results[0]._data._storage = inputs[0]._data._storage
        for old_state in results[len(results) - len(writes) :]:
            old_state._data._storage.clear(f"{call.name} has not run: call forward before backward")
        need_grad, recompute = node.need_grad, RECOMPUTE.get()
        for result in results:
            result._inherits_grad, result._recompute = need_grad, recompute
        node._adopt(results)
        return results


BUILDER._default = GraphBuilder()
