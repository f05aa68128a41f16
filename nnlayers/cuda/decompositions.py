"""Factorisations on the GPU, one block to a matrix."""

from __future__ import annotations

import math

import numpy as np

from nnlayers.cuda.kernel import WARP, Kernel, power_of_two_above
from nnlayers.functions.linalg.decompositions import Adjugate, Cholesky, Determinant, Inverse
from nnlayers.graph.context import Context
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Spec

_MOST_THREADS = 512
# As in decompositions.cu.
_DETERMINANT, _LOG_DETERMINANT, _INVERSE, _ADJUGATE = range(4)


class _BlockPerMatrix:
    context: Context

    def prepare(self, x: Spec, name: str, result: int = _DETERMINANT) -> Spec:
        """Make the kernel, and return its scratch."""
        count, n = math.prod(x.shape[:-2]), x.shape[-1]
        width = 2 * n if result in (_INVERSE, _ADJUGATE) else n
        threads = min(_MOST_THREADS, max(WARP, power_of_two_above(n * width // 4)))
        constants = {"T": x.dtype, "N": n, "WIDTH": width, "RESULT": result}
        self.kernel = Kernel.from_file(
            self.context, "decompositions.cu", name, count, threads, **constants
        )
        return Spec((count, n, width), np.float64)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs)


class InverseCuda(_BlockPerMatrix, Inverse, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        return (*super().setup(inputs), self.prepare(inputs[0], "eliminate", _INVERSE))


class AdjugateCuda(_BlockPerMatrix, Adjugate, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        return (*super().setup(inputs), self.prepare(inputs[0], "eliminate", _ADJUGATE))


class DeterminantCuda(_BlockPerMatrix, Determinant, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        result = _LOG_DETERMINANT if self.log else _DETERMINANT
        return (*super().setup(inputs), self.prepare(inputs[0], "eliminate", result))


class CholeskyCuda(_BlockPerMatrix, Cholesky, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        return (*super().setup(inputs), self.prepare(inputs[0], "cholesky"))
