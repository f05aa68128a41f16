"""The arrays that a nest reads or writes whole, with one loop variable for each axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from nnlayers.graph import views
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.ir.affine import Affine
from nnlayers.ir.nest import Nest, Read


class WholeArray:
    """An array whose axes are the given loop variables, each whole."""

    def __init__(self, x: Variable, variables: list[int], extents: Shape) -> None:
        self.variables, self.extents = variables, extents
        self.array = views.reshape(x, [extents[v] for v in variables])

    def grouped(self, groups: Iterable[Sequence[int]]) -> Variable:
        """With one axis for each group of variables. Those that it lacks count as size 1."""
        present = [[v for v in group if v in self.variables] for group in groups]
        ordered = views.transpose(self.array, [self.variables.index(v) for g in present for v in g])
        return views.reshape(ordered, [math.prod(self.extents[v] for v in g) for g in present])


def whole_axes(nest: Nest, subscripts: Sequence[Affine], shape: Shape) -> list[int] | None:
    """The variable of each axis longer than 1, if those are distinct and cover the array."""
    variables = []
    for subscript, n in zip(subscripts, shape, strict=True):
        moving = [(v, c) for v, c in subscript.terms if nest.extents[v] > 1]
        if subscript.span(nest.extents) != (0, n - 1) or [c for _, c in moving] not in ([], [1]):
            return None
        variables += [v for v, _ in moving]
    return variables if len(set(variables)) == len(variables) else None


def as_whole(nest: Nest, read: Read, inputs: Sequence[Variable]) -> WholeArray | None:
    x = inputs[read.operand]
    variables = whole_axes(nest, read.subscripts, x.shape)
    return None if variables is None else WholeArray(x, variables, nest.extents)
