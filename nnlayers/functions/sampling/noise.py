"""Random functions. Each draws anew at every forward, also when it is given a seed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnlayers.functions.arrays.control import unlink
from nnlayers.functions.arrays.slicing import part
from nnlayers.functions.indexing.gathering import take_along
from nnlayers.functions.indexing.sorting import ArgSort, searchsorted
from nnlayers.functions.reductions.norms import p_norm, rescale
from nnlayers.functions.reductions.scans import scan
from nnlayers.graph import views
from nnlayers.graph.composite import Composite
from nnlayers.graph.context import widened
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Gradients, Variables
from nnlayers.graph.operation import operation
from nnlayers.graph.random import Draws, uniform
from nnlayers.graph.reduce import reduce
from nnlayers.graph.registry import registered
from nnlayers.graph.spec import as_axis, as_shape, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = ["dropout", "random_choice", "vat_noise"]


@elementwise
def _drop(x: Expr, dropped: Expr, *, scale: float) -> Expr:
    return s.where(dropped, 0, x * scale)


@operation("Dropout")
def dropout(x: Variable, p: float = 0.5, seed: int = -1) -> Variable:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    The result has the shape of `x`. It is always on, so leave it out of a graph for testing.
    """
    if not 0 <= p < 1:
        raise ValueError(f"p must be at least 0 and below 1, got {p}")
    if not p:
        return x
    # The mask is a value of its own, so that a plan can keep it for backward in one byte.
    dropped = Draws(seed).chance(x.shape, float(p))
    y: Variable = _drop(x, dropped, scale=1 / (1 - p))
    return y


@elementwise
def _weight_kinds(w: Expr) -> tuple[Int, Int]:
    usable = (w >= 0) & (w < math.inf)
    return w > 0, ~usable


@elementwise
def _checked_choice(index: Int, positive: Int, unusable: Int, *, needed: int, size: int) -> Int:
    unusable = s.checked(unusable, 0, 1, "random_choice: the count of negative, inf or NaN weights")
    positive = s.checked(positive, needed, size + 1, "random_choice: the count of positive weights")
    return s.where((unusable == 0) & (positive >= needed), s.minimum(index, size - 1), 0)


@elementwise
def _arrival(w: Expr, u: Expr) -> Expr:
    """The logarithm of an exponential time of rate `w`. Sorting these samples by weight."""
    return s.log(-s.log(u)) - s.log(w)


@elementwise
def _crediting_both(x: Expr, w: Expr) -> Expr:
    return s.straight_through(x, x + w)


@operation("RandomChoice")
def random_choice(
    x: Variable, w: Variable, shape: Sequence[int] = (), replace: bool = True, seed: int = -1
) -> Variable:
    """Elements of each row of `x`, drawn with chances proportional to the weights `w`.

    (*B, N) twice gives (*B, *shape), or (*B, 1) for no shape. Without `replace`, no element is
    drawn twice. A drawn element's gradient goes to its place in both `x` and `w`.
    """
    if x.shape != w.shape or x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x {x.shape} and w {w.shape} must have one shape with a last axis")
    batch, size, sizes = x.shape[:-1], x.shape[-1], as_shape(shape) or (1,)
    count = math.prod(sizes)
    if not replace and count > size:
        raise ValueError(f"cannot draw {count} of {size} elements without replacement")
    with widened():
        if replace:
            running = scan("sum", w, -1)
            targets = uniform((*batch, count), seed) * part(running, -1, size - 1, size)
            index = searchsorted(running, targets)
        else:
            index = part(ArgSort()(_arrival(w, uniform(w.shape, seed))), -1, 0, count)
    counts = (reduce("sum", kind, (w.ndim - 1,)) for kind in _weight_kinds(w))
    index = _checked_choice(index, *counts, needed=1 if replace else count, size=size)
    population = _crediting_both(x, w) if is_float(x.dtype) else x
    return views.reshape(take_along(population, index), batch + sizes)


class VATNoise(Composite):
    def __init__(self, base_axis: int, eps: float) -> None:
        self.base_axis, self.eps = base_axis, eps

    def expand(self, inputs: Variables) -> Variables:
        x, w = inputs
        if w.shape != x.shape:
            raise ValueError(f"vat_noise: w has shape {w.shape}, expected that of x, {x.shape}")
        axes = range(as_axis(self.base_axis, x.ndim, "vat_noise: base_axis"), x.ndim)
        return (rescale(x, p_norm(x, tuple(axes)), to=self.eps),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return None, grads[0] * self.eps


@registered("VATNoise")
def vat_noise(x: Variable, w: Variable, base_axis: int = 1, eps: float = 1.0) -> Variable:
    """`eps * x / norm(x)` for each sample from `base_axis` on: virtual adversarial noise.

    Neither input has a gradient. Instead, backward stores `eps` times the result's gradient in the
    values of `w`, which has the shape of `x`.
    """
    # Backward overwrites a persistent result's gradient, and this one's lies in `w`.
    receiver = unlink(w).apply(need_grad=True, persistent=True, grad=w.data)
    y: Variable = VATNoise(base_axis, eps)(x, receiver)
    return y
