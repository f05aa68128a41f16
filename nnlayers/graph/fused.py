"""Fused: a gradient kernel that stands in for a slower, differentiable reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnlayers.graph.composite import Composite, pull_back_through
from nnlayers.graph.function import BUILDER, Function, Gradients, Variables
from nnlayers.graph.variable import Variable

Operands = Sequence[Variable | None]


class Fused:
    """Computes a `backward` with `kernel`; higher orders differentiate `reference`.

    Call it as `backward` is called, with None for whatever neither needs. `kernel` gets the rest,
    in order, and returns the gradients of the first inputs.
    """

    def __init__(self, kernel: Function, reference: Callable[..., Gradients]) -> None:
        self.kernel, self.reference = kernel, reference

    def __call__(self, grads: Operands, inputs: Operands, outputs: Operands) -> Gradients:
        groups = (grads, inputs, outputs)
        present = tuple(tuple(x is not None for x in group) for group in groups)
        operands = [x for group in groups for x in group if x is not None]
        function = _FusedGradient(self.kernel, _Reference(self.reference, present))
        results = BUILDER.get().call(function, operands)
        return (*results, *(None,) * (len(inputs) - len(results)))


@dataclass(frozen=True)
class _Reference:
    backward: Callable[..., Gradients]
    present: tuple[tuple[bool, ...], ...]

    def __call__(self, *operands: Variable) -> Gradients:
        remaining = iter(operands)
        return self.backward(
            *(tuple(next(remaining) if given else None for given in g) for g in self.present)
        )


class _FusedGradient(Composite):
    def __init__(self, kernel: Function, reference: _Reference) -> None:
        self.kernel, self.reference = kernel, reference

    @property
    def name(self) -> str:
        return self.kernel.name

    def expand(self, inputs: Variables) -> Variables:
        return BUILDER.get().call(self.kernel, inputs)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        missing: Any = (None,) * (len(self.reference.present[1]) - len(grads))
        return pull_back_through(self.reference, inputs, (*grads, *missing))
