"""Adds Functions to the user's graph."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from nnlayers.graph import precision
from nnlayers.graph.comparison import Comparison
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, DEBUG_NANS, NO_GRAD, RECOMPUTE
from nnlayers.graph.formula_errors import PACKAGE_FOLDER
from nnlayers.graph.function import Function, Variables, as_variable
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.prepared import PreparedCall, prepare
from nnlayers.graph.random import THREAD_STATE, UNSEEDED
from nnlayers.graph.rewind import keep_operands
from nnlayers.graph.storage import Storage
from nnlayers.graph.tape import THREAD
from nnlayers.graph.variable import Variable
from nnlayers.services import services

_COMPUTED = Comparison()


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
    if set(nodes).issubset(THREAD.tape.nodes):
        return
    THREAD.tape.flush()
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
        prepared, wide = _prepare(function, variables, has_graph, eager)
        defers = eager and not immediate and prepared.is_pure and not DEBUG_NANS.get()
        if prepared.aliases and not has_graph and variables[0]._parent is not None:
            variables[0]._share()  # The result is in no graph, so no clear flag may free it.
        if defers and not has_graph:
            variables = tuple(map(THREAD.tape.private_view, variables))
        node, results = _add_node(prepared, variables, wide)
        node._ran_at_call = eager
        if eager and has_graph and node._writes:
            states = (node._sources[position]._data._storage for position in node._writes)
            node._state_times = {state: THREAD.tape.last_written(state) for state in states}
        outputs = results[: len(prepared.outputs)]
        handles = None if has_graph else list(map(_handle, outputs))
        if eager and not (defers and THREAD.tape.record(node, handles)):
            services.executor.evaluate(results, node._serial)
            if has_graph and node._operands is None:  # nn.grad asks for no `need_grad`.
                keep_operands([node])
        if handles is None:
            return outputs
        return tuple(handles if immediate else map(Variable._on, handles))


def _handle(result: Variable) -> NdArray:
    """An array of its own for the user, so that the tape can tell when they let it go."""
    array = NdArray._on(result._data._storage, result._data._shape)
    array._comparison = _COMPUTED
    return array


def _prepare(
    call: Function, inputs: Variables, has_graph: bool, eager: bool
) -> tuple[PreparedCall, bool]:
    """The call, and whether its results keep float32 under a 16-bit context."""
    context = CONTEXT.get()
    prepared = prepare(call, context, inputs)
    usage = prepared.usage
    if prepared.real_indices:
        indices = [inputs[i] for i in prepared.real_indices]
        changed = precision.widen_sources(indices) if prepared.is_narrow else []
        if eager and (changed := changed + precision.double_sources(indices)):
            _compute_again(sorted(set(changed), key=lambda node: node._serial))
    # With no graph the use is unknown, so the size of the numbers decides.
    may_be_index = not has_graph and prepared.rounds_doubles and not usage.casts
    if may_be_index and precision.exceeds_float32(inputs):
        return prepare(call, context.replace(type_config="double"), inputs), False
    if not prepared.is_narrow:
        return prepared, False
    if precision.stays_wide(usage, inputs, has_graph):
        return prepare(call, context.widened(), inputs), True
    return prepared, usage.widens


def _add_node(prepared: PreparedCall, inputs: Variables, wide: bool) -> tuple[Node, Variables]:
    sources, outputs = inputs, prepared.outputs
    if prepared.writes:
        sources += tuple(THREAD_STATE.get() if x is UNSEEDED else x for x in prepared.state)
        old_states = [sources[position] for position in prepared.writes]
        for x in old_states:
            x._data._storage.is_state = True
        outputs = outputs + [(x.shape, math.prod(x.shape), x.dtype) for x in old_states]
    node = Node(prepared.call, prepared.function, sources, prepared.writes, len(inputs))
    node._key, node._line = prepared.key, _users_line()
    if prepared.is_pure:
        node._prepared = prepared

    need_grad = False
    for source in inputs:
        need_grad = need_grad or source.need_grad
        if source._readers is None:
            source._readers = set()
        source._readers.add(weakref.ref(node, source._readers.discard))

    results, recompute = [], RECOMPUTE.get()
    for shape, size, dtype in outputs:
        storage = inputs[0]._data._storage if prepared.aliases else Storage(size, dtype)
        result = Variable._on(NdArray._on(storage, shape))
        result._inherits_grad, result._recompute = need_grad, recompute
        if wide and dtype.itemsize >= 4:
            result._wide = True
        results.append(result)
    for old_state in results[len(prepared.outputs) :]:
        old_state._data._storage.clear(f"{node.name} has not run: call forward before backward")
    node._adopt(results)
    return node, tuple(results)
