"""Finds the numbers that Python may have taken from the batch size, as in `F.sum(h) / h.size`.

A graph holds only the number. One that scales a sum over the batch, and that is a multiple of the
batch size or the reciprocal of one, is too likely to be wrong at other sizes.
"""

from __future__ import annotations

import math

from nnlayers.graph.function import Variables
from nnlayers.graph.node import Node
from nnlayers.graph.variable import Variable

_SCALINGS = ("MulScalar", "Mul2", "Div2", "RDivScalar", "FloorDivide")
#: These drop the batch axis, and give results that do not grow with it.
_NO_SUMS = ("Mean", "ReduceMean", "Max", "Min", "BatchNormalization")


class BatchNumbers:
    def __init__(self, batch: int) -> None:
        self._batch = batch
        #: The results that depend on a sum over the batch.
        self._summed: set[Variable] = set()
        #: Those that depend on such a number, with the node that applies it.
        self._scaled: dict[Variable, Node] = {}

    def follow(self, node: Node, inputs: Variables, outputs: Variables) -> Node | None:
        """The doubtful node, if this one joins it to a sum. The rest are for another batch size."""
        sums = node.name not in _NO_SUMS and _differ(node.inputs, inputs)
        if (sums and not _differ(node.outputs, outputs)) or self._summed & set(node.inputs):
            self._summed.update(node.outputs)
        origin = next((self._scaled[x] for x in node.inputs if x in self._scaled), None)
        if node.name in _SCALINGS and any(map(self._counts_samples, _numbers(node))):
            origin = node
        if origin is None:
            return None
        self._scaled.update(dict.fromkeys(node.outputs, origin))
        return origin if node.outputs[0] in self._summed else None

    def _counts_samples(self, number: float) -> bool:
        if not 0 < abs(number) < math.inf:
            return False
        count = max(abs(number), 1 / abs(number))
        if not math.isclose(count, round(count), rel_tol=1e-6):
            return False
        # An unbiased variance divides by one less.
        return round(count) % self._batch == 0 or 1 < round(count) == self._batch - 1


def _differ(old: Variables | list[Variable], new: Variables) -> bool:
    return any(a.shape != b.shape for a, b in zip(old, new, strict=False))


def _numbers(node: Node) -> list[float]:
    """Its scalar argument, or the inputs that a Python number became."""
    if "val" in node.arguments:
        return [node.arguments["val"]]
    leaves = (x for x in node.inputs if x._parent is None and x.size == 1 and not x.name)
    return [float(x.data.get_data("r").item()) for x in leaves]
