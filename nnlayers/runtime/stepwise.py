"""Forward and backward one node at a time, so that hooks see, and may change, each step."""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT
from nnlayers.graph.differentiate import call_backward
from nnlayers.graph.edits import next_serial
from nnlayers.graph.elementwise import add, copier, full
from nnlayers.graph.freed import freed_since_forward, withheld
from nnlayers.graph.function import BUILDER, Role, Variables
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Hook, Node
from nnlayers.graph.reduce import sum_to
from nnlayers.graph.storage import Storage
from nnlayers.graph.traversal import nodes_as_run, ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import broadcast
from nnlayers.plan.trace import reached_by_backward, refresh_need_grad
from nnlayers.runtime.binding import check_unchanged
from nnlayers.runtime.runner import evaluate

_Operands = dict[Node, Variables]


def forward(roots: Sequence[Variable], before: Hook | None, after: Hook | None) -> None:
    for node in ordered_nodes(roots):
        node._ran_at_call = False
        if before is not None:
            before(node)
        evaluate(node._all_results(), node._serial)
        if after is not None:
            after(node)


def backward(root: Variable, seed: NdArray | None, before: Hook | None, after: Hook | None) -> None:
    nodes = nodes_as_run([root])
    refresh_need_grad(nodes)
    reached = reached_by_backward(root, nodes)
    if root._parent is None or not reached:
        return
    own_gradient = root._grad
    inputs, outputs = _operands_as_in_forward(nodes)
    with AUTO_FORWARD.scope(False):
        _restore_cleared(nodes, inputs, outputs)
        with CONTEXT.scope(root._parent.context.widened()):
            since = next_serial()
            start = full((), 1) if seed is None else Variable._on(seed)
            root._grad = NdArray(root.shape)
            _store([(root, broadcast(start, root.shape))], since, set())
    # The gradients that this pass has written so far: an intermediate's first write overwrites.
    written = {root._grad._storage}
    try:
        for node in reversed(nodes):
            if any(y._grad and y._grad._storage in written for y in node._all_results()):
                if before is not None:
                    before(node)
                freed = freed_since_forward([node])
                with CONTEXT.scope(node.context), AUTO_FORWARD.scope(False), withheld(freed):
                    _step(node, inputs[node], outputs[node], written)
                if after is not None:
                    after(node)
    finally:
        root._grad = own_gradient


def _operands_as_in_forward(nodes: Sequence[Node]) -> tuple[_Operands, _Operands]:
    """Each node's sources and results, with saved old values in place of overwritten ones."""
    earlier: dict[Storage, Storage] = {}

    def as_it_was(x: Variable) -> Variable:
        saved = earlier.get(x._data._storage)
        return Variable._on(NdArray._on(saved, x.shape)) if saved else x

    inputs, outputs = {}, {}
    for node in reversed(nodes):
        outputs[node] = tuple(map(as_it_was, node._all_results()))
        for position, saved in zip(node._writes[::-1], node._arrays[::-1], strict=False):
            earlier[node._sources[position]._data._storage] = saved._storage
        inputs[node] = tuple(map(as_it_was, node._sources))
    return inputs, outputs


def _step(node: Node, inputs: Variables, outputs: Variables, written: set[Storage]) -> None:
    since = next_serial()
    grads = [
        Variable._on(y._grad) if y._grad and y._grad._storage in written else None
        for y in node._all_results()
    ]
    parts = [
        (x, full(x.shape, 0) if gradient is None else sum_to(gradient, x.shape))
        for position, (x, gradient) in enumerate(
            zip(node._sources, call_backward(node, grads, inputs, list(outputs)), strict=True)
        )
        if x.need_grad and node.function._role(position) is not Role.INDEX
    ]
    _store(parts, since, written)


def _store(parts: Sequence[tuple[Variable, Variable]], since: int, written: set[Storage]) -> None:
    """Add each part to its Variable's gradient."""
    totals: dict[Storage, tuple[Variable, Variable]] = {}
    for x, part in parts:
        storage = x.grad._storage
        with CONTEXT.scope(CONTEXT.get() if x._parent else CONTEXT.get().widened()):
            if storage in totals:
                part = add(totals[storage][1], part)
            elif storage in written or (x._parent is None and not storage.blank):
                part = add(Variable._on(x.grad), part)
            totals[storage] = (x, part)
    results = []
    for x, total in totals.values():
        context = CONTEXT.get()
        result = copier(total.dtype, context.dtype if x._parent else context.wide_dtype)(total)
        results.append(_redirected(result, x.grad))
    evaluate(results, since)
    written.update(totals)


def _redirected(result: Variable, array: NdArray) -> Variable:
    """`result`, which its node will now write to `array`."""
    assert result._parent is not None
    result._parent._store(result, array)
    result._data = array
    return result


class _Recompute(Composite):
    """A node's outputs from the state that it saved, with nothing overwritten a second time."""

    def __init__(self, function: Composite) -> None:
        self.function = function

    def expand(self, inputs: Variables) -> Variables:
        return self.function._expand_on(inputs)[0]


def _restore_cleared(nodes: Sequence[Node], inputs: _Operands, outputs: _Operands) -> None:
    """Compute again the results that forward did not keep."""
    cleared = [
        node
        for node in nodes
        if not all(y._data._storage.has_value for y in outputs[node][: len(node.outputs)])
    ]
    for node in cleared:
        result = node.outputs[0]
        for x in inputs[node]:
            check_unchanged(
                node.name, x._data._storage, result._data._storage, not result.recompute
            )
    for node in cleared:
        sources_then = [Variable._on(x._data) for x in inputs[node]]
        call = node._call
        if isinstance(node.function, Composite) and node._writes:
            call = _Recompute(node.function)
        since = next_serial()
        with CONTEXT.scope(node.context):
            results = BUILDER.get().call(call, sources_then)
        evaluate(list(map(_redirected, results, node._arrays)), since)
