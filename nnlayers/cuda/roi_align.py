"""RoI align on the GPU."""

from __future__ import annotations

import math

from nnlayers.cuda import device
from nnlayers.cuda.kernel import Kernel, family_sizes, launch_size
from nnlayers.functions.vision.roi_align import OverRegions, PoolRegions, SpreadRegions
from nnlayers.graph.function import Arrays, Specs


def _kernel(function: OverRegions, inputs: Specs, name: str, threads: int) -> Kernel:
    return Kernel.from_file(
        function.context,
        "roi_align.cu",
        name,
        *launch_size(threads),
        T=inputs[0].dtype,
        SAMPLES=function.samples,
        **family_sizes("roi_align", IMAGES=function.images, BINS=function.bins),
    )


class PoolRegionsCuda(PoolRegions, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        self.kernel = _kernel(self, inputs, "pool_regions", math.prod(self.bins))
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs)


class SpreadRegionsCuda(SpreadRegions, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        if self.context.deterministic:
            self.kernel = _kernel(
                self, inputs, "spread_regions_in_order", math.prod(self.images[:2])
            )
        else:
            self.kernel = _kernel(self, inputs, "spread_regions", math.prod(self.bins))
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        device.gpu_of(self.context).fill(outputs[0], 0)
        self.kernel(*inputs, *outputs)
