"""Arrays made from numbers alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import full, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import as_shape
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int
from nnlayers.ir.symbols import as_float, of_numbers

__all__ = ["arange", "constant", "linspace"]


@operation("Constant")
def constant(val: float = 0, shape: Sequence[int] = ()) -> Variable:
    """An array of `shape` that holds `val` everywhere."""
    return full(as_shape(shape), float(np.asarray(val).item()))


@elementwise
def _from_start(index: Expr, *, start: float, step: float) -> Expr:
    return start + index * step


@of_numbers
def _count(start: float, stop: float, step: float) -> int:
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"needs finite numbers and a step other than 0, got {start, stop, step}")
    # Rounding error in the quotient must not let `stop` itself in.
    return max(math.ceil((stop - start) / step * (1 - 1e-12)), 0)


@operation("Arange")
def arange(start: float, stop: float, step: float = 1) -> Variable:
    """`start, start + step, ...` up to but not including `stop`, on one axis.

    It is never under 32 bits, so that it can index: bfloat16 counts only to 256.
    """
    count = _count(start, stop, step)
    with widened():
        y: Variable = _from_start(positions((count,), 0), start=start, step=as_float(step))
    return y


@elementwise
def _from_nearer_end(index: Int, *, start: float, stop: float, step: float, last: float) -> Expr:
    return s.where(2 * index <= last, start + index * step, stop - (last - index) * step)


@operation("Linspace")
def linspace(start: float, stop: float, num: int) -> Variable:
    """`num` evenly spaced values on one axis, of which the first is `start` and the last `stop`."""
    index = positions(as_shape(num, "num"), 0)
    last = index.size - 1
    step = (stop - start) / max(last, 1)
    y: Variable = _from_nearer_end(index, start=start, stop=stop, step=step, last=last)
    return y
