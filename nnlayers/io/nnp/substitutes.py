"""Nodes that nnabla lacks or would refuse, spelled out in operations that it reads."""

from __future__ import annotations

from typing import Any

import nnlayers.functions as F
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.node import Node
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.variable import Variable
from nnlayers.io.schema.catalog import input_names


def _with_rank(x: Variable, ndim: int) -> Variable:
    return x if x.ndim == ndim else F.reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def substitute(node: Node, inputs: list[Variable]) -> Any:
    """What `node` computes from `inputs`, built anew; None if the node can be stored as it is."""
    if node.name == "SyncBatchNormalization":
        given = dict(zip(input_names(node) or (), inputs, strict=True))
        settings = {k: v for k, v in node.arguments.items() if k not in ("comm", "group")}
        absent = dict.fromkeys(["beta", "gamma", "mean", "variance"])
        return OPERATIONS["BatchNormalization"](**absent | given, **settings)
    if not node.arguments.get("quantize", True):
        return F.identity(inputs[0])
    if node.name == "Sqrt":
        return F.pow_scalar(inputs[0], 0.5)
    ranks = {x.ndim for x in inputs}
    if isinstance(node.function, Elementwise) and len(ranks) > 1:
        return OPERATIONS[node.name](*(_with_rank(x, max(ranks)) for x in inputs), **node.arguments)
    return None
