"""What happens to gradients before an update: scaling, clipping, decay and the overflow check."""

from __future__ import annotations

import math
from collections.abc import Sequence

import nnlayers.functions as F
from nnlayers.graph.composite import Composite, overwrite
from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Specs, Variables
from nnlayers.graph.generated import Generated, broadcasting_kernel
from nnlayers.graph.operation import operation
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import reshape
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, argument
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.reducers import REDUCERS, reduced

INITIAL_LOSS_SCALE = 2.0**15
_LARGEST_LOSS_SCALE = 2.0**24
_STEPS_BEFORE_DOUBLING = 2000
# Gradients are measured both as they are and times this, in case their squares overflow.
_SHRINK = 2.0**-70


@operation("StoreGradient")
def store(target: Variable, gradient: Variable) -> Variable:
    """`gradient`, written to `target`. Unlike `F.assign`, it never reads what was there."""
    overwrite(target, gradient)
    return gradient


def _total(op: str, x: Variable, shape: Shape = ()) -> Variable:
    return reshape(reduce(op, x, tuple(range(x.ndim))), shape)


class _SumOfSquares(Generated):
    """Where that overflows, it gives minus the sum for the input times `_SHRINK`."""

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((1,), self.context.wide_dtype),)

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        x, shape, real = argument(0), arrays[0].shape or (1,), self.context.wide_dtype
        plain, shrunk = (reduced(REDUCERS["sum"], term**2)[0] for term in (x, x * _SHRINK))
        result = s.where(plain == math.inf, -shrunk, plain)
        return broadcasting_kernel(shape, arrays, [result], real, range(len(shape)))


@elementwise
def _plain_and_shrunk(squares: Expr) -> tuple[Expr, Expr]:
    overflowed = squares < 0
    return (
        s.where(overflowed, math.inf, squares),
        s.where(overflowed, -squares, squares * _SHRINK * _SHRINK),
    )


@elementwise
def _clip_factor(squares: Expr, shrunk_squares: Expr, limit: Expr) -> Expr:
    plain = limit / s.sqrt(squares)
    return s.minimum(
        s.where(squares < math.inf, plain, limit / s.sqrt(shrunk_squares) * _SHRINK), 1
    )


class ClipFactor(Composite):
    """From a limit and any number of gradients, what brings their joint norm down to it."""

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((), self.context.dtype),)

    def expand(self, inputs: Variables) -> Variables:
        limit, *gradients = inputs
        each = [_SumOfSquares()(g) for g in gradients if g.size] or [full((1,), 0)]
        sums = _plain_and_shrunk(F.concatenate(*each))
        return (_clip_factor(*(_total("sum", x) for x in sums), limit),)


def clipped(gradients: Sequence[Variable], limit: Variable) -> list[Variable]:
    """`gradients`, scaled down together if their joint norm is above `limit`."""
    factor = ClipFactor()(limit, *gradients)
    return [g * factor for g in gradients]


@elementwise
def _is_special(g: Expr, *, inf: bool, nan: bool) -> Expr:
    return ((abs(g) == math.inf) & inf) | ((g != g) & nan)


@operation("HasSpecialValue")
def has_special(*gradients: Variable, inf: bool, nan: bool) -> Variable:
    """1 if any gradient holds an infinity or a NaN, of those asked for, and else 0."""
    flags = (_total("max", _is_special(g, inf=inf, nan=nan), (1,)) for g in gradients)
    return _total("max", F.concatenate(*flags))


@elementwise
def _next_scale(scale: Expr, streak: Expr, overflowed: Expr) -> tuple[Expr, Expr]:
    doubles = streak + 1 >= _STEPS_BEFORE_DOUBLING
    grown = s.where(doubles, s.minimum(2 * scale, _LARGEST_LOSS_SCALE), scale)
    halved = s.maximum(scale / 2, 1)
    return s.where(overflowed, halved, grown), s.where(doubles | (overflowed > 0), 0, streak + 1)


@operation("AdaptLossScale")
def adapt_loss_scale(scale: Variable, streak: Variable, overflowed: Variable) -> Variable:
    """Halve the scale after an overflow, and double it after a long `streak` with none."""
    new_scale, new_streak = _next_scale(scale, streak, overflowed)
    overwrite(scale, new_scale)
    overwrite(streak, new_streak)
    return overflowed
