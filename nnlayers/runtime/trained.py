"""TrainedLeaves: which leaves a step trains."""

from __future__ import annotations

from nnlayers.graph.edits import edits
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.plan.trace import reached_by_backward, refresh_need_grad


class TrainedLeaves:
    """It walks the graph again only after an edit."""

    def __init__(self, roots: tuple[Variable, ...]) -> None:
        self.roots = roots
        self._leaves: list[Variable] = []
        self._edits_seen = -1

    def leaves(self) -> list[Variable]:
        """Those that backward reaches from the first root, in turn."""
        if self._edits_seen != edits.count:
            count, nodes = edits.count, ordered_nodes(self.roots)
            self.roots[0]._planned = True  # So that a change counts as an edit.
            for node in nodes:
                for x in node._sources:
                    x._planned = True
            refresh_need_grad(nodes)
            reached = reached_by_backward(self.roots[0], nodes)
            self._leaves, self._edits_seen = [x for x in reached if x._parent is None], count
        return self._leaves
