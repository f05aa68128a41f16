"""Pooling, vectorised across the channels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.cpu.kernel import FLOATS, CpuKernel, Native, task_count
from nnlayers.cpu.windows import MAX_SPATIAL_AXES, window_constants
from nnlayers.functions.convolutions.pooling import (
    MaxPool,
    PickTaps,
    SpreadToTaps,
    SpreadToWindows,
    SumPool,
)
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.function import Specs
from nnlayers.graph.spec import Spec, channels_last
from nnlayers.plan.layout import Layouts

#: With this many, transposing an image to channels-last costs less than it saves.
_ENOUGH_CHANNELS = 4


def _suits_channels_last(x: Spec) -> bool:
    lies_so = x.shape[1] > 1 and x.strides[1] == 1 and math.prod(x.shape[2:]) > 1
    return lies_so or x.shape[1] >= _ENOUGH_CHANNELS


class _Pool(Native):
    windows: Windows
    spreads: bool
    _kind: str

    def accepts(self, inputs: Specs) -> bool:
        return len(self.windows.kernel) <= MAX_SPATIAL_AXES

    def layouts(self, inputs: Specs) -> Layouts:
        ndim = inputs[0].ndim
        order = (
            channels_last(ndim) if any(map(_suits_channels_last, inputs)) else tuple(range(ndim))
        )
        return Layouts([order] * len(inputs), [order] * (2 if self._kind == "MAXIMUM" else 1))

    def setup(self, inputs: Specs) -> Specs:
        outputs: Specs = super().setup(inputs)  # type: ignore[misc]
        y, windows = outputs[0], self.windows
        channels = y.shape[1] if any(map(_suits_channels_last, inputs)) else 1
        work = y.shape[0] * y.shape[1] * math.prod(windows.output) * windows.taps * 4
        taps = next((s.dtype for s in inputs + outputs if s.dtype != y.dtype), np.dtype(np.uint8))
        options: dict[str, Any] = {"SPREADS": 1} if self.spreads else {}
        self.kernel = CpuKernel(
            "pooling.c",
            {"pool": task_count(y.size // (channels * y.shape[-1]), work)},
            y.dtype,
            work,
            KIND=self._kind,
            TAP=taps,
            IMAGES=y.shape[0] * y.shape[1] // channels,
            CHANNELS=channels,
            **window_constants(windows),
            **options,
        )
        return outputs


class MaxPoolCpu(_Pool, MaxPool, extension="cpu", dtypes=FLOATS):
    _kind = "MAXIMUM"


class PickTapsCpu(_Pool, PickTaps, extension="cpu", dtypes=FLOATS):
    _kind = "PICK"


class SpreadToTapsCpu(_Pool, SpreadToTaps, extension="cpu", dtypes=FLOATS):
    _kind = "PICK"


class SumPoolCpu(_Pool, SumPool, extension="cpu", dtypes=FLOATS):
    _kind = "SUM"


class SpreadToWindowsCpu(_Pool, SpreadToWindows, extension="cpu", dtypes=FLOATS):
    _kind = "SUM"
