"""A job apart from its numbers, which are the sizes of its Variables and its calls' arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nnlayers.graph.function import Function
from nnlayers.graph.keys import Key, hashed_once
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.recordings import Numbers
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import Expr, node, walk
from nnlayers.ir.spans import span
from nnlayers.ir.symbols import Symbol
from nnlayers.plan.trace import Trace
from nnlayers.runtime.captures import reads_global
from nnlayers.runtime.guard import Guard
from nnlayers.runtime.recent import Recent

_INFINITY = float("inf")
#: The methods of a Function that may meet a Symbol.
_PLANNING_METHODS = ("__init__", "setup", "expand", "backward")
Change = Callable[[Any], Any]


def _with_numbers(value: Any, change: Change) -> Any:
    """`value` with its numbers changed, except 0, ±1 and infinity, on which calls often branch."""
    kind = type(value)
    if kind is int:
        return change(value) if abs(value) > 1 else value
    if kind is float:
        return change(value) if 0 < abs(value) < _INFINITY else value
    if kind is range:
        start, stop = _with_numbers((value.start, value.stop), change)
        return span(start, stop, value.step)
    if kind is Expr:
        made: dict[Expr, Expr] = {}
        for e in walk([value]):
            payload = _with_numbers(e.payload, change) if e.op == "number" else e.payload
            made[e] = node(e.op, tuple(made[arg] for arg in e.args), e.kind, payload)
        return made[value]
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return tuple.__new__(kind, [_with_numbers(item, change) for item in value])
    return value


def _call_with_numbers(call: Function, change: Change) -> Function:
    copy = call._copy()
    vars(copy).update({name: _with_numbers(x, change) for name, x in vars(call).items()})
    return copy


_calls: Recent[tuple[Key, Numbers]] = Recent(256)


def _split_call(of: Node) -> tuple[Key, Numbers]:
    def split() -> tuple[Key, Numbers]:
        numbers: list[Any] = []

        def placeholder(number: Any) -> Any:
            numbers.append(number)
            return type(number)(len(numbers) + 1)

        return Key(_call_with_numbers(of._call, placeholder)), tuple(numbers)

    return _calls.get(of._key, split)


def _wiring(trace: Trace) -> Hashable:
    """A trace's key without its shapes and its graph's calls. The update's stay."""
    slots, _, *flags = zip(*trace.rows, strict=True)
    _, *sources = zip(*trace.wires, strict=True)
    return trace.setting, *sources, slots, *flags


def split_job(trace: Trace, guard: Guard) -> tuple[Hashable, Numbers]:
    """The skeleton and the numbers. Jobs for which both are equal can share a plan."""
    nodes = {id(n._key): n for n in trace.nodes}  # Equal calls mostly share one Key.
    known = {key: _split_call(n) for key, n in nodes.items()}
    calls, arguments = zip(*[known[id(n._key)] for n in trace.nodes], strict=True)
    shapes = [x._data._shape for x in trace.variables]
    sizes = list(itertools.chain.from_iterable(shapes))
    units = tuple([n if n < 2 else None for n in sizes])
    skeleton = _wiring(trace), guard.state, calls, tuple(map(len, shapes)), units
    return hashed_once(skeleton), (*sizes, *itertools.chain.from_iterable(arguments))


def with_numbers(trace: Trace, numbers: Sequence[Any]) -> Trace:
    """A copy of the job, on the same storages, with Symbols among its `numbers`."""
    if reads_global("type", {type(n._call) for n in trace.nodes}, _PLANNING_METHODS):
        raise TypeError("a user's Function calls `type`, which tells a Symbol from a number")
    remaining = iter(numbers)
    copies: dict[int, Variable] = {}
    computed = {id(y) for n in trace.nodes for y in trace.results[n]}
    for x in trace.variables:
        shape = tuple(itertools.islice(remaining, x.ndim))
        if id(x) in computed or Symbol in map(type, shape):
            copies[id(x)] = _variable_like(x, shape)

    def copy_of(x: Variable) -> Variable:
        x = trace.canonical(x)
        return copies.get(id(x), x)

    calls = {n: _call_with_numbers(n._call, lambda _: next(remaining)) for n in trace.nodes}
    nodes = {}
    for old in sorted(trace.nodes, key=lambda n: n._serial):
        nodes[old] = _node_like(old, calls[old], tuple(map(copy_of, old._sources)))
        nodes[old]._adopt(map(copy_of, trace.results[old]))
    job = trace.job._replace(
        roots=tuple(map(copy_of, trace.job.roots)),
        nodes=trace.job.nodes and [nodes[old] for old in trace.nodes],
    )
    copy = Trace(job)
    in_order = copy.nodes == [nodes[old] for old in trace.nodes] and copy.slots == trace.slots
    if not in_order or _wiring(copy) != _wiring(trace):
        raise ValueError("the copy of the graph is not like the graph")
    return copy


def _variable_like(x: Variable, shape: tuple[int, ...]) -> Variable:
    copy = Variable._on(NdArray._on(x._data._storage, shape), x._parent)
    copy._need_grad, copy._wide = x.need_grad, x._wide
    copy._persistent, copy._recompute = x._persistent, x._recompute
    if x._grad is not None:
        copy._grad = NdArray._on(x._grad._storage, shape)
    return copy


def _node_like(old: Node, call: Function, sources: tuple[Variable, ...]) -> Node:
    function, _, _ = call._prepared(old.function.context, sources[: old._input_count])
    new = Node(call, function, sources, old._writes, old._input_count)
    new._key, new._line, new.context = Key(call), old._line, old.context
    new._ran_at_call = old._ran_at_call
    return new
