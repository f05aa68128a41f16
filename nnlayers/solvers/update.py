"""The nodes of an update: each reads gradients through their storage, and overwrites state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from nnlayers.functions.arrays.control import incremented
from nnlayers.functions.elementwise.arithmetic import choose
from nnlayers.graph.composite import Composite, overwrite
from nnlayers.graph.function import Variables
from nnlayers.graph.variable import Variable

#: Takes the weight, its gradient, its states, the step count, the learning rate and, if fused, the
#: rate of decay; then the hyperparameters by name. Returns the new weight and states.
Rule = Callable[..., Variable | Sequence[Variable]]


def rule_of(solver: type[Any]) -> Rule:
    defined = inspect.getattr_static(solver, "rule", None)
    if defined is None or inspect.isfunction(defined):
        raise TypeError(
            f"{solver.__name__} must define rule(w, g, *states, t, lr, **hyperparameters) as a "
            "@staticmethod"
        )
    rule: Rule = solver.rule
    return rule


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
        result = self.rule(w, g, *states, count, *rates, **dict(self.settings))
        values = result if isinstance(result, (tuple, list)) else (result,)
        have = [y.shape if isinstance(y, Variable) else y for y in values]
        if have != (want := [x.shape for x in (w, *states)]):
            raise ValueError(
                f"its rule must return the weight and then each state, of shapes {want}, got {have}"
            )
        for target, value in zip((w, *states, t), (*values, count), strict=True):
            overwrite(target, choose(inputs[-1], value, target) if self.conditional else value)
        return (count,)
