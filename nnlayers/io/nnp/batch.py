"""Which nodes keep their shapes when a reader chooses another batch size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection

from nnlayers.graph.node import Node
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable


def unbatched_nodes(
    outputs: Collection[Variable], batch_size: int, is_input: Callable[[Variable], bool]
) -> set[Node]:
    """Those of constants whose first axis is reduced away before they meet the samples."""
    nodes = ordered_nodes(outputs)
    reducing = {node for node in nodes if _reduces_first_axis(node, batch_size)}
    reached = [y._parent for y in outputs if y._parent and y._parent not in reducing]
    # Nodes that hand the axis from one to the other must agree on its size.
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        # Random numbers, which write their generator's state, may be samples too, as in a GAN.
        if node._writes or any(x._parent is None and is_input(x) for x in node.inputs):
            reached.append(node)
        for x in node.inputs:
            if x._parent and x._parent not in reducing:
                neighbours[node].append(x._parent)
                neighbours[x._parent].append(node)
    unbatched = set(nodes)
    while reached:
        if (node := reached.pop()) in unbatched:
            unbatched.remove(node)
            reached += neighbours[node]
    return unbatched


def _reduces_first_axis(node: Node, size: int) -> bool:
    if len(node.inputs) != 1 or node.inputs[0].shape[:1] != (size,):
        return False
    return all(size not in y.shape and y.size * size <= node.inputs[0].size for y in node.outputs)
