"""Lets each extension replace some of its ops by others that do less work."""

from __future__ import annotations

from nnlayers.graph.extension import load_extension
from nnlayers.plan.ops import Graph
from nnlayers.plan.simplify import remove_dead


def rewrite(graph: Graph) -> Graph:
    rewritten = graph
    for name in dict.fromkeys(op.extension for op in graph.ops):
        rewritten = load_extension(name).rewrite(rewritten)
    return graph if rewritten is graph else remove_dead(rewritten)
