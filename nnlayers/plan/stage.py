"""Stages: functions that read and write strided windows of buffers, in order."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

from nnlayers.graph.extension import load_extension
from nnlayers.graph.function import Function
from nnlayers.graph.memory import Memory
from nnlayers.graph.spec import ALIGNMENT, DType, Shape, Spec
from nnlayers.ir.symbols import divisor, estimate
from nnlayers.plan.ops import Origin, Phase, Product

Forward = TypeVar("Forward", bound=Callable[..., None])


@dataclass(eq=False, slots=True)
class Buffer:
    """Part of the arena, or the user's storage at `slot`, before or after the plan writes it."""

    size: int
    dtype: DType
    memory: Memory | None
    slot: int | None = None
    loaded: bool = False

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Ref(NamedTuple):
    """A strided window of a buffer. Strides and offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        """How many elements it reaches; a broadcast axis counts once."""
        return math.prod(itertools.compress(self.shape, self.strides))

    @property
    def window(self) -> tuple[Shape, Shape, int]:
        return self.shape, self.strides, self.offset

    @property
    def alignment(self) -> int:
        return divisor(self.offset * self.buffer.dtype.itemsize, ALIGNMENT)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.buffer.dtype, self.strides, self.alignment)


def flat(buffer: Buffer) -> Ref:
    return Ref(buffer, (buffer.size,), (1,))


class Collective:
    """A base for a Function that exchanges data with other ranks. Such stages keep their order."""

    def halves(self) -> tuple[Function, Function] | None:
        """One function that starts `forward` and one that waits for its end, if it can be split."""
        return None


#: A matrix product of so many terms is compute-bound too. Smaller ones gain from running together.
_LARGE_PRODUCT = 1 << 32


class ComputeBound:
    """A base for a Function that keeps a whole GPU busy, so that two at once gain nothing."""


def takes_addresses(forward: Forward) -> Forward:
    """Marks a `forward` that can be given each array as its address, which is quicker to make."""
    vars(forward)["takes_addresses"] = True
    return forward


def wants_addresses(forward: Callable[..., None]) -> bool:
    return hasattr(forward, "takes_addresses")


class SharesSetup:
    """A base for a Function whose equal stages need only one `setup`, in a family's replays."""

    def for_stage(self) -> Self:
        """The function for one stage: a copy, if its launches change some state of its own."""
        return self


class ReplaysSetup(SharesSetup):
    """Its `setup` only computes, so it can run once on `ir.symbols` for all of a family."""


@dataclass(frozen=True, eq=False, slots=True)
class Stage:
    function: Function
    extension: str
    inputs: tuple[Ref, ...]
    outputs: tuple[Ref, ...]
    phase: Phase
    origins: tuple[Origin, ...]
    #: How many of the last inputs belong to an absorbed epilogue.
    absorbed: int = 0
    #: How many of the last outputs are scratch.
    scratch: int = 0

    @property
    def is_collective(self) -> bool:
        return isinstance(self.function, Collective)

    @property
    def is_compute_bound(self) -> bool:
        if isinstance(self.function, Product):
            terms = estimate(self.inputs[0].size) * estimate(self.inputs[1].shape[-1])
            return terms >= _LARGE_PRODUCT
        return isinstance(self.function, ComputeBound)

    @property
    def memory(self) -> Memory:
        return load_extension(self.extension).memory(self.function.context)

    def reading(self, inputs: tuple[Ref, ...]) -> Stage:
        return self if inputs == self.inputs else replace(self, inputs=inputs)


def read_counts(stages: Sequence[Stage]) -> Counter[Buffer]:
    return Counter(ref.buffer for stage in stages for ref in stage.inputs)


def write_counts(stages: Sequence[Stage]) -> Counter[Buffer]:
    return Counter(ref.buffer for stage in stages for ref in stage.outputs)


def hazards(stages: Sequence[Stage], in_turn: bool = True) -> list[set[int]]:
    """For each stage, the earlier ones that write what it touches, or read what it writes.

    With `in_turn`, a collective also waits for the one before it.
    """
    writers: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    found = []
    for position, stage in enumerate(stages):
        reads, writes = _regions(stage.inputs), _regions(stage.outputs)
        if in_turn and stage.is_collective:
            writes.add("the other ranks")
        after = {writers[region] for region in reads | writes if region in writers}
        for region in reads - writes:
            readers.setdefault(region, []).append(position)
        for region in writes:
            after.update(readers.pop(region, ()))
            writers[region] = position
        found.append(after)
    return found


def share_only_pieces(first: Stage, second: Stage) -> bool:
    """Whether all that orders two stages is that each writes a piece of one buffer.

    Pieces never overlap, so one launch can do both.
    """
    for writer, other in ((first, second), (second, first)):
        whole = [ref for ref in other.outputs if ref.size == ref.buffer.size]
        if _regions(writer.outputs) & _regions((*other.inputs, *whole)):
            return False
    return True


def _regions(refs: Sequence[Ref]) -> set[Hashable]:
    return {ref.buffer if ref.buffer.slot is None else ref.buffer.slot for ref in refs}
