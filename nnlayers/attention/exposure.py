"""Which of the values between attention's products something else needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from nnlayers.attention.axes import Mismatch
from nnlayers.graph.node import Node
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias
from nnlayers.plan.trace import Trace


class Exposure:
    """`results` has the user's Variable for each Alias that stands for one."""

    def __init__(self, trace: Trace, results: dict[Variable, Variable]) -> None:
        self._trace, self._results = trace, results

    def is_private(self, alias: Alias, x: Variable) -> bool:
        """Whether `x`, the result of `alias`, may be bypassed: nobody wants it or its gradient."""
        if x not in self._results:
            return alias.blocks_gradient  # Any other is where a nested gradient is collected.
        result, options = self._results[x], self._trace.job.options
        storage = result._data._storage
        is_loaded = not options.forward and storage.has_value
        is_kept = storage in self._trace.kept or result in self._kept_grads
        return not (is_loaded or is_kept or "fuse" in options.skip)

    def seems_trained(self, x: Variable, node: int) -> bool:
        """A guess whether the gradient of `x` is wanted, which the user's `node` made or read."""
        if x in self._results:
            return self._results[x].need_grad
        is_input = x._parent is not None and isinstance(x._parent.function, Alias)
        sources = self._nodes[node]._sources
        return is_input and all(y.need_grad for y in sources if y.shape == x.shape)

    def check_unshared(self, aliases: Sequence[Variable], last_node: int) -> None:
        """Raises if a node outside the pattern reads one of the Variables inside it."""
        results = [self._results[x] for x in aliases if x in self._results]
        own = {y._parent for y in results} | {self._nodes[last_node]}
        for y in results:
            for reader in self._readers[y]:
                if reader not in own and y._parent is not None:
                    raise Mismatch(f"{reader.name} also reads the result of {y._parent.name}")

    @cached_property
    def _nodes(self) -> list[Node]:
        return [*self._trace.nodes, *self._trace.update_nodes]

    @cached_property
    def _kept_grads(self) -> set[Variable]:
        return set(self._trace.kept_grads)

    @cached_property
    def _readers(self) -> dict[Variable, list[Node]]:
        readers = defaultdict(list)
        for node in self._nodes:
            for x in node._sources:
                readers[self._trace.canonical(x)].append(node)
        return readers
