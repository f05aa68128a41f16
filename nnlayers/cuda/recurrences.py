"""Recurrences on the GPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import (
    WARP,
    Kernel,
    by_value,
    index_constants,
    power_of_two_above,
    read_source,
)
from nnlayers.cuda.schedules.steps import CudaScan, CudaSteps
from nnlayers.graph.function import Arrays, Function, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.nest import Nest, Read
from nnlayers.ir.sizes import lifted
from nnlayers.ir.stream import Stream
from nnlayers.notation.run_recurrence import RunRecurrence
from nnlayers.notation.run_stream import StreamedSums, SumOverStates
from nnlayers.plan.family import generalised_stream
from nnlayers.plan.stream_call import StreamCall

_WIDEST_TILE = 256
#: Fewer neighbouring lines would waste part of each sector that they load.
_NARROWEST_TILE = 8


def _reach(nest: Nest) -> int:
    """A bound on the subscripts of `nest` and of its gather, even where they fall outside."""
    forms = [at for x in nest.leaves for at in (x.subscripts if isinstance(x, Read) else [x])]
    return sum(max(map(abs, at.span(nest.extents))) for at in (*forms, *nest.target))


class _Steps(Function):
    def shared(self, stream: Stream) -> Stream:
        return stream if self.context.deterministic else generalised_stream(stream)

    def prepare(self, writer: CudaSteps, arrays: Specs) -> None:
        stream, places = writer.stream, dict[int, int]()
        source, _ = lifted(
            writer.source(), lambda _, n: f"Index(sizes.at[{places.setdefault(n, len(places))}])"
        )
        self._sizes = by_value([n % 2**64 for n in places])
        reach = Spec((int(max(writer.saved_size, *map(_reach, stream.nests))),), bool)
        constants: dict[str, Any] = {"SIZES": len(places), **index_constants(*arrays, reach)}
        source, size = read_source("stretch.cuh") + source, (int(stream.tiles), writer.threads)
        self.kernel = Kernel(self.context, source, "steps", *size, **constants)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        fault = np.uint64(device.gpu_of(self.context).fault_address)
        self.kernel(*inputs, *outputs, self._sizes, fault)


class RunRecurrenceCuda(_Steps, RunRecurrence, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (state,), recurrence = super().setup(inputs), self.recurrence
        is_linear = recurrence.linear(self.kinds) is not None
        adjacent = math.prod(state.shape[recurrence.time + 1 :])
        fewest = min(adjacent, _NARROWEST_TILE) if is_linear else WARP
        blocks = 2 * device.gpu_of(self.context).processors
        share = power_of_two_above(recurrence.count(recurrence.across) // blocks)
        stream = self.shared(Stream.tiled([recurrence], [], min(max(share, fewest), _WIDEST_TILE)))
        writer = (CudaScan if is_linear else CudaSteps)(
            stream, [x.dtype for x in inputs], state.dtype
        )
        self.prepare(writer, (*inputs, state))
        return (state,)


class StreamCallCuda(_Steps, StreamCall, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        outputs, real = super().setup(inputs), self.context.wide_dtype
        writer = CudaSteps(self.shared(self.stream), [x.dtype for x in inputs], real)
        self.prepare(writer, inputs + outputs)
        saved = Spec((self.stream.tiles, int(writer.saved_size)), real)
        return (*outputs, saved) if saved.size else outputs


class SumOverStatesCuda(StreamedSums, SumOverStates, extension="cuda"):
    ring_bytes = 1 << 14
