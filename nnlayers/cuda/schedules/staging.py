"""The inputs of recurrences along lines, which pass through shared memory a chunk at a time.

Along axis 2, the thread's own lines start at `t2` within the tile, and at `b2` in all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnlayers.cuda.kernel import ceil_div
from nnlayers.cuda.schedules.line_tiles import Box, LineTiles, Source, source_of, sources_of
from nnlayers.cuda.schedules.steps import CudaSteps
from nnlayers.ir.affine import Affine, address
from nnlayers.ir.emit import C_TYPES
from nnlayers.ir.emit_steps import flat_index
from nnlayers.ir.expression import Kind
from nnlayers.ir.kernel import row_major
from nnlayers.ir.nest import Read

#: Where an element lies within a thread's tile, along each axis.
Point = tuple[int, ...]


class StagedInputs(CudaSteps):
    def __init__(self, tiles: LineTiles, inputs: Sequence[np.dtype[Any]], state: np.dtype[Any]):
        super().__init__(tiles.stream, inputs, state)
        self.tiles, self.time = tiles, tiles.stream.time
        #: The thread's lines, each as its point in the first step.
        self.lanes: list[Point] = list(itertools.product(*map(range, tiles.lanes)))
        self._sources = {x: k for k, x in enumerate(sources_of(tiles.lines.nests, self.stream))}
        self._shapes = {
            read.operand: nest.operands[read.operand]
            for nest in tiles.lines.nests
            for read in nest.reads
        }

    @property
    def threads(self) -> int:
        return self.tiles.threads.size

    def declare_inputs(self) -> None:
        """Those that do not move in time are loaded here, once."""
        tiles = self.tiles
        for axis, count in zip(*tiles.threads, strict=True):
            own = f"threadIdx.x / {tiles.threads.strides[axis]} % {count} * {tiles.lanes[axis]}"
            self.line(f"const Index t{axis} = {own}, b{axis} = o{axis} + t{axis};")
        for source, k in self._sources.items():
            kind = C_TYPES[source.kind]
            if source in tiles.staged:
                size = tiles.staged[source][0].size
                element = self.language.element_type(self.dtypes[source.read.operand])
                self.line(f"__shared__ __align__(16) {kind} staged{k}[{size}];")
                self.line(f"{element} next{k}[{ceil_div(size, self.threads)}];")
                continue
            for lane in dict.fromkeys(along(source.axes, lane) for lane in self.lanes):
                at = [moved(x, lane).text("b") for x in source.read.subscripts]
                inside, element = self._load(source.read, at)
                value = f"{inside} ? ({kind}){element} : {source.padding}"
                self.line(f"const {kind} {named(f'fixed{k}', lane)} = {value};")

    def fetch(self, sources: Sequence[Source], chunk: str) -> None:
        """Start to load a chunk into registers."""
        for source in sources:
            with self._staging(source, chunk) as (inside, element, held, _):
                self.line(f"if ({inside}) {held} = {element};")

    def stage(self, sources: Sequence[Source]) -> None:
        """Move the present chunk from those registers to shared memory."""
        for source in sources:
            with self._staging(source, "chunk") as (inside, _, held, copy):
                value = f"({C_TYPES[source.kind]}){held}"
                self.line(f"{copy} = {inside} ? {value} : {source.padding};")

    def input(self, read: Read, kind: Kind, point: Point) -> str:
        source, shift = source_of(read, kind, self.time)
        k = self._sources[source]
        if source not in self.tiles.staged:
            return named(f"fixed{k}", along(source.axes, point))
        box, first = self.tiles.staged[source]
        place = self.place(box, self.at(point, point[self.time] + shift - first))
        return f"staged{k}[{place}]"

    @contextmanager
    def _staging(self, source: Source, chunk: str) -> Iterator[tuple[str, str, str, str]]:
        """For each element that the thread stages: whether it exists, and its three places."""
        (box, shift), k = self.tiles.staged[source], self._sources[source]
        read = source.read
        place = address(read.subscripts, row_major(self._shapes[read.operand]))
        ranks = {a: -abs(place.coefficient(a)) for a in box.axes}
        starts = {a: f"o{a}" for a in box.axes}
        starts[self.time] = f"({chunk}) * {self.tiles.steps} + {shift}"
        with self.shared_out(reordered(box, ranks), starts):
            inside, element = self._load(read, [x.text("p") for x in read.subscripts])
            copy = f"staged{k}[{flat_index([f'q{a}' for a in box.axes], row_major(box.sides))}]"
            yield inside, element, f"next{k}[i]", copy

    @contextmanager
    def shared_out(self, box: Box, starts: Mapping[int, str]) -> Iterator[None]:
        """A loop in which the threads share the points of `box`, at `q2` in it and `p2` in all."""
        loop = f"#pragma unroll\nfor (int i = 0; i < {ceil_div(box.size, self.threads)}; i++)"
        with self.block(loop):
            self.line(f"const unsigned at = i * {self.threads} + threadIdx.x;")
            if box.size % self.threads:
                self.line(f"if (at >= {box.size}) break;")
            for axis, side in zip(*box, strict=True):
                within = f"at / {box.strides[axis]} % {side}"
                self.line(f"const Index q{axis} = {within}, p{axis} = {starts[axis]} + q{axis};")
            yield

    def _load(self, read: Read, at: Sequence[str]) -> tuple[str, str]:
        """The test that an element exists, and the element."""
        shape = self._shapes[read.operand]
        tests = [f"(Count){text} < {size}" for text, size in zip(at, shape, strict=True)]
        return " && ".join(tests) or "true", f"x{read.operand}[{flat_index(at, row_major(shape))}]"

    def place(self, box: Box, point: Point) -> str:
        own = [f"t{a} * {stride}" for a, stride in box.strides.items() if a != self.time]
        return " + ".join([*own, str(sum(point[a] * n for a, n in box.strides.items()))])

    def at(self, point: Point, step: int) -> Point:
        return (*point[: self.time], step, *point[self.time + 1 :])


def named(name: str, point: Point) -> str:
    return "_".join([name, *map(str, point)])


def along(axes: Sequence[int], point: Point) -> Point:
    return tuple(i if axis in axes else 0 for axis, i in enumerate(point))


def moved(form: Affine, point: Point) -> Affine:
    return form + sum(c * point[axis] for axis, c in form.terms)


def reordered(box: Box, ranks: Mapping[int, int]) -> Box:
    sides = dict(zip(*box, strict=True))
    axes = sorted(box.axes, key=ranks.__getitem__)
    return Box(axes, [sides[axis] for axis in axes])
