"""Sums over a recurrence's state, and their gradients, which never store that state whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from nnlayers.graph.composite import Composite
from nnlayers.graph.function import (
    Gradients,
    Specs,
    Variables,
    takes_missing_grads,
)
from nnlayers.graph.spec import DType, is_float
from nnlayers.ir.nest import Nest
from nnlayers.ir.recurrence import Recurrence, with_common_operands
from nnlayers.ir.stream import Stream, plain_variables, ring_length, state_variables
from nnlayers.notation.run_nest import run_nest
from nnlayers.notation.run_recurrence import (
    Call,
    State,
    run_recurrence,
    summands,
    summed,
)
from nnlayers.plan.stream_call import StreamCall

#: Partial sums are worth their memory until they are this share of the state that they spare.
_MOST_PARTIAL_SUMS = 0.5
#: A sum that uses each element more often is faster as a product of the stored state.
_MOST_USES = 16


def can_stream(calls: Sequence[Call], total: Call, time: int, reverse: bool) -> bool:
    """Whether `total` sums along the axes of the real recurrence that `calls` make."""
    (*nests, last), inputs = with_common_operands([*calls, total], [State.OWN])
    state = Recurrence(tuple(nests), len(inputs), time, reverse)
    shape, reads = state.shape, [r.subscripts for r in last.reads if r.operand == state.state]
    if any(nest.reduction != "sum" for nest in (*nests, last)) or last.count(last.reduced) == 1:
        return False
    # The state must be written point by point, or its gradient would not be read in that way.
    if any(n.target[time].offset or not plain_variables(n.target, n, shape, time) for n in nests):
        return False
    variables = state_variables(last, [state])
    lags = (at[time].offset * (1 if reverse else -1) for at in reads)
    aligned = all(plain_variables(at, last, shape, time) == variables for at in reads)
    in_ring = variables is not None and aligned and all(0 <= lag <= state.lag for lag in lags)
    return in_ring and last.size <= _MOST_USES * math.prod(shape)


def sum_over_states(
    recurrences: Sequence[tuple[Sequence[Call], bool]], sums: Sequence[Call], time: int
) -> Variables:
    """The outputs of `sums`. `recurrences` has each State's calls, and whether it is reversed."""
    calls = [call for own, _ in recurrences for call in own]
    nests, inputs = with_common_operands([*calls, *sums], list(State)[: len(recurrences)])
    remaining = iter(nests)
    states = tuple(
        Recurrence(tuple(next(remaining) for _ in own), len(inputs) + i, time, reverse)
        for i, (own, reverse) in enumerate(recurrences)
    )
    outputs = SumOverStates(states, tuple(remaining))(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


class SumOverStates(Composite):
    """The outputs of `sums`, whose operands are the inputs and then the real `states`."""

    def __init__(self, states: tuple[Recurrence, ...], sums: tuple[Nest, ...]) -> None:
        self.states, self.sums = states, sums

    def expand(self, inputs: Variables) -> Variables:
        operands: list[Any] = [*inputs, *list(State)[: len(self.states)]]
        for state, own in zip(self.states, State, strict=False):
            calls = [(nest, operands) for nest in state.nests]
            operands[state.state] = run_recurrence(calls, own, state.time, state.reverse)
        return tuple(run_nest(nest, operands) for nest in self.sums)

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        if len(self.states) > 1:  # From the second order on, the states are stored.
            return super().backward(grads, inputs, outputs)
        (state,), (total,), operands = self.states, self.sums, [*inputs, State.OWN]
        direct: list[tuple[int, Call]]
        direct = [(k, (nest, [*operands, *grads, None])) for k, nest in total.gradients()]
        recurrences: list[tuple[list[Call], bool]]
        recurrences = [([(nest, operands) for nest in state.nests], state.reverse)]
        parts = [(k, call) for k, call in direct if k != state.state]
        if entering := [call for k, call in direct if k == state.state]:
            own, others = summands(state, operands, [None] * len(state.nests))
            recurrences.append((entering + own, not state.reverse))
            parts += others
        parts = [(k, call) for k, call in parts if inputs[k].need_grad or is_float(inputs[k].dtype)]
        streamed = [(k, call) for k, call in parts if _reads_a_state(*call)]
        found = [(k, run_nest(*call)) for k, call in parts if not _reads_a_state(*call)]
        if streamed:
            numbers, sums = zip(*streamed, strict=True)
            found += zip(numbers, sum_over_states(recurrences, sums, state.time), strict=True)
        return summed(found, len(inputs))


def _reads_a_state(nest: Nest, operands: Sequence[object]) -> bool:
    return any(isinstance(operands[k], State) for k in nest.pruned()[1])


def _saves_memory(stream: Stream) -> bool:
    partial = sum(math.prod(stream.partial_shape(n)) for n in stream.sums if stream.cut(n))
    return partial <= _MOST_PARTIAL_SUMS * len(stream.states) * math.prod(stream.shape)


class StreamedSums:
    """The first base of a subclass of SumOverStates, for an extension that has a StreamCall."""

    #: The room for each state's ring.
    ring_bytes: ClassVar[int]

    def tilings(self, inputs: Sequence[DType]) -> Iterator[Stream]:
        """The streams that the extension can run, the best first."""
        assert isinstance(self, SumOverStates)
        points = self.ring_bytes // (ring_length(self.states) * self.context.wide_dtype.itemsize)
        if (stream := Stream.tiled(self.states, self.sums, points)).points <= points:
            yield stream

    def _stream(self, inputs: Specs | Variables) -> Stream | None:
        assert isinstance(self, SumOverStates)
        if any(state_variables(n, self.states) is None for n in self.sums):
            return None
        return next(filter(_saves_memory, self.tilings([x.dtype for x in inputs])), None)

    def accepts(self, inputs: Specs) -> bool:
        return self._stream(inputs) is not None

    def expand(self, inputs: Variables) -> Variables:
        stream = self._stream(inputs)
        assert stream is not None
        partials = StreamCall(stream)(*inputs)
        pairs = zip(stream.sums, partials if len(stream.sums) > 1 else [partials], strict=True)
        return tuple(run_nest(stream.finishing(nest), [partial]) for nest, partial in pairs)
