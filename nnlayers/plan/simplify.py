"""Removes ops that nothing reads or that repeat another, and applies the extensions' rewrites."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nnlayers.graph.extension import load_extension
from nnlayers.plan.ops import Graph, Op, Store, Value


def remove_dead(graph: Graph) -> Graph:
    live = {store.copy.inputs[0] for store in graph.stores}
    ops = []
    for op in reversed(graph.ops):
        if op.must_run or not live.isdisjoint(op.outputs):
            live.update(op.inputs)
            ops.append(op)
    loads = {value: slot for value, slot in graph.loads.items() if value in live}
    return Graph(tuple(reversed(ops)), loads, graph.stores)


def merge_common(graph: Graph) -> Graph:
    same: dict[Value, Value] = {}
    seen: dict[Any, Op] = {}

    def renamed(op: Op) -> Op:
        return op.reading(tuple(same.get(x, x) for x in op.inputs))

    ops = []
    for op in map(renamed, graph.ops):
        key = (op.key, op.function.context, op.inputs) if op.key.shareable else op
        first = seen.setdefault(key, op)
        if first is op:
            ops.append(op)
        else:
            same.update(zip(op.outputs, first.outputs, strict=True))
    stores = tuple(Store(slot, renamed(copy)) for slot, copy in graph.stores)
    return replace(graph, ops=tuple(ops), stores=stores)


def rewrite(graph: Graph) -> Graph:
    """Lets each extension replace some of its ops by others that do less work."""
    rewritten = graph
    for name in dict.fromkeys(op.extension for op in graph.ops):
        rewritten = load_extension(name).rewrite(rewritten)
    return graph if rewritten is graph else remove_dead(rewritten)
