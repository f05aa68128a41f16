"""Recurrences on the GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import (
    WARP,
    Kernel,
    index_constants,
    power_of_two_above,
    read_source,
)
from nnlayers.cuda.schedules.line_tiles import line_tilings, tiled_lines
from nnlayers.cuda.schedules.linear_steps import CudaScan, scan_lines
from nnlayers.cuda.schedules.lines import CudaLines
from nnlayers.cuda.schedules.steps import CudaSteps
from nnlayers.cuda.sizes import with_sizes_passed
from nnlayers.graph.function import Arrays, Function, Specs
from nnlayers.graph.spec import DType, Spec
from nnlayers.ir.expression import Kind, kind_of
from nnlayers.ir.nest import Nest, Read
from nnlayers.ir.recurrence import Recurrence, copying
from nnlayers.ir.stream import Stream
from nnlayers.notation.run_recurrence import RunRecurrence
from nnlayers.notation.run_stream import StreamedSums, SumOverStates
from nnlayers.plan.family import generalised_stream, with_round_tiles
from nnlayers.plan.stream_call import StreamCall

_WIDEST_TILE = 256


def _reach(nest: Nest) -> int:
    """A bound on the subscripts of `nest` and of its gather, even where they fall outside."""
    forms = [at for x in nest.leaves for at in (x.subscripts if isinstance(x, Read) else [x])]
    return sum(max(map(abs, at.span(nest.extents))) for at in (*forms, *nest.target))


def _kinds(inputs: Sequence[DType], states: Sequence[Recurrence]) -> list[Kind]:
    return [*map(kind_of, inputs), *[Kind.FLOAT] * len(states)]


def _copied(state: Recurrence) -> Nest:
    """The nest that gives `state` itself."""
    nest = copying(state.shape)
    read = nest.reads[0]._replace(operand=state.state)
    return replace(nest, operands=state.nests[0].operands, leaves=(read,))


class _Steps(Function):
    def shared(self, stream: Stream) -> Stream:
        return stream if self.context.deterministic else generalised_stream(stream)

    def writer(self, stream: Stream, inputs: Specs, state: DType) -> CudaSteps:
        stream, dtypes = self.shared(stream), [x.dtype for x in inputs]
        tiles = tiled_lines(stream, _kinds(dtypes, stream.states), state.itemsize)
        return CudaLines(tiles, dtypes, state) if tiles else CudaSteps(stream, dtypes, state)

    def prepare(self, writer: CudaSteps, arrays: Specs) -> None:
        stream = writer.stream
        source, self._sizes = with_sizes_passed(writer.source())
        reach = Spec((int(max(writer.saved_size, *map(_reach, stream.nests))),), bool)
        constants: dict[str, Any] = index_constants(*arrays, reach)
        source, size = read_source("stretch.cuh") + source, (int(writer.blocks), writer.threads)
        self.kernel = Kernel(self.context, source, "steps", *size, **constants)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        fault = np.uint64(device.gpu_of(self.context).fault_address)
        self.kernel(*inputs, *outputs, self._sizes, fault)


class RunRecurrenceCuda(_Steps, RunRecurrence, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (state,), recurrence = super().setup(inputs), self.recurrence
        processors, dtypes = device.gpu_of(self.context).processors, [x.dtype for x in inputs]
        share = power_of_two_above(recurrence.count(recurrence.across) // (2 * processors))
        stream = Stream.tiled([recurrence], [], min(max(share, WARP), _WIDEST_TILE))
        if self.kinds[-1] is Kind.FLOAT:
            whole = replace(stream, sums=(_copied(recurrence),))
            stream = next(line_tilings(whole, self.kinds, state.dtype.itemsize, processors), stream)
        if stream.sums:
            writer = self.writer(stream, inputs, state.dtype)
        else:
            stream = stream if self.context.deterministic else with_round_tiles(stream)
            writer = CudaSteps(self.shared(stream), dtypes, state.dtype)
        self.prepare(writer, (*inputs, state))
        return (state,)


class LinearRecurrenceCuda(_Steps, RunRecurrence, extension="cuda", priority=1):
    def accepts(self, inputs: Specs) -> bool:
        return self.recurrence.linear(self.kinds) is not None

    def setup(self, inputs: Specs) -> Specs:
        (state,), recurrence = super().setup(inputs), self.recurrence
        stream = self.shared(Stream.tiled([recurrence], [], scan_lines(recurrence)))
        processors = device.gpu_of(self.context).processors
        writer = CudaScan(stream, [x.dtype for x in inputs], state.dtype, processors)
        messages = Spec((int(writer.message_words),), np.uint64)
        self.prepare(writer, (*inputs, state, messages))
        return state, messages

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        device.gpu_of(self.context).fill(outputs[-1], 0)
        super().forward(inputs, outputs)


class StreamCallCuda(_Steps, StreamCall, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        outputs, real = super().setup(inputs), self.context.wide_dtype
        writer = self.writer(self.stream, inputs, real)
        self.prepare(writer, inputs + outputs)
        saved = Spec((self.stream.tiles, int(writer.saved_size)), real)
        return (*outputs, saved) if saved.size else outputs


class SumOverStatesCuda(StreamedSums, SumOverStates, extension="cuda"):
    ring_bytes = 1 << 14

    def tilings(self, inputs: Sequence[DType]) -> Iterator[Stream]:
        stream, kinds = Stream.tiled(self.states, self.sums, 1), _kinds(inputs, self.states)
        processors = device.gpu_of(self.context).processors
        yield from line_tilings(stream, kinds, self.context.wide_dtype.itemsize, processors)
        yield from super().tilings(inputs)
