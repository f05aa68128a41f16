"""The nodes of an update: each reads gradients through their storage, and overwrites state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nnlayers.graph.composite import Composite, overwrite
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Variables
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr, Int

#: Takes the weight, its gradient, its states, the step count, the learning rate and, if fused, the
#: rate of decay; then the hyperparameters by name. Returns the new weight and states.
Rule = Callable[..., Sequence[Variable]]


@elementwise
def incremented(count: Int) -> Int:
    return count + 1


@elementwise
def _select(condition: Expr, new: Expr, old: Expr) -> Expr:
    return s.where(condition, new, old)


@elementwise
def _select_count(condition: Expr, new: Int, old: Int) -> Int:
    return s.where(condition, new, old)


class Update(Composite):
    """One parameter's update, from (w, g, *states, t, *rates) and, if `conditional`, a switch.

    `arrays` is the number of inputs before `t`.
    """

    def __init__(
        self,
        solver: str,
        rule: Rule,
        settings: tuple[tuple[str, Any], ...],
        arrays: int,
        conditional: bool,
    ) -> None:
        self.solver, self.rule, self.settings = solver, rule, settings
        self.arrays, self.conditional = arrays, conditional

    @property
    def name(self) -> str:
        return self.solver

    def expand(self, inputs: Variables) -> Variables:
        w, g, *states = inputs[: self.arrays]
        t, *rates = inputs[self.arrays : len(inputs) - self.conditional]
        count = incremented(t)
        values = self.rule(w, g, *states, count, *rates, **dict(self.settings))
        for target, value in zip((w, *states, t), (*values, count), strict=True):
            select = _select if is_float(value.dtype) else _select_count
            overwrite(target, select(inputs[-1], value, target) if self.conditional else value)
        return (count,)
