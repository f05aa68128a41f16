"""Recurrences on the GPU."""

from __future__ import annotations

import math

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import Kernel, index_constants, power_of_two_above, read_source
from nnlayers.cuda.schedules.steps import CudaScan, CudaSteps
from nnlayers.graph.function import Arrays, Function, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.nest import Nest, Read
from nnlayers.ir.stream import Stream
from nnlayers.notation.run_recurrence import RunRecurrence
from nnlayers.notation.run_stream import StreamedSums, SumOverStates
from nnlayers.plan.stream_call import StreamCall

_WIDEST_TILE = 256
#: Fewer neighbouring lines would waste part of each sector that they load.
_NARROWEST_TILE = 8


def _reach(nest: Nest) -> int:
    """A bound on the subscripts of `nest` and of its gather, even where they fall outside."""
    forms = [at for x in nest.leaves for at in (x.subscripts if isinstance(x, Read) else [x])]
    return sum(max(map(abs, at.span(nest.extents))) for at in (*forms, *nest.target))


class _Steps(Function):
    def prepare(self, writer: CudaSteps, arrays: Specs) -> None:
        stream, source = writer.stream, read_source("stretch.cuh") + writer.source()
        nests = [*stream.sums, *(nest for state in stream.states for nest in state.nests)]
        reach = Spec((max(writer.saved_size, *map(_reach, nests)),), bool)
        types = index_constants(*arrays, reach)
        self.kernel = Kernel(self.context, source, "steps", stream.tiles, writer.threads, **types)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs, np.uint64(device.gpu_of(self.context).fault_address))


class RunRecurrenceCuda(_Steps, RunRecurrence, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (state,), recurrence = super().setup(inputs), self.recurrence
        dtypes, linear = [x.dtype for x in inputs], recurrence.linear(self.kinds)
        blocks = 2 * device.gpu_of(self.context).processors
        share = power_of_two_above(recurrence.count(recurrence.across) // blocks)
        if linear is None:
            stream = Stream.tiled([recurrence], [], min(max(share, 32), _WIDEST_TILE))
            writer = CudaSteps(stream, dtypes, state.dtype)
        else:
            adjacent = math.prod(state.shape[recurrence.time + 1 :])
            lines = min(max(share, min(adjacent, _NARROWEST_TILE)), _WIDEST_TILE)
            writer = CudaScan(Stream.tiled([recurrence], [], lines), dtypes, state.dtype)
            writer.linear = linear
        self.prepare(writer, (*inputs, state))
        return (state,)


class StreamCallCuda(_Steps, StreamCall, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        outputs, real = super().setup(inputs), self.context.wide_dtype
        writer = CudaSteps(self.stream, [x.dtype for x in inputs], real)
        self.prepare(writer, inputs + outputs)
        saved = Spec((self.stream.tiles, writer.saved_size), real)
        return (*outputs, saved) if saved.size else outputs


class SumOverStatesCuda(StreamedSums, SumOverStates, extension="cuda"):
    ring_bytes = 1 << 14
