"""A loop nest in ONNX: every term at once, in a tensor with an axis for each loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnlayers.graph.spec import DType
from nnlayers.io.onnx import formulas
from nnlayers.io.onnx.sketch import Sketch, Tensor
from nnlayers.kernels.nests.affine import Affine, Guard, address, row_major
from nnlayers.kernels.nests.nest import Nest, Read

_SCATTERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


class _Points:
    def __init__(self, sketch: Sketch, nest: Nest) -> None:
        self._sketch, self._nest, count = sketch, nest, len(nest.extents)
        self._variables = [
            sketch.reshape(sketch.arange(n), [n] + [1] * (count - 1 - v))
            for v, n in enumerate(nest.extents)
        ]

    def values(self, form: Affine) -> Tensor:
        sketch = self._sketch
        total = sketch.constant(form.offset)
        for v, coefficient in form.terms:
            term = sketch("Mul", self._variables[v], sketch.constant(coefficient))
            total = sketch("Add", total, term)
        return total

    def guarded(self, tensor: Tensor, guards: Sequence[Guard], otherwise: Tensor) -> Tensor:
        sketch = self._sketch
        for guard in guards:
            value = self.values(guard.value)
            above = sketch("GreaterOrEqual", value, sketch.constant(0))
            inside = sketch("And", above, sketch("Less", value, sketch.constant(guard.size)))
            tensor = sketch("Where", inside, tensor, otherwise)
        return tensor

    def places(self, subscripts: Sequence[Affine], shape: tuple[int, ...]) -> Tensor:
        """Positions in the flat array, with 0 for those that fall outside."""
        flat = self.values(address(subscripts, row_major(shape)))
        return self.guarded(flat, self._nest.checks(subscripts, shape), self._sketch.constant(0))

    def read(self, leaf: Read, tensor: Tensor, dtype: DType) -> tuple[Tensor, DType]:
        sketch, shape = self._sketch, self._nest.operands[leaf.operand]
        found = sketch("Gather", sketch.reshape(tensor, [-1]), self.places(leaf.subscripts, shape))
        guards = self._nest.checks(leaf.subscripts, shape)
        return self.guarded(found, guards, sketch.constant(leaf.padding, dtype)), dtype


def translate(sketch: Sketch, nest: Nest, inputs: Sequence[tuple[Tensor, DType]]) -> Tensor:
    """The nest's first output, in float32."""
    points, identity = _Points(sketch, nest), nest.identities[0]
    leaves = [
        points.read(leaf, *inputs[leaf.operand])
        if isinstance(leaf, Read)
        else (points.values(leaf), np.dtype(np.int64))
        for leaf in nest.leaves
    ]
    (terms,) = formulas.translate(sketch, nest.values[:1], leaves)
    terms = sketch.cast(terms, formulas.DTYPES[nest.values[0].kind], np.float32)
    guards = [*nest.guards, *nest.checks(nest.target, nest.shape)]
    terms = points.guarded(terms, guards, sketch.constant(identity, np.float32))
    terms = sketch("Expand", terms, sketch.constant(nest.extents))
    if nest.reduced:
        terms = sketch(f"Reduce{nest.reduction.capitalize()}", terms, sketch.constant(nest.reduced))
    kept = sketch.constant([n if v in nest.kept else 1 for v, n in enumerate(nest.extents)])
    places = sketch("Expand", points.places(nest.target, nest.shape), kept)
    flat = sketch(
        "ScatterElements",
        sketch.full([math.prod(nest.shape)], identity, np.float32),
        sketch.reshape(places, [-1]),
        sketch.reshape(terms, [-1]),
        reduction=_SCATTERS[nest.reduction],
    )
    return sketch.reshape(flat, nest.shape)
