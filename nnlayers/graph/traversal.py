"""The order in which a graph's nodes run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnlayers.graph.node import Node
    from nnlayers.graph.variable import Variable


def ordered_nodes(roots: Iterable[Variable], since: int = 0) -> list[Node]:
    """The nodes behind `roots`, depth first, each after its inputs' nodes.

    Nodes whose serial number is below `since` are left out, with all that is behind them.
    """
    done: dict[Node, None] = {}
    stack = [(root._parent, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if node is None or node in done or node._serial < since:
            continue
        if finished:
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((x._parent, False) for x in reversed(node._sources))
    return list(done)
