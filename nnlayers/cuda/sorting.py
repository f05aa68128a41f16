"""Sorting on the GPU."""

from __future__ import annotations

import numpy as np

from nnlayers.cuda.kernel import Kernel, ceil_div, family_sizes, launch_size
from nnlayers.functions.indexing.sorting import ArgSort, key_dtype
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Spec

_FIRST_RUN = 64


class ArgSortCuda(ArgSort, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (x,), (order,) = inputs, super().setup(inputs)
        keys = Spec(x.shape, key_dtype(x.dtype))
        self.sort, self.merge = (
            Kernel.from_file(
                self.context,
                "sort.cu",
                name,
                *launch_size(x.size),
                T=x.dtype,
                Key=keys.dtype,
                FIRST_RUN=_FIRST_RUN,
                DESCENDING=self.descending,
                **family_sizes("sort", SIZE=x.size, LENGTH=x.shape[-1]),
            )
            for name in ("sort_runs", "merge_runs")
        )
        self.merges = (ceil_div(x.shape[-1], _FIRST_RUN) - 1).bit_length()
        return (order, keys, order, keys) if self.merges else (order, keys)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        # The merges go back and forth between two pairs of arrays, and must end in the first.
        pairs = list(zip(outputs[1::2], outputs[::2], strict=True))
        self.sort(*inputs, *pairs[self.merges % 2])
        for done in range(self.merges):
            source = (self.merges - done) % 2
            self.merge(*pairs[source], *pairs[1 - source], np.int64(_FIRST_RUN << done))
