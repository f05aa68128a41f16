"""Finds a plan's products that own kernels could run, each with the tail that it could take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from nnlayers.cuda import device
from nnlayers.cuda.tensor_cores import tilings
from nnlayers.cuda.tensor_cores.problems import HasRival, Problem, large_problem
from nnlayers.cuda.tensor_cores.product import stages_for
from nnlayers.cuda.tensor_cores.tails import Tail, plain_tail, split_off_map, tail_of
from nnlayers.cuda.tensor_cores.tensor_maps import can_fetch
from nnlayers.cuda.tensor_cores.tilings import Tiling
from nnlayers.plan.epilogue import absorb_epilogues, redirect_outputs
from nnlayers.plan.stage import Buffer, Stage, read_counts

_HOPPER = 90


class Offer:
    def __init__(self, product: Stage, problem: Problem, position: int) -> None:
        self.product, self.problem, self.context = product, problem, product.function.context
        self.tail: Tail = plain_tail(product.outputs[0], problem.n)
        #: The stage that the tail stands for, and whether the product is also stored.
        self.reader: Stage | None = None
        self.keeps = True
        #: What is left of the reader, if the tail is only a part of it.
        self.rest: list[Stage] = []
        #: The product's position, and that of the first stage after which the tail can run.
        self.position = self.ready = position

    @property
    def by_library(self) -> bool:
        return isinstance(self.product.function, HasRival) and self.product.function.by_library

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the offers of a repeated layer."""
        result, reader = self.product.outputs[0], self.reader
        own = reader and (vars(reader.function)["kernels"], self.tail.kernel.loads, self.keeps)
        return self.problem, type(self.product.function), self.context, result.window, own

    @cached_property
    def tilings(self) -> list[Tiling]:
        gpu, kernel = device.gpu_of(self.context), self.tail.kernel
        hopper = gpu.capability == _HOPPER and can_fetch(self.problem)
        streamed = [x for x in kernel.accesses[1:] if all(x.strides)]
        cost = tilings.TailCost(
            self.tail.lanes,
            self.tail.reduces_all_rows,
            self.tail.stretch,
            operations=len(kernel.nodes) + len(streamed),
            moved_bytes=sum(x.dtype.itemsize for x in streamed),
        )
        machine = tilings.Machine(gpu.processors, gpu.most_shared_bytes, hopper)
        return tilings.ranked(self.problem, machine, cost)

    def own_stages(self, tiling: Tiling) -> list[Stage]:
        """What replaces `replaced(tiling)`."""
        origins = {origin: None for stage in self.replaced(tiling) for origin in stage.origins}
        product = replace(self.product, origins=tuple(origins))
        return stages_for(product, self.problem, tiling, self.tail)

    def replaced(self, tiling: Tiling) -> list[Stage]:
        fuses = self.reader and tiling.tail_warps
        return [self.product, self.reader] if self.reader and fuses else [self.product]

    def trial(self, tiling: Tiling | None) -> list[Stage]:
        """Stages that do the product's and the reader's work. With no tiling, the present ones."""
        present = [self.product, *filter(None, [self.reader])]
        if tiling is not None:
            return self.own_stages(tiling) + (self.rest if tiling.tail_warps else present[1:])
        present[0] = replace(self.product, function=self.product.function._copy())
        return present if self.keeps else redirect_outputs(absorb_epilogues(present))


def find_offers(stages: Sequence[Stage], with_tails: bool) -> list[Offer]:
    offers = list(_plain_offers(stages))
    if offers and with_tails:
        _give_tails(stages, offers)
    return offers


def _plain_offers(stages: Sequence[Stage]) -> Iterator[Offer]:
    for position, stage in enumerate(stages):
        if isinstance(stage.function, HasRival):
            inputs = tuple(ref.spec for ref in stage.inputs)
            if problem := large_problem(stage.function, inputs, stage.outputs[0].spec):
                yield Offer(stage, problem, position)


def _give_tails(stages: Sequence[Stage], offers: Sequence[Offer]) -> None:
    """A product may take its first reader. Of several with one reader, the last takes it."""
    first_readers: dict[Buffer, int] = {}
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for position, stage in enumerate(stages):
        for ref in stage.inputs:
            first_readers.setdefault(ref.buffer, position)
        for ref in stage.outputs:
            writers[ref.buffer].append(position)
    for offer in offers:  # It may move as far as its reader.
        buffer = offer.product.outputs[0].buffer
        writers[buffer].append(first_readers.get(buffer, offer.position))

    reads, taken = read_counts(stages), set()
    for offer in reversed(offers):
        (result,) = offer.product.outputs
        at = first_readers.get(result.buffer)
        if at is None or at in taken or offer.problem.is_transposed:
            continue
        reader, keeps = stages[at], reads[result.buffer] > 1 or result.buffer.slot is not None
        first, *rest = [reader]
        if not (tail := tail_of(reader, result, offer.problem.n, keeps)):
            first, *rest = split_off_map(reader, result.buffer) or [reader]
            tail = tail_of(first, result, offer.problem.n, keeps) if rest else None
        ready = _last_writer(writers, first, before=at)
        # While the product waits, its operands stay in memory beside what is made meanwhile.
        waited = stages[offer.position + 1 : ready + 1]
        made = (ref.size * ref.buffer.dtype.itemsize for stage in waited for ref in stage.outputs)
        near = reader.phase is offer.product.phase and sum(made) <= result.buffer.nbytes
        if tail and near and _fits_tiles(tail, offer.problem):
            offer.rest = rest
            offer.tail, offer.reader, offer.keeps, offer.ready = tail, reader, keeps, ready
            taken.add(at)


def _fits_tiles(tail: Tail, problem: Problem) -> bool:
    return not tail.stretch or (problem.batches == 1 and tail.stretch % tilings.SHORTEST_TILE == 0)


def _last_writer(writers: Mapping[Buffer, list[int]], stage: Stage, before: int) -> int:
    refs = stage.inputs + stage.outputs
    return max(at for ref in refs for at in writers.get(ref.buffer, ()) if at < before)
