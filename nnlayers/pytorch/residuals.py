"""Results that only a plan knows of and that backward reads, such as attention's statistics.

Forward and backward are planned apart. Each calls the layer's nodes again, so a result is found in
both by its node and by the op that made it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nnlayers.graph.generated import Generated
from nnlayers.graph.keys import Key
from nnlayers.graph.node import Node
from nnlayers.plan.ops import Op, Value


class Residual(NamedTuple):
    node: Node
    key: Key
    #: How many ops with that key the node had made before, and which of this one's outputs it is.
    repeat: int
    position: int


class MissingResidualError(LookupError):
    """A library declined a call after all, so other kernels ran, whose results may differ."""


def residuals_in(node: Node, ops: Sequence[Op]) -> Iterator[tuple[Residual, Value]]:
    """`ops` are those of `node`. A kernel with one output has none that its node does not show."""
    repeats = Counter[Key]()
    for op in ops:
        if len(op.outputs) > 1 and op.key.shareable and not isinstance(op.function, Generated):
            for position, y in enumerate(op.outputs):
                yield Residual(node, op.key, repeats[op.key], position), y
            repeats[op.key] += 1


def reading_saved(ops: Sequence[Op], saved: Mapping[Value, Value]) -> list[Op]:
    """`ops`, which read what is `saved` for a value, also where they have computed it again."""
    first: dict[Value, Value] = {}
    seen: dict[Hashable, Op] = {}
    for op in ops:
        inputs = tuple(first.get(x, x) for x in op.inputs)
        earlier = seen.setdefault((op.key, op.function.context, inputs), op)
        first.update(zip(op.outputs, earlier.outputs, strict=True))
    by_first = {first[x]: kept for x, kept in saved.items()}
    return [op.reading(tuple(by_first.get(first.get(x, x), x) for x in op.inputs)) for op in ops]
