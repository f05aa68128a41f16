"""Reducing a statement's result on top of what earlier ones put in the same array."""

from __future__ import annotations

from nnlayers.functions.reductions.log_sums import log_add
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Kind, argument, kind_of
from nnlayers.ir.reducers import REDUCERS


def accumulated(reduction: str, earlier: Variable, new: Variable) -> Variable:
    operands, values = (new, earlier), [argument(k, Kind.ANY) for k in range(2)]
    kinds = [kind_of(x.dtype) for x in operands]
    if Kind.FLOAT in kinds and reduction in ("max", "min"):
        (nothing,) = REDUCERS[reduction].identity
        for k in (k for k, kind in enumerate(kinds) if kind is Kind.INT):
            values[k] = _where_unwritten(reduction, k, nothing)
    # On a tie the second operand has the gradient, and the earlier term should.
    first, second = values
    merge = REDUCERS[reduction].merge
    merged = [log_add(first, second)] if reduction == "logsumexp" else merge((first,), (second,))
    y: Variable = Elementwise(merged, "LoopNest")(*operands)
    return y


def as_start(reduction: str, earlier: Variable, kind: Kind) -> Variable:
    """`earlier` for a recurrence whose terms have `kind`, and which may add to any element."""
    if reduction not in ("max", "min") or kind_of(earlier.dtype) is not Kind.INT:
        return earlier
    (infinity,) = REDUCERS[reduction].identity
    far = infinity if kind is Kind.FLOAT else 2**62 if infinity > 0 else -(2**62)
    start: Variable = Elementwise([_where_unwritten(reduction, 0, far)], "LoopNest")(earlier)
    return start


def _where_unwritten(reduction: str, position: int, value: float) -> Expr:
    """An integer argument, with `value` in place of the extreme one that stands for infinity."""
    x = argument(position, Kind.INT)
    return s.where(x == REDUCERS[reduction].start([Kind.INT])[0], value, x)
