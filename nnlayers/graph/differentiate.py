"""Reverse-mode differentiation of a graph. It accumulates, undoes broadcasts and prunes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, DEBUG_NANS, NO_GRAD
from nnlayers.graph.edits import next_serial
from nnlayers.graph.elementwise import Elementwise, add, full
from nnlayers.graph.freed import freed_since_forward, withheld
from nnlayers.graph.function import Role, as_variable
from nnlayers.graph.node import Node
from nnlayers.graph.operand import Operand
from nnlayers.graph.reduce import sum_to
from nnlayers.graph.rewind import rewound
from nnlayers.graph.spec import is_float
from nnlayers.graph.storage import Storage
from nnlayers.graph.tape import THREAD
from nnlayers.graph.traversal import nodes_as_run, ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import broadcast, reshape
from nnlayers.ir.expression import argument
from nnlayers.ir.scalar import straight_through
from nnlayers.services import services

_STANDING_IN = Elementwise([straight_through(argument(0), argument(1))], "StandingIn")


def _place(x: Variable) -> Any:
    """The same for all Variables that stand for one result, as they can after rewiring."""
    return x if x._parent is None else (x._parent, x._parent._position(x))


def pull_back(
    seeds: Sequence[tuple[Variable, Variable]],
    targets: Sequence[Variable],
    since: int = 0,
    before_node: Callable[[Variable], None] | None = None,
) -> list[Variable | None]:
    """Each target's gradient, given pairs of an output and its gradient.

    `before_node` is given each node's first result just before that node's `backward`.
    """
    nodes = nodes_as_run([y for y, _ in seeds], since)
    wanted = set(map(_place, targets))
    reached: set[Node] = set()

    def leads_to_target(x: Variable) -> bool:
        return (x._parent in reached and x._need_grad is not False) or _place(x) in wanted

    for node in nodes:
        if any(map(leads_to_target, node._sources)):
            reached.add(node)

    totals: dict[Any, Variable] = {}

    def credit(x: Variable, gradient: Variable) -> None:
        place = _place(x)
        gradient = sum_to(gradient, x.shape)
        if place in totals:
            # A leaf may gather many parts, so its sum keeps float32 under a 16-bit context.
            context = CONTEXT.get() if x._parent else CONTEXT.get().widened()
            with CONTEXT.scope(context):
                gradient = add(totals[place], gradient)
        totals[place] = gradient

    for y, seed in seeds:
        if leads_to_target(y):
            with CONTEXT.scope(y._parent.context if y._parent else CONTEXT.get()):
                credit(y, seed)
    saved = _saved_state(nodes)
    for node in reversed(nodes):
        if node not in reached:
            continue
        outputs = node._all_results()
        grads = [
            totals.get((node, i)) if y._need_grad is not False else None
            for i, y in enumerate(outputs)
        ]
        if all(grad is None for grad in grads):
            continue
        if before_node is not None:
            before_node(outputs[0])
        with CONTEXT.scope(node.context):
            inputs = node._sources
            if node in saved:
                inputs = tuple(_as_it_was(x, saved[node]) for x in inputs)
                outputs = [_as_it_was(y, saved[node]) for y in outputs]
            for position, gradient in enumerate(call_backward(node, grads, inputs, outputs)):
                x = node._sources[position]
                differentiable = node.function._role(position) is not Role.INDEX
                if gradient is not None and differentiable and leads_to_target(x):
                    credit(x, gradient)
    return [totals.get(_place(x)) for x in targets]


def _saved_state(nodes: Sequence[Node]) -> dict[Node, dict[Storage, Variable]]:
    """For each node, the saved old values of the operands that a later node overwrites."""
    latest: dict[Storage, Variable] = {}
    found = {}
    for node in reversed(nodes):
        if latest:
            arrays = (*(x._data for x in node._sources), *node._arrays)
            found[node] = {a._storage: latest[a._storage] for a in arrays if a._storage in latest}
        if node._writes:
            for position, old in zip(node._writes[::-1], node._all_results()[::-1], strict=False):
                latest[node._sources[position]._data._storage] = old
    return found


def _as_it_was(x: Variable, saved: Mapping[Storage, Variable]) -> Variable:
    old = saved.get(x._data._storage)
    if old is None:
        return x
    old = reshape(old, x.shape)
    result: Variable = _STANDING_IN(old, x) if is_float(x.dtype) else old
    return result


def call_backward(
    node: Node, grads: list[Any], inputs: tuple[Variable, ...], outputs: list[Variable]
) -> Sequence[Variable | None]:
    function = node.function
    if not hasattr(function.backward, "takes_missing_grads"):
        grads = [full(y.shape, 0) if g is None else g for y, g in zip(outputs, grads, strict=True)]
    results = function.backward(tuple(grads), inputs, tuple(outputs))
    if not isinstance(results, (tuple, list)) or len(results) != len(node._sources):
        raise TypeError(
            f"{node.name}.backward must return a tuple with a Variable or None for each of its "
            f"{len(node._sources)} inputs, got {results!r}"
        )
    for position, (x, gradient) in enumerate(zip(node._sources, results, strict=True)):
        if gradient is not None and not _broadcasts_to(x, gradient):
            raise ValueError(
                f"{node.name}.backward returned {gradient!r} for input {position}, "
                f"whose shape is {x.shape}"
            )
    return results


def _broadcasts_to(x: Variable, gradient: object) -> bool:
    if not isinstance(gradient, Variable) or gradient.ndim < x.ndim:
        return False
    return all(n in (1, m) for n, m in zip(x.shape[::-1], gradient.shape[::-1], strict=False))


def _as_list(values: Any) -> list[Any]:
    is_one = isinstance(values, (Operand, np.ndarray)) or not isinstance(values, Iterable)
    return [values] if is_one else list(values)


def grad(
    outputs: Variable | Iterable[Variable],
    inputs: Variable | Iterable[Variable],
    grad_outputs: Any = None,
    persistent_outputs: Sequence[bool] = (),
    bind_grad_output: bool = False,
) -> list[Variable]:
    """The gradients of `outputs` with respect to `inputs`, as differentiable Variables.

    No `.g` changes. An input that the outputs do not depend on gets a zero of shape ().

    Args:
        grad_outputs: each output's gradient: a number, array or Variable. The default is 1.
        persistent_outputs: whether to keep each output readable; by default all are.
        bind_grad_output: make each input's `.grad` share its result's values.
    """
    ys, xs = _as_list(outputs), _as_list(inputs)
    given = [None] * len(ys) if grad_outputs is None else _as_list(grad_outputs)
    if len(given) != len(ys):
        raise ValueError(f"grad: {len(ys)} outputs, but {len(given)} grad_outputs")
    for name, variables in (("outputs", ys), ("inputs", xs)):
        if not all(isinstance(v, Variable) for v in variables):
            raise TypeError(f"grad: {name} must be Variables, got {variables!r}")
    for y, persistent in zip(ys, persistent_outputs or [True] * len(ys), strict=True):
        y.persistent = persistent

    since = next_serial()
    # Built lazily even under auto_forward, so that the pruned gradients are never computed.
    with AUTO_FORWARD.scope(False), NO_GRAD.scope(False):
        seeds = [(y, _seed(y, value)) for y, value in zip(ys, given, strict=True)]
        results = [full((), 0) if g is None else g for g in pull_back(seeds, xs)]
    if bind_grad_output:
        for x, result in zip(xs, results, strict=True):
            if result.shape == x.shape:
                x.grad = result.data
    if AUTO_FORWARD.get():
        _compute(results, since, ys)
    return results


def _compute(gradients: Sequence[Variable], since: int, outputs: Sequence[Variable]) -> None:
    """Give `gradients` their values, from those that the nodes behind `outputs` were called on."""
    tape, forward = THREAD.tape, nodes_as_run(outputs)
    nodes = ordered_nodes(gradients, since)
    for node in nodes:
        node._ran_at_call = True
    if set(forward).issubset(tape.nodes) and not DEBUG_NANS.get():  # So no operand has changed.
        for node in nodes:
            if node._prepared is None or not tape.record(node, None):
                services.executor.evaluate(node._all_results(), node._serial)
    else:
        tape.flush()
        with withheld(freed_since_forward(forward)), rewound(outputs, forward, readers=nodes):
            services.executor.evaluate(gradients, since)


def _seed(y: Variable, value: Any) -> Variable:
    with CONTEXT.scope(y._parent.context if y._parent else CONTEXT.get()):
        if value is None or isinstance(value, (int, float)):
            return full(y.shape, 1 if value is None else value)
        seed = as_variable(value)
        if not _broadcasts_to(seed, y):
            raise ValueError(f"grad: grad_outputs has shape {seed.shape}, expected {y.shape}")
        return broadcast(seed, y.shape)
