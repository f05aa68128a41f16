"""Support for functions whose results' shapes depend on their inputs' values.

Such a function reads those values when it is called, and its node keeps the shapes found then. A
later run computes everything again, and raises if the shapes no longer fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from nnlayers.graph.context import AUTO_FORWARD
from nnlayers.graph.function import (
    BUILDER,
    INDEX_DTYPE,
    Arrays,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
    as_variable,
)
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.plan.fallback import RunsOnHost
from nnlayers.plan.ops import ChecksInputs


def values_now(x: Any, name: str) -> np.ndarray:
    """What `x` holds. A result is computed first, unless that would write state."""
    if isinstance(BUILDER.get(), Tracer):
        raise ValueError(f"{name}: its shape depends on values, which an expansion cannot see")
    variable = as_variable(x)
    if variable.parent is not None:
        computed = variable.data._storage.has_value
        if not (computed and AUTO_FORWARD.get()):
            if not any(node._writes for node in ordered_nodes([variable])):
                variable.forward()
            elif not computed:
                raise ValueError(
                    f"{name}: its shape depends on the values of {variable!r}: call forward on "
                    "that first, or use auto_forward"
                )
    return variable.data.get_data("r")


class FindIndices(ChecksInputs, RunsOnHost, Function):
    """Integer arrays that the host finds from the inputs. `fitted` settles their shapes."""

    roles = (Role.STORED,)
    waits = True

    _caller: str
    _shapes: tuple[Shape, ...]

    def find(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def fitted(self, caller: str, *inputs: Any) -> Self:
        """This function, for the shapes that the inputs' present values give."""
        self._caller = caller
        found = self.find(*(values_now(x, caller) for x in inputs))
        self._shapes = tuple(array.shape for array in found)
        return self

    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(shape, INDEX_DTYPE) for shape in self._shapes)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        for output, found in zip(outputs, self.find(*inputs), strict=True):
            if found.shape != output.shape:
                raise ValueError(
                    f"{self._caller}: the values now give indices of shape {found.shape}, but the "
                    f"graph was built for {output.shape}: build it again"
                )
            output[...] = found

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (None,) * len(inputs)
