"""Which calls keep more digits than their context's type has.

Sixteen bits suit activations. They do not suit the arithmetic on a sum, such as adding 1e-8 to a
norm, nor a float on its way to being an index, since bfloat16 counts only to 256. For the same
reason a float64 on that way stays float64. A plan sees to that, in `plan/indices.py`, except for
what runs before its use is known.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nnlayers.graph.edits import edits
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.function import Function, Role
from nnlayers.graph.memory import HOST
from nnlayers.graph.node import Node
from nnlayers.graph.reduce import Reduce
from nnlayers.graph.spec import DType, is_float
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias
from nnlayers.ir.expression import Expr, Kind, arguments_of, walk

#: Float32 holds every integer below this.
_FLOAT32_COUNTS_TO = 2**24


class Usage(NamedTuple):
    """What a function does with its inputs."""

    #: It casts some to the compute type by design, as a matrix product does.
    casts: bool
    #: And that type has 16 bits.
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
        indices = integer_arguments(function)
        indices |= {
            e.payload for e in arguments_of(list(filter(_truncates, walk(function.values))))
        }
        # A float that is compared with integers is a label too.
        compares = Kind.INT in function._kinds and function.values[0].kind is Kind.BOOL
        if compares or (function.dtype is not None and function.dtype.kind in "iu"):
            indices = set(range(count))
    elif isinstance(function, Alias) and function.is_index:
        indices = {0}
    narrow = is_narrow(function.context.dtype)
    widens = not narrow or isinstance(function, Reduce)
    casts = Role.VALUE in roles
    return Usage(casts, narrow and casts, widens, frozenset(indices))


def integer_arguments(function: Elementwise) -> set[int]:
    """The positions of the inputs that it takes as integers, whatever they are stored as."""
    return {e.payload for e in arguments_of(function.results) if e.kind is Kind.INT}


def _truncates(e: Expr) -> bool:
    return e.op == "convert" and e.kind is Kind.INT and e.args[0].kind is Kind.FLOAT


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
        any(usage.casts for usage in usages.values()),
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
    """Make the arithmetic behind `indices` keep float32. Returns the changed nodes."""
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
    return changed


def double_sources(indices: Iterable[Variable]) -> list[Node]:
    """Make the arithmetic from float64 values to `indices` keep float64. Returns its nodes."""
    behind, stack = set[Node](), list(indices)
    while stack:
        x = stack.pop()
        node = x._parent
        if node is None or x._feeds_index or not is_float(x.dtype):
            continue
        x._feeds_index = True
        if not usage_of(node.function, len(node._sources)).casts:
            behind.add(node)
            stack += node.inputs
    changed = []
    for node in sorted(behind, key=lambda node: node._serial):
        if node.context.dtype != np.float64 and any(map(_is_double, node.inputs)):
            node.context = node.context.replace(type_config="double")
            changed.append(node)
    if any(x._planned for node in changed for x in node.outputs):
        edits.note()
    return changed


def _is_double(x: Variable) -> bool:
    """Whether it is float64, or will be once it is computed."""
    promised = x._parent is not None and x._parent.context.dtype == np.float64
    return x.dtype == np.float64 or (promised and is_float(x.dtype))


def exceeds_float32(inputs: Sequence[Variable]) -> bool:
    """Whether an input has a finite number that float32 cannot tell from the next integer."""
    arrays = (x._data._storage.read(HOST) for x in inputs if x.dtype == np.float64 and x.size)
    return any(_largest_finite(array) >= _FLOAT32_COUNTS_TO for array in arrays)


def _largest_finite(array: np.ndarray) -> float:
    largest = max(array.max(), -array.min())  # This needs no temporary array.
    if not np.isfinite(largest):
        largest = np.abs(array).max(initial=0, where=np.isfinite(array))
    return float(largest)
