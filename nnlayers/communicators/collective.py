"""Sums over ranks as nodes of a graph, and gradients averaged through them in buckets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from nnlayers.communicators.group import Message, ProcessGroup
from nnlayers.graph.function import Arrays, Function, Gradients, Specs, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import ALIGNMENT
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Assemble, reshape, window
from nnlayers.plan.fallback import RunsOnHost
from nnlayers.plan.stage import Collective


class AllReduce(Collective, RunsOnHost, Function):
    """The sum of the input over a group's ranks."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group

    def setup(self, inputs: Specs) -> Specs:
        return inputs

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.group.link().sum([Message(inputs[0], outputs[0])])

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (AllReduce(self.group)(grads[0]),)

    def halves(self) -> tuple[Function, Function] | None:
        if self.extension != "numpy" or self.group.comm is None:
            return None  # A device's collective returns at once as it is.
        return self._copy(_StartAllReduce), self._copy(_FinishAllReduce)


class _StartAllReduce(AllReduce):
    name = "StartAllReduce"

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.group.link().start_sum(inputs[0], outputs[0])


class _FinishAllReduce(AllReduce):
    name = "FinishAllReduce"

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.group.link().finish()


@operation("AverageOverRanks")
def average(*gradients: Variable, group: ProcessGroup, bucket_bytes: int) -> Variables:
    """The means over `group` of `gradients`, which are in the order in which they become ready."""
    means = list(gradients)
    for bucket in _buckets(gradients, bucket_bytes):
        # Round sizes first, so that as many as possible stay aligned with no padding.
        bucket.sort(key=lambda i: -math.gcd(gradients[i].size, ALIGNMENT))
        ends = [0, *itertools.accumulate(gradients[i].size for i in bucket)]
        spans = list(itertools.pairwise(ends))
        pieces = [reshape(gradients[i], (gradients[i].size,)) for i in bucket]
        if len(pieces) > 1:
            pieces = [Assemble((ends[-1],), [(range(*span),) for span in spans])(*pieces)]
        total = AllReduce(group)(pieces[0])
        for i, span in zip(bucket, spans, strict=True):
            means[i] = reshape(window(total, slice(*span)), gradients[i].shape) / group.size
    return tuple(means)


def _buckets(gradients: Sequence[Variable], bucket_bytes: int) -> list[list[int]]:
    """The last buckets are the smallest, since no computation is left to overlap with them."""
    buckets: list[list[int]] = []
    room, capacity = 0, bucket_bytes // 16
    for position in reversed([i for i, gradient in enumerate(gradients) if gradient.size]):
        nbytes = gradients[position].size * gradients[position].dtype.itemsize
        if nbytes > room:
            buckets.append([])
            room, capacity = capacity, min(4 * capacity, bucket_bytes)
        buckets[-1].append(position)
        room -= nbytes
    return buckets[::-1]
