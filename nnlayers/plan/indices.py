"""Keeps float64 in the ops between a float64 value and the index that it ends up as.

It is a pass, because a leaf may get its type after the graph is built, and because such arithmetic
also lies inside expansions, as a nest's loaded subscripts do.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import Elementwise, cast
from nnlayers.graph.function import BUILDER, INDEX_DTYPE, Role, Variables
from nnlayers.graph.generated import Generated
from nnlayers.graph.precision import integer_arguments, usage_of
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.plan.ops import Graph, Op, Value
from nnlayers.plan.rewrite import Rewrite, called_again


def keep_indices_exact(graph: Graph, native: bool) -> Graph:
    doubles, readers = _from_doubles(graph)
    exact = _behind_indices(readers) & doubles
    if not exact:
        return graph
    rewrite, wide = Rewrite(graph, native), dict[Value, Variable]()
    for op in readers:
        passes_on = not exact.isdisjoint(op.outputs) and _can_keep_digits(op)
        # Other formulas must see the same number, or `x % 1` might not be what `x // 1` leaves.
        reads = isinstance(op.function, Generated) and not exact.isdisjoint(op.inputs)
        if not (passes_on or reads) or (_is_double(op) and wide.keys().isdisjoint(op.inputs)):
            continue
        with rewrite.beside(op):
            inputs = tuple(wide[x] if x in wide else rewrite.variable(x) for x in op.inputs)
            context = op.function.context
            if isinstance(op.function, Elementwise):
                whole = integer_arguments(op.function)
                inputs = tuple(
                    cast(x, INDEX_DTYPE) if i in whole else x for i, x in enumerate(inputs)
                )
            if any(x.dtype == np.float64 for x in inputs):
                context = context.replace(type_config="double")
            with CONTEXT.scope(context):
                for old, new in zip(op.outputs, _called_on(op, inputs), strict=True):
                    rewrite.replace(old, cast(new, old.dtype))
                    if old in exact:  # A backward that runs alone loads it from its storage.
                        rewrite.store_instead(old, new)
                        wide[old] = new
    return rewrite.result()


def _from_doubles(graph: Graph) -> tuple[set[Value], list[Op]]:
    """The reals that are float64 or are computed from such, and the ops that read any of them."""
    doubles, readers = {x for x in graph.loads if x.dtype == np.float64}, []
    for op in graph.ops:
        if doubles and not doubles.isdisjoint(op.inputs):
            readers.append(op)
            if _can_keep_digits(op):
                doubles.update(y for y in op.outputs if is_float(y.dtype))
        doubles.update([y for y in op.outputs if y.dtype == np.float64])
    return doubles, readers


def _behind_indices(ops: Sequence[Op]) -> set[Value]:
    found: set[Value] = set()
    for op in reversed(ops):
        if any(y in found and is_float(y.dtype) for y in op.outputs) and _can_keep_digits(op):
            found.update(op.inputs)
        else:
            found.update(op.inputs[i] for i in usage_of(op.function, len(op.inputs)).indices)
    return found


def _can_keep_digits(op: Op) -> bool:
    """Products and users' Functions take the compute type by design."""
    return op.key.shareable and Role.VALUE not in map(op.function._role, range(len(op.inputs)))


def _is_double(op: Op) -> bool:
    """Whether it rounds nothing as it is."""
    if any(is_float(y.dtype) and y.dtype != np.float64 for y in op.outputs):
        return False
    function = op.function
    real = function.real if isinstance(function, Elementwise) else function.context.dtype
    return real == np.float64 or not isinstance(function, Generated)


def _called_on(op: Op, inputs: Variables) -> Variables:
    call = called_again(op)
    if isinstance(call, Elementwise) and call.dtype is not None and is_float(call.dtype):
        call.dtype = np.dtype(np.float64)  # What `F.cast` asks for is in its formula too.
    return BUILDER.get().call(call, inputs)
