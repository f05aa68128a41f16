"""The position of each row's maximum or minimum."""

from __future__ import annotations

from nnlayers.cpu.kernel import Kernel, Native, task_count
from nnlayers.functions.reduction import ArgExtreme, key_dtype
from nnlayers.graph.function import Specs


class ArgExtremeCpu(Native, ArgExtreme, extension="cpu"):
    def accepts(self, inputs: Specs) -> bool:
        return key_dtype(inputs[0].dtype) == inputs[0].dtype

    def setup(self, inputs: Specs) -> Specs:
        (y,), (x,) = super().setup(inputs), inputs
        self.kernel = Kernel(
            "reduction.c",
            {"find_extremes": task_count(y.size, x.size)},
            self.context.wide_dtype,
            work=x.size,
            ELEMENT=x.dtype,
            ROWS=y.size,
            WIDTH=x.shape[-1],
            BEATS=">" if self.op == "max" else "<",
        )
        return (y,)
