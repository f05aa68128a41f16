"""Repeats, just before backward needs them, the forward ops that the user marked `recompute`."""

from __future__ import annotations

from dataclasses import replace

from nnlayers.plan.ops import Graph, Op, Phase, Value


def repeat_marked(graph: Graph) -> Graph:
    marked = {
        y: (position, op)
        for position, op in enumerate(graph.ops)
        if op.recompute and op.phase is Phase.FORWARD
        for y in op.outputs
    }
    again: dict[Value, Value] = {}
    ops: list[Op] = []
    for op in graph.ops:
        if op.phase is Phase.BACKWARD and marked:
            needed: dict[int, Op] = {}
            stack = list(op.inputs)
            while stack:
                value = stack.pop()
                if value in marked and value not in again and marked[value][0] not in needed:
                    position, producer = marked[value]
                    needed[position] = producer
                    stack.extend(producer.inputs)
            for _, producer in sorted(needed.items()):
                again.update({y: Value(y.shape, y.dtype) for y in producer.outputs})
                ops.append(
                    replace(
                        producer,
                        function=producer.function._copy(),
                        inputs=tuple(again.get(x, x) for x in producer.inputs),
                        outputs=tuple(again[y] for y in producer.outputs),
                        phase=Phase.BACKWARD,
                    )
                )
            op = op.reading(tuple(again.get(x, x) for x in op.inputs))
        ops.append(op)
    return replace(graph, ops=tuple(ops))
