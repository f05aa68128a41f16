"""Functions that steer the graph rather than compute."""

from __future__ import annotations

from nnlayers.graph.composite import overwrite
from nnlayers.graph.operation import operation
from nnlayers.graph.variable import Variable

__all__ = ["assign", "identity"]


@operation("Assign")
def assign(dst: Variable, src: Variable) -> Variable:
    """Write `src` to `dst`, which has its shape, at every forward, and return those values."""
    overwrite(dst, src)
    return src


@operation("Identity")
def identity(x: Variable) -> Variable:
    """A copy of `x`."""
    return x
