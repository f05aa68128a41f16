"""Per-sample weight gradients, from the direct kernel's partial sums: one part is one sample."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnlayers.cpu.convolutions import Direct, order_of_x
from nnlayers.cpu.kernel import FLOATS, CpuKernel, Native, ceil_div, task_count
from nnlayers.cpu.launches import Launch
from nnlayers.cpu.library import Unit
from nnlayers.cpu.tiles import choose_tile
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Spec, channels_last
from nnlayers.plan.layout import Layouts
from nnlayers.transforms.sample_gradients import SampleWeightGrads


class SampleWeightGradsCpu(Direct, Native, SampleWeightGrads, extension="cpu", dtypes=FLOATS):
    def accepts(self, inputs: Specs) -> bool:
        """Groups are left to the grouped form, which has a kernel for depthwise ones."""
        return self.groups == 1 and super().accepts(inputs)

    def layouts(self, inputs: Specs) -> Layouts:
        x, dy = inputs
        return Layouts([order_of_x(x), channels_last(dy.ndim)], [tuple(range(x.ndim))])

    def setup(self, inputs: Specs) -> Specs:
        (dw,), (x, dy) = super().setup(inputs), inputs
        rows, filters, work = math.prod(dw.shape[1:]), dy.shape[1], self.flops(inputs, (dw,))
        tile = choose_tile(rows, filters, dw.dtype)
        panels = self.samples * ceil_div(filters, tile.panel)
        wanted = task_count(panels * rows, work // 8)
        blocks = min(ceil_div(wanted, panels), ceil_div(rows, 4 * tile.rows))
        phases, padding, padded = self._padding(x)
        phases["convolve"] = task_count(panels * blocks, work // 8)
        w = Spec((filters, *dw.shape[1:]), dw.dtype)
        constants = self._constants(x, w) | padding | tile.constants | {"ROW_BLOCKS": blocks}
        unpack = {"unpack": task_count(dw.size, dw.size)}
        # Unpacked as groups, the parts stay apart.
        summing, unpacking = {"PARTS": self.samples}, {"PARTS": 1, "GROUPS": self.samples}
        self._kernels = [
            CpuKernel("convolution_weight.c", tasks, dw.dtype, work, "", **(constants | sizes))
            for tasks, sizes in ((phases, summing), (unpack, unpacking))
        ]
        return dw, padded, Spec((panels, rows, tile.panel), dw.dtype)

    def units(self) -> list[Unit]:
        return [kernel.unit for kernel in self._kernels]

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        return (kernel.launch(inputs + outputs) for kernel in self._kernels)
