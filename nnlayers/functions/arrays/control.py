"""Functions that steer the graph rather than compute."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnlayers.graph import views
from nnlayers.graph.composite import Composite, overwrite
from nnlayers.graph.context import COMPUTE_TYPES
from nnlayers.graph.elementwise import Elementwise, full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Gradients, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.registry import registered
from nnlayers.graph.spec import DType, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int, Kind, argument, narrowed

__all__ = ["assign", "cast", "identity", "sink", "unlink"]


@elementwise
def standing_in(value: Expr, x: Expr) -> Expr:
    """`value`, whose gradient goes to `x` instead."""
    return s.straight_through(value, x)


@elementwise
def incremented(count: Int) -> Int:
    return count + 1


@operation("Assign")
def assign(dst: Variable, src: Variable) -> Variable:
    """Write `src` to `dst`, which has its shape, at every forward, and return those values.

    The result stands for `dst`: its gradient goes there, and none goes to `src`.
    """
    if dst.shape != src.shape:
        raise ValueError(f"src has shape {src.shape}, expected that of dst, {dst.shape}")
    y: Variable = standing_in(src, dst) if is_float(src.dtype) else views.detach(src)
    overwrite(dst, src)
    return y


def _stored_type(dtype: DTypeLike) -> DType:
    try:
        target = COMPUTE_TYPES["bfloat16"] if dtype == "bfloat16" else np.dtype(dtype)
    except TypeError:
        raise TypeError(f"cast: dtype must be a NumPy type or its name, got {dtype!r}") from None
    if (
        dtype is None
        or target.itemsize > 8
        or not (target.kind in "biuf" or target.name == "bfloat16")
    ):
        raise TypeError(f"cast: dtype must be bool, an integer type or a float type, got {dtype}")
    return target


@registered("Cast")
@registered("Cast")
def cast(x: Variable | Any, dtype: DTypeLike) -> Any:
    """`x` stored as `dtype`, whatever the context's compute type.

    A real truncates to an integer, an integer wraps around if it does not fit, and anything but 0
    is true. Only a real result has a gradient.
    """
    target = _stored_type(dtype)
    if isinstance(x, Expr):
        return narrowed(x, target)
    value = narrowed(argument(0, Kind.ANY), target)
    return Elementwise([value], "Cast", (("dtype", target),), target)(x)


@operation("Identity", in_formula=lambda x: x)
def identity(x: Variable) -> Variable:
    """A copy of `x`."""
    return x


@operation("Unlink", in_formula=s.stop_gradient)
def unlink(x: Variable) -> Variable:
    """A copy of `x` through which no gradient flows."""
    return views.detach(x)


class Sink(Composite):
    """Without `one_input_grad`, the second half of the inputs are the first half's gradients."""

    def __init__(self, one_input_grad: bool) -> None:
        self.one_input_grad = one_input_grad

    @property
    def _is_pure(self) -> bool:
        return self.one_input_grad  # Else its gradient is whatever the seeds hold by then.

    def expand(self, inputs: Variables) -> Variables:
        return (full((), 0),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        if self.one_input_grad:
            return tuple(full(x.shape, 1) for x in inputs)
        seeds = inputs[len(inputs) // 2 :]
        return seeds + (None,) * len(seeds)


def _own_gradient(x: Variable) -> Variable:
    # A leaf's is already where backward would add it.
    return Variable._on(x.grad) if x.parent else full(x.shape, 0)


@registered("Sink")
def sink(*x: Variable, one_input_grad: bool = True) -> Variable:
    """A zero of shape () whose `forward` computes all of `x`, which become persistent.

    Its `backward` starts each input from a gradient of 1, or without `one_input_grad` from the
    input's own `.g`.
    """
    if not x or not all(isinstance(v, Variable) for v in x):
        raise TypeError(f"sink: needs one Variable or more, got {x!r}")
    for v in x:
        v.persistent = True
    y: Variable = Sink(one_input_grad)(*x, *(() if one_input_grad else map(_own_gradient, x)))
    return y
