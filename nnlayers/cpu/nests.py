"""Loop nests as generated C."""

from __future__ import annotations

from nnlayers.cpu.kernel import FLOATS, Kernel, Native
from nnlayers.cpu.nest_source import NestSource, choose_lanes
from nnlayers.functions.nests import RunNest
from nnlayers.graph.function import Layouts, Specs
from nnlayers.graph.spec import Spec, dense_strides


class RunNestCpu(Native, RunNest, extension="cpu", dtypes=FLOATS):
    def layouts(self, inputs: Specs) -> Layouts:
        *operands, output = choose_lanes(self.gather, self.context.dtype).orders
        return Layouts(operands, [output] * len(self.nest.values))

    def setup(self, inputs: Specs) -> Specs:
        real = self.context.dtype
        lane, orders = choose_lanes(self.gather, real)
        strides = dense_strides(self.nest.shape, orders[-1])
        outputs = tuple(Spec(y.shape, y.dtype, strides) for y in super().setup(inputs))
        source = NestSource(self.gather, lane, inputs, outputs)
        text = f'#include "scalar.h"\n{source.text}'
        self.kernel = Kernel(None, source.phases, real, source.work, text)
        return outputs + source.scratch
