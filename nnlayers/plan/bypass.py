"""Lets an op read the inputs of the one that feeds it, where that saves work."""

from __future__ import annotations

from dataclasses import replace

from nnlayers.graph.spec import Spec
from nnlayers.plan.ir import Graph, Op, Value
from nnlayers.plan.simplify import remove_dead


def bypass(graph: Graph) -> Graph:
    producers = {op.outputs[0]: op for op in graph.ops if op.function._overrides("bypass")}
    if not producers:
        return graph
    return remove_dead(replace(graph, ops=tuple(_bypassing(op, producers) for op in graph.ops)))


def _bypassing(op: Op, producers: dict[Value, Op]) -> Op:
    specs = tuple(Spec(x.shape, x.dtype) for x in op.inputs)
    for position, x in enumerate(op.inputs):
        producer = producers.get(x)
        if producer is None or producer.function.context != op.function.context:
            continue
        if found := producer.function.bypass(op.function, specs, position):
            function, count = found
            inputs = (*op.inputs[:position], *producer.inputs[:count], *op.inputs[position + 1 :])
            return replace(op, function=function, inputs=inputs)
    return op
