"""Recurrences on the CPU."""

from __future__ import annotations

from nnlayers.cpu.kernel import CpuKernel, Native, ceil_div, round_up, task_count
from nnlayers.cpu.machine import thread_count
from nnlayers.cpu.schedules.steps import CpuSteps
from nnlayers.graph.function import Function, Specs
from nnlayers.graph.spec import DType, Spec
from nnlayers.ir.stream import Stream
from nnlayers.notation.run_recurrence import RunRecurrence
from nnlayers.notation.run_stream import StreamedSums, SumOverStates
from nnlayers.plan.family import generalised_stream, with_round_tiles
from nnlayers.plan.stream_call import StreamCall

_WIDEST_TILE = 1024


class _Repeatable(CpuKernel):
    """A state that is computed again must have the same bits."""

    contraction = "-ffp-contract=off"


class _Steps(Native, Function):
    def prepare(self, stream: Stream, inputs: Specs, state: DType) -> Specs:
        """Makes the kernel, and returns its scratch."""
        writer = CpuSteps(generalised_stream(stream), [x.dtype for x in inputs], state)
        phases, real = {"run": task_count(stream.tiles, stream.work)}, self.context.wide_dtype
        self.kernel = _Repeatable(None, phases, real, stream.work, writer.source())
        saved = Spec((thread_count(), int(writer.saved_size)), real)
        return (saved,) if saved.size else ()


class RunRecurrenceCpu(_Steps, RunRecurrence, extension="cpu"):
    def setup(self, inputs: Specs) -> Specs:
        (state,), recurrence = super().setup(inputs), self.recurrence
        share = round_up(ceil_div(recurrence.count(recurrence.across), thread_count()), 16)
        stream = Stream.tiled([recurrence], [], min(share, _WIDEST_TILE))
        self.prepare(with_round_tiles(stream), inputs, state.dtype)
        return (state,)


class StreamCallCpu(_Steps, StreamCall, extension="cpu"):
    def setup(self, inputs: Specs) -> Specs:
        return super().setup(inputs) + self.prepare(self.stream, inputs, self.context.wide_dtype)


class SumOverStatesCpu(StreamedSums, SumOverStates, extension="cpu"):
    ring_bytes = 1 << 16
