"""Pooling on the GPU, in C order or channels-last."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from nnlayers.cuda.kernel import (
    Kernel,
    ceil_div,
    family_sizes,
    index_type,
    launch_size,
    read_source,
    vector_width,
)
from nnlayers.functions.convolutions import pooling
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import channels_last
from nnlayers.ir.sizes import varies
from nnlayers.ir.symbols import estimate
from nnlayers.plan.layout import Layouts
from nnlayers.plan.stage import ReplaysSetup

_ENOUGH_THREADS = 1 << 15
_MOST_UNROLLED = 27


def window_constants(windows: Windows) -> dict[str, Any]:
    """What `windows.cuh` needs."""
    own: dict[str, Any] = {name.upper(): sizes for name, sizes in windows.in_3d()._asdict().items()}
    own["TAPS"] = windows.taps
    return own | family_sizes("windows", INPUT=own["INPUT"], OUTPUT=own["OUTPUT"])


def _pooling_constants(windows: Windows) -> dict[str, Any]:
    """A window's size may vary too, as that of one which covers the image does."""
    own = window_constants(windows)
    own |= family_sizes("pool", KERNEL=own["KERNEL"], STRIDE=own["STRIDE"], TAPS=own["TAPS"])
    covering = math.prod(map(ceil_div, windows.kernel, windows.stride))
    is_fixed = not varies(*own["KERNEL"], *own["STRIDE"], own["TAPS"])
    for name, count in ("UNROLLED_INPUTS", windows.taps), ("UNROLLED_OUTPUTS", covering):
        own[name] = int(count) if is_fixed and count <= _MOST_UNROLLED else 1
    return own


class _PoolKernel(ReplaysSetup, pooling.Pool):
    kernel_name: ClassVar[str]

    def layouts(self, inputs: Specs) -> Layouts:
        leading = inputs[-1]
        # To the kernel, C order is channels-last with one channel and a larger batch.
        self._planar = leading.has_order() and math.prod(leading.shape[2:]) > 1
        order = tuple(range(leading.ndim)) if self._planar else channels_last(leading.ndim)
        return Layouts([order] * len(inputs), [order] * len(super().setup(inputs)))

    def setup(self, inputs: Specs) -> Specs:
        outputs = super().setup(inputs)
        y = outputs[0]
        channels = 1 if self._planar else y.shape[1]
        lanes = vector_width(channels, y.dtype)
        while lanes > 1 and estimate(y.size) // lanes < _ENOUGH_THREADS:
            lanes //= 2
        taps = [spec.dtype for spec in inputs[1:] + outputs[1:]]
        blocks, threads = launch_size(y.size // lanes)
        self.kernel = Kernel(
            self.context,
            read_source("windows.cuh") + read_source("pooling.cu"),
            self.kernel_name,
            blocks,
            threads,
            T=y.dtype,
            Tap=taps[0] if taps else np.dtype(np.uint8),
            Index=index_type(inputs[0], y),
            CHANNELS=channels,
            LANES=lanes,
            **family_sizes("pooling", SIZE=y.size),
            **_pooling_constants(self.windows),
        )
        return outputs

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs)


class MaxPoolCuda(_PoolKernel, pooling.MaxPool, extension="cuda"):
    kernel_name = "max_pool"


class SpreadToTapsCuda(_PoolKernel, pooling.SpreadToTaps, extension="cuda"):
    kernel_name = "spread_to_taps"


class PickTapsCuda(_PoolKernel, pooling.PickTaps, extension="cuda"):
    kernel_name = "pick_taps"


class SumPoolCuda(_PoolKernel, pooling.SumPool, extension="cuda"):
    kernel_name = "sum_pool"


class SpreadToWindowsCuda(_PoolKernel, pooling.SpreadToWindows, extension="cuda"):
    kernel_name = "spread_to_windows"
