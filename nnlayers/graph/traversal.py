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
    path: list[Node] = []
    unread = [iter(roots)]  # The roots, and the sources of each node on the path.
    while unread:
        for x in unread[-1]:
            node = x._parent
            if node is not None and node not in done and node._serial >= since:
                path.append(node)
                unread.append(iter(node._sources))
                break
        else:
            unread.pop()
            if path:
                done[path.pop()] = None
    return list(done)


def nodes_as_run(roots: Iterable[Variable], since: int = 0) -> list[Node]:
    """As `ordered_nodes`, but in the order of their calls where `auto_forward` ran them so.

    That tells which values of some state each has read.
    """
    nodes = ordered_nodes(roots, since)
    if not any(node._writes and node._ran_at_call for node in nodes):
        return nodes
    in_turn = sorted(nodes, key=lambda node: node._serial if node._ran_at_call else 0)
    places: dict[Node | None, int] = {node: place for place, node in enumerate(in_turn)}
    is_rewired = any(places.get(x._parent, -1) > places[n] for n in nodes for x in n._sources)
    return nodes if is_rewired else in_turn
