"""Non-maximum suppression on the GPU."""

from __future__ import annotations

from nnlayers.cuda.kernel import WARP, Kernel, family_sizes, power_of_two_above
from nnlayers.functions.vision.nms import Suppress
from nnlayers.graph.function import Arrays, Specs

_MOST_THREADS = 256


class SuppressCuda(Suppress, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        samples, groups, count = inputs[1].shape
        self.kernel = Kernel.from_file(
            self.context,
            "nms.cu",
            "suppress",
            samples * groups,
            min(_MOST_THREADS, max(WARP, power_of_two_above(count))),
            T=inputs[0].dtype,
            GROUPS=groups,
            GREEDY=self.greedy,
            **family_sizes("nms", COUNT=count),
        )
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs, self.context.wide_dtype.type(self.limit))
