"""How the lines of a stream are shared among blocks and threads, and what shared memory holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from nnlayers.cuda.kernel import WARP, power_of_two_above
from nnlayers.ir.affine import Affine
from nnlayers.ir.emit import literal
from nnlayers.ir.expression import Kind, arguments_of, walk
from nnlayers.ir.kernel import row_major
from nnlayers.ir.lines import Lines, as_lines, axes_of, sharing_sides
from nnlayers.ir.nest import Nest, Read
from nnlayers.ir.stream import Stream

THREADS = 128
_SHARED_BYTES = 48 << 10
#: For what a thread holds through a whole chunk. Its expressions need as many again.
_REGISTERS = 96
#: A thread's unrolled chunk has at most about so many operations, which bounds the compiler's time.
_MOST_OPERATIONS = 4096
_STEPS = (16, 8, 4)
MOST_POINTS, FEWEST_POINTS = 512, 128
#: Reads of one array that lie within so many steps of the present share their staged copy.
_NEAR_STEPS = 2


class Source(NamedTuple):
    """The elements of an input that a nest reads, apart from a small shift in time."""

    read: Read
    kind: Kind

    @property
    def axes(self) -> list[int]:
        return axes_of(self.read.subscripts)

    @property
    def padding(self) -> str:
        """Where a padding has no value of this kind, no read falls outside the array."""
        value = self.read.padding
        if self.kind is not Kind.FLOAT:
            value = int(value) if math.isfinite(value) else 0
        return literal(value, self.kind)


def source_of(read: Read, kind: Kind, time: int) -> tuple[Source, int]:
    """With the number of steps by which `read` lies ahead of it."""
    moving = [at for at in read.subscripts if at.coefficient(time)]
    is_plain = len(moving) == 1 and moving[0].terms == Affine.variable(time).terms
    shift = int(moving[0].offset) if is_plain and abs(moving[0].offset) <= _NEAR_STEPS else 0
    subscripts = tuple(Affine(at.terms) if shift and at in moving else at for at in read.subscripts)
    return Source(read._replace(subscripts=subscripts), kind), shift


def sources_of(nests: Sequence[Nest], stream: Stream) -> dict[Source, set[int]]:
    """What `nests` read of the inputs, each with its shifts."""
    found: dict[Source, set[int]] = {}
    for nest in nests:
        for e in arguments_of(nest.values):
            read = nest.leaves[e.payload]
            if isinstance(read, Read) and read.operand < stream.states[0].state:
                source, shift = source_of(read, e.kind, stream.time)
                found.setdefault(source, set()).add(shift)
    return found


def touched_axes(lines: Lines, stream: Stream) -> list[list[int]]:
    """The axes, besides time, of each array that every step reads or writes."""
    arrays = [x.axes for x in sources_of(lines.nests, stream)] + [n.kept for n in lines.sums]
    return [[a for a in axes if a != stream.time] for axes in arrays if stream.time in axes]


class Box(NamedTuple):
    """Part of a tile in shared memory, in C order: `sides[i]` positions along `axes[i]`."""

    axes: list[int]
    sides: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.sides)

    @property
    def strides(self) -> dict[int, int]:
        return dict(zip(self.axes, row_major(self.sides), strict=True))


class Exchange(NamedTuple):
    """A row of partial sums, shaped as `box`, from each of the threads along the `summed` axes."""

    box: Box
    summed: Box
    pitch: int


class LineTiles:
    """A block owns a tile, and each thread a smaller one with the sides `lanes`.

    Along time, both have the steps of one chunk.
    """

    def __init__(self, stream: Stream, lines: Lines) -> None:
        self.stream, self.lines = stream, lines
        limits = tuple(1 if a == stream.time else n for a, n in enumerate(stream.sides))
        self.lanes = sharing_sides(limits, stream.points // THREADS, touched_axes(lines, stream))
        #: How the threads lie in the tile.
        self.threads = Box(stream.across, [limits[a] // self.lanes[a] for a in stream.across])
        self.steps = stream.sides[stream.time]

    def _box(self, axes: Sequence[int], steps: int) -> Box:
        time = self.stream.time
        across = [a for a in axes if a != time]
        return Box([time, *across], [steps, *(self.stream.sides[a] for a in across)])

    @cached_property
    def staged(self) -> dict[Source, tuple[Box, int]]:
        """Each input that moves in time: its copy of one chunk, and the shift of its first step."""
        return {
            x: (self._box(x.axes, self.steps + max(shifts) - min(shifts)), min(shifts))
            for x, shifts in sources_of(self.lines.nests, self.stream).items()
            if self.stream.time in x.axes
        }

    def exchange(self, nest: Nest) -> Exchange:
        """Where the threads leave their parts of one of the sums."""
        box = self._box(nest.kept, self.steps if self.stream.time in nest.kept else 1)
        counts = {a: n for a, n in zip(*self.threads, strict=True) if a not in nest.kept}
        # The threads that store together lie in several rows, which should meet different banks.
        together = WARP // math.prod(self.lanes[a] for a in nest.kept)
        strides = self.threads.strides
        rows = {tuple(i // strides[a] % n for a, n in counts.items()) for i in range(together)}
        padding = (WARP // len(rows) - box.size) % WARP if len(rows) > 1 else 0
        return Exchange(box, Box(list(counts), list(counts.values())), box.size + padding)

    def fits(self, real_bytes: int) -> bool:
        words = self._held_values() * real_bytes // 4
        operations = sum(len(walk(nest.values)) for nest in self.lines.nests)
        is_short = operations * self.steps * math.prod(self.lanes) <= _MOST_OPERATIONS
        return is_short and words <= _REGISTERS and self._shared_bytes(real_bytes) <= _SHARED_BYTES

    def _shared_bytes(self, real_bytes: int) -> int:
        sizes = {Kind.BOOL: 1, Kind.INT: 8, Kind.FLOAT: real_bytes}
        staged = [box.size * sizes[x.kind] for x, (box, _) in self.staged.items()]
        sums = [x.pitch * x.summed.size * real_bytes for x in map(self.exchange, self.lines.sums)]
        return sum(size + 16 for size in staged + sums)

    def _held_values(self) -> int:
        """How many values a thread holds of states, and of the next chunk's inputs."""
        states = (len(self.lines.states) - 1) * self.steps * math.prod(self.lanes)
        return 2 * states + sum(
            -(-box.size // self.threads.size) for box, _ in self.staged.values()
        )


def tiled_lines(stream: Stream, kinds: Sequence[Kind], real_bytes: int) -> LineTiles | None:
    """How `stream` runs in registers with the sides that it has, if it can."""
    if any(side & side - 1 for side in stream.sides):
        return None
    lines = as_lines(stream.states, stream.sums, kinds)
    tiles = None if lines is None else LineTiles(stream, lines)
    return tiles if tiles and tiles.fits(real_bytes) else None


def line_tilings(
    stream: Stream, kinds: Sequence[Kind], real_bytes: int, processors: int
) -> Iterator[Stream]:
    """`stream` with sides under which it runs in registers, the fastest first."""
    lines = as_lines(stream.states, stream.sums, kinds)
    if lines is None:
        return
    limits = tuple(1 if a == stream.time else n for a, n in enumerate(stream.shape))
    # Larger tiles share more of their inputs, but each processor should have a tile or two.
    share = power_of_two_above(math.prod(limits) // (2 * processors))
    sums_lines = any(set(nest.reduced) - {stream.time} for nest in lines.sums)
    most = min(max(share, FEWEST_POINTS if sums_lines else WARP), MOST_POINTS)
    for points, steps in itertools.product((most, most // 2, 2 * most), _STEPS):
        sides = sharing_sides(limits, points, touched_axes(lines, stream))
        sides[stream.time] = steps
        if LineTiles(tiled := replace(stream, sides=tuple(sides)), lines).fits(real_bytes):
            yield tiled
