"""Which calls keep float32 under a 16-bit context.

Sixteen bits suit activations. They do not suit the arithmetic on a sum, such as adding 1e-8 to a
norm, nor a float on its way to being an index, since bfloat16 counts only to 256.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnlayers.graph.edits import edits
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.function import Function, Role
from nnlayers.graph.node import Node
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import DType, is_float
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias
from nnlayers.ir.expression import Kind, arguments_of


class Usage(NamedTuple):
    """What a function under a 16-bit context does with its inputs."""

    #: It casts some to 16 bits by design, as a matrix product does.
    narrows: bool
    #: It computes in float32, as a reduction does, and its result should stay float32.
    widens: bool
    #: The positions of those that end up as indices or labels.
    indices: frozenset[int]


def is_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def usage_of(function: Function, count: int) -> Usage:
    """For a function with `count` inputs, on which `setup` has run."""
    traced: Usage | None = getattr(function, "_usage", None)
    if traced is not None:
        return traced
    roles = [function._role(position) for position in range(count)]
    indices = {position for position, role in enumerate(roles) if role is Role.INDEX}
    if isinstance(function, Elementwise):
        indices = {e.payload for e in arguments_of(function.results) if e.kind is Kind.INT}
        # A float that is compared with integers is a label too.
        compares = Kind.INT in function._kinds and function.values[0].kind is Kind.BOOL
        if compares or (function.dtype is not None and function.dtype.kind in "iu"):
            indices = set(range(count))
    elif isinstance(function, Alias) and function.is_index:
        indices = {0}
    narrow = is_narrow(function.context.dtype)
    widens = not narrow or isinstance(function, Reduce)
    return Usage(narrow and Role.VALUE in roles, widens, frozenset(indices))


def usage_of_expansion(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Usage:
    usages = {n: usage_of(n.function, len(n._sources)) for n in ordered_nodes(outputs)}
    exact: set[Variable] = set()
    passing: set[Node | None] = set()
    for node, usage in reversed(usages.items()):
        passes = node in passing and not usage.narrows
        for position, x in enumerate(node._sources):
            if (passes or position in usage.indices) and is_float(x.dtype):
                exact.add(x)
                passing.add(x._parent)
    return Usage(
        any(usage.narrows for usage in usages.values()),
        any(usage.widens for usage in usages.values()),
        frozenset(i for i, x in enumerate(inputs) if x in exact),
    )


def stays_wide(usage: Usage, inputs: Sequence[Variable], has_graph: bool) -> bool:
    """Whether a call computes on a reduction's result, and on nothing that has 16 bits.

    Without a graph, neither the source of a value nor its use is known, so any float32 counts.
    """
    values = [x for position, x in enumerate(inputs) if position not in usage.indices]
    if usage.narrows or any(is_narrow(x.dtype) for x in values):
        return False
    return any(x._wide or not has_graph for x in values)


def widen_sources(indices: Iterable[Variable]) -> list[Node]:
    """Make the arithmetic behind `indices` keep float32. Returns the changed nodes, in order."""
    changed = []
    stack = list(indices)
    while stack:
        x = stack.pop()
        node = x._parent
        if node is None or not is_float(x.dtype) or not is_narrow(node.context.dtype):
            continue
        if not usage_of(node.function, len(node._sources)).narrows:
            node.context = node.context.widened()
            changed.append(node)
            stack += node.inputs
    if any(x._planned for node in changed for x in node.outputs):
        edits.note()
    return sorted(changed, key=lambda node: node._serial)
