"""A linear recurrence as a parallel scan, which reads each input once however few lines it has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnlayers.cuda.kernel import WARP, ceil_div, power_of_two_above
from nnlayers.cuda.schedules.steps import CudaSteps
from nnlayers.ir.emit import literal
from nnlayers.ir.emit_steps import Reduction
from nnlayers.ir.expression import Kind
from nnlayers.ir.recurrence import Recurrence
from nnlayers.ir.stream import Stream

_THREADS = 512
#: How many steps a thread loads at once, and holds in registers.
_HELD_STEPS = 16
#: Fewer neighbouring lines would waste part of each sector that they load.
_FEWEST_LINES = 8
#: With fewer tiles, blocks would spend their time waiting for earlier ones.
_FEWEST_TILES = 16
#: How many blocks should be able to run on a processor without waiting for each other.
_BLOCKS_AT_ONCE = 2
#: The size of `Messages` in `stretch.cuh`.
_MESSAGE_WORDS = 6


def scan_lines(state: Recurrence) -> int:
    """How many lines a block should have."""
    adjacent = math.prod(state.shape[state.time + 1 :])
    share = power_of_two_above(state.count(state.across) // _FEWEST_TILES)
    lines = min(adjacent, max(_FEWEST_LINES, min(share, WARP)))
    return max(lines, _THREADS // _segments_in(state))


def _segments_in(state: Recurrence) -> int:
    return power_of_two_above(int(ceil_div(state.shape[state.time], _HELD_STEPS)))


class CudaScan(CudaSteps):
    """A block owns one span of time of one tile, and each thread one segment of one line.

    A thread works out what its segment does to the value that enters it. It learns that value from
    the segments before its own, and from the messages of the blocks before its own.
    """

    resident_blocks = _BLOCKS_AT_ONCE

    def __init__(
        self, stream: Stream, inputs: Sequence[np.dtype[Any]], state: np.dtype[Any], processors: int
    ) -> None:
        super().__init__(stream, inputs, state)
        room = power_of_two_above(_THREADS // stream.points + 1) // 2
        self.segments = min(_segments_in(stream.states[0]), room)
        self.spans = ceil_div(stream.shape[stream.time], self.segments * _HELD_STEPS)
        at_once = power_of_two_above(ceil_div(_BLOCKS_AT_ONCE * processors, int(stream.tiles)))
        #: How many spans back a block takes a finished value.
        self.reach = min(at_once, self.segments)

    @property
    def threads(self) -> int:
        return self.segments * self.stream.points

    @property
    def blocks(self) -> int:
        return self.spans * self.stream.tiles

    @property
    def message_words(self) -> int:
        return (self.spans - 1) * self.stream.tiles * self.stream.points * _MESSAGE_WORDS

    def pointers(self) -> list[tuple[str, str]]:
        return [*super().pointers(), ("Messages *", "messages")]

    def write_tile(self) -> None:
        (state,), lines, tiles = self.stream.states, self.stream.points, self.stream.tiles
        length, loops = state.shape[state.time], [self.along(a, f"p{a}") for a in state.across]
        linear = state.linear(self.kinds)
        assert linear is not None
        self.locate_tile()
        self.line(
            f"const Index span = tile / {tiles};",
            f"const Index line = threadIdx.x % {lines}, segment = threadIdx.x / {lines};",
            f"const Index begin = (span * {self.segments} + segment) * {_HELD_STEPS};",
        )
        self.line(f"const bool exists = {self.unravel('line', loops)};")

        @contextmanager
        def held_steps() -> Iterator[None]:
            with self.block(f"#pragma unroll\nfor (int i = 0; i < {_HELD_STEPS}; i++)"):
                # Steps past the end repeat the last one's loads, so that none waits for a branch.
                self.line(f"const Index step = begin + i < {length} ? begin + i : {length - 1};")
                self.line(f"const Index p{state.time} = {f'{length - 1} - ' * state.reverse}step;")
                yield

        self.line(f"Step held[{_HELD_STEPS}] = {{}};")
        with self.block("if (exists)"), held_steps():
            for name, nests in zip(("gain", "offset", "uses"), linear[:3], strict=True):
                self.total(name, Reduction([], self.terms(nests), state.reducer, Kind.FLOAT, str))
            self.line("held[i] = {gain, offset, uses != 0};")
        scan = f"entering_value<{lines}, {self.segments}, {self.reach}>"
        own = f"messages + (long long)tile * {lines} + line, {tiles * lines}"
        start = literal(linear.start, Kind.FLOAT)
        self.line(f"real value = {scan}(stretch_of(held), {start}, span, {self.spans}, {own});")
        with self.block("if (exists)"), held_steps():
            self.line("value = held[i].after(value);")
            self.line(f"if (begin + i < {length}) {self.storing(state)('value')}")
