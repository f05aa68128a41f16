"""The position of each row's extreme, on the GPU."""

from __future__ import annotations

import numpy as np

from nnlayers.cuda.kernel import Kernel, ceil_div, power_of_two_above
from nnlayers.functions.reduction import ArgExtreme, key_dtype
from nnlayers.graph.function import Arrays, Specs

_THREADS = 256


class ArgExtremeCuda(ArgExtreme, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (x,), (y,) = inputs, super().setup(inputs)
        keys = key_dtype(x.dtype)
        row_threads = min(_THREADS, power_of_two_above(ceil_div(x.shape[-1], 4)))
        self.kernel = Kernel.from_file(
            self.context,
            "arg_extreme.cu",
            "arg_extreme",
            ceil_div(y.size, _THREADS // row_threads),
            _THREADS,
            T=x.dtype,
            Key=keys if keys.itemsize >= 4 else np.dtype(np.int32),  # Warps exchange whole words.
            ROWS=y.size,
            LENGTH=x.shape[-1],
            THREADS=_THREADS,
            ROW_THREADS=row_threads,
            GREATEST=self.op == "max",
        )
        return (y,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs)
