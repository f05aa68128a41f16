"""The Function that runs a RowSum. Only the GPU's rewrite makes one, so NumPy has no reference."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import Kernel, index_constants, read_source
from nnlayers.cuda.schedules.row_sums import THREADS, CudaRowSum
from nnlayers.cuda.sizes import with_sizes_passed
from nnlayers.graph.function import Arrays, Function, Role, Specs
from nnlayers.graph.spec import Shape, Spec
from nnlayers.ir.row_sum import RowSum
from nnlayers.plan.family import generalised_row_sum


class SumRows(Function):
    roles = (Role.STORED,)

    def __init__(self, total: RowSum, shape: Shape) -> None:
        self.total, self.shape = total, shape

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(self.shape, self.context.wide_dtype),)


class SumRowsCuda(SumRows, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (y,) = super().setup(inputs)
        dtypes, capability = [x.dtype for x in inputs], device.gpu_of(self.context).capability
        writer = CudaRowSum(generalised_row_sum(self.total), dtypes, y.dtype, capability)
        source, self._sizes = with_sizes_passed(writer.source())
        reach = Spec((max(math.prod(self.total.extents), writer.blocks * THREADS),), bool)
        source, size = read_source("row_sums.cuh") + source, (writer.blocks, THREADS)
        constants: dict[str, Any] = index_constants(*inputs, y, reach)
        self.kernel = Kernel(self.context, source, "row_sum", *size, **constants)
        return (y,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        gpu = device.gpu_of(self.context)
        if self.total.target.row:
            gpu.fill(outputs[0], 0)
        self.kernel(*inputs, *outputs, self._sizes, np.uint64(gpu.fault_address))
