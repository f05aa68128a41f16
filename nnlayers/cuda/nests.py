"""Loop nests on the GPU, as generated kernels."""

from __future__ import annotations

from nnlayers.cuda import device
from nnlayers.cuda.kernel import Kernel
from nnlayers.cuda.nest_source import nest_kernels
from nnlayers.functions.nests import RunNest
from nnlayers.graph.function import Arrays, Specs


class RunNestCuda(RunNest, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        context, outputs = self.context, super().setup(inputs)
        dtypes = [x.dtype for x in inputs], [y.dtype for y in outputs], context.wide_dtype
        planned = nest_kernels(self.gather, *dtypes, device.gpu_of(context).processors)
        self.kernels = [Kernel(context, k.text, "nest", k.blocks, k.threads) for k in planned]
        return outputs + (planned[0].outputs if len(planned) > 1 else ())

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        results, parts = outputs[: len(self.nest.values)], outputs[len(self.nest.values) :]
        self.kernels[0](*inputs, *(parts or results))
        if parts:
            self.kernels[1](*parts, *results)
