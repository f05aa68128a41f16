"""The nodes of an update: each reads gradients through their storage, and overwrites state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nnlayers.functions.arithmetic import choose
from nnlayers.functions.control import incremented
from nnlayers.graph.composite import Composite, overwrite
from nnlayers.graph.function import Variables
from nnlayers.graph.variable import Variable

#: Takes the weight, its gradient, its states, the step count, the learning rate and, if fused, the
#: rate of decay; then the hyperparameters by name. Returns the new weight and states.
Rule = Callable[..., Sequence[Variable]]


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
            overwrite(target, choose(inputs[-1], value, target) if self.conditional else value)
        return (count,)
