"""Finds a plan's products that own kernels could run, each with the tail that it could take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from nnlayers.cuda import device
from nnlayers.cuda.kernel import VECTOR_BYTES
from nnlayers.cuda.tensor_cores import tilings
from nnlayers.cuda.tensor_cores.problems import HasRival, Problem, large_problem
from nnlayers.cuda.tensor_cores.product import stages_for
from nnlayers.cuda.tensor_cores.tails import Tail, plain_tail, split_off_map, tail_of
from nnlayers.cuda.tensor_cores.tensor_maps import can_fetch
from nnlayers.cuda.tensor_cores.tilings import Tiling
from nnlayers.ir.expression import Trees
from nnlayers.plan.epilogue import absorb_epilogues, redirect_outputs
from nnlayers.plan.stage import Buffer, Stage, read_counts

_HOPPER = 90


class Fusion(NamedTuple):
    """A product's reader, of which `tail` does all but the `rest`."""

    reader: Stage
    tail: Tail
    rest: tuple[Stage, ...]
    #: Whether the product is stored too.
    keeps: bool
    #: The position of the last stage that the tail must wait for.
    ready: int


class Offer:
    def __init__(self, product: Stage, problem: Problem, position: int) -> None:
        self.product, self.problem, self.position = product, problem, position
        self.context = product.function.context
        self.fusion: Fusion | None = None

    @property
    def tail(self) -> Tail:
        plain = plain_tail(self.product.outputs[0], self.problem.n)
        return self.fusion.tail if self.fusion else plain

    @property
    def by_library(self) -> bool:
        return isinstance(self.product.function, HasRival) and self.product.function.by_library

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the offers of a repeated layer."""
        kernel, function = self.tail.kernel, self.product.function
        tail = (
            kernel.shape,
            kernel.axes,
            kernel.accesses,
            kernel.positions,
            Trees(kernel.results),
            self.tail.windows,
        )
        return (
            self.problem,
            type(function),
            self.context,
            tail,
            self.fusion and len(self.fusion.rest),
        )

    @cached_property
    def tilings(self) -> list[Tiling]:
        gpu, kernel = device.gpu_of(self.context), self.tail.kernel
        hopper = gpu.capability == _HOPPER and can_fetch(self.problem)
        streamed = [x for x in kernel.accesses[self.tail.windows :] if all(x.strides)]
        cost = tilings.TailCost(
            self.tail.lanes,
            self.tail.windows,
            self.tail.reduces_all_rows,
            self.tail.stretch,
            operations=len(kernel.nodes) + len(streamed),
            moved_bytes=sum(x.dtype.itemsize for x in streamed),
        )
        machine = tilings.Machine(gpu.processors, gpu.most_shared_bytes, hopper)
        return tilings.ranked(self.problem, machine, cost)

    def fusion_in(self, tiling: Tiling) -> Fusion | None:
        """The kernel that adds up shares can run only a plain map."""
        is_map = self.tail.windows == 1 and not self.tail.kernel.reductions
        return self.fusion if is_map or not tiling.in_shares else None

    def own_stages(self, tiling: Tiling) -> list[Stage]:
        """What replaces the product, and the part of its reader that is fused."""
        product, tail = self.product, plain_tail(self.product.outputs[0], self.problem.n)
        if fusion := self.fusion_in(tiling):
            origins = dict.fromkeys(product.origins + fusion.reader.origins)
            product, tail = replace(product, origins=tuple(origins)), fusion.tail
        return stages_for(product, self.problem, tiling, tail)

    def trial(self, tiling: Tiling | None) -> list[Stage]:
        """Stages that do the product's and the reader's work. With no tiling, the present ones."""
        readers = [self.fusion.reader] if self.fusion else []
        if tiling is not None:
            fusion = self.fusion_in(tiling)
            return [*self.own_stages(tiling), *(fusion.rest if fusion else readers)]
        present = [replace(self.product, function=self.product.function._copy()), *readers]
        alone = self.fusion and not self.fusion.keeps
        return redirect_outputs(absorb_epilogues(present)) if alone else present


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
    """A product may take its first reader. Of several with one reader, the last that can does."""
    order, taken = _Order(stages, offers), set()
    for offer in reversed(offers):
        fusion = order.fusion(offer)
        if fusion and fusion.reader not in taken:
            offer.fusion = fusion
            taken.add(fusion.reader)


class _Order:
    def __init__(self, stages: Sequence[Stage], offers: Sequence[Offer]) -> None:
        self._stages, self._reads = stages, read_counts(stages)
        self._first_readers: dict[Buffer, int] = {}
        #: Where each buffer may be written. A product may move as far as its first reader.
        self._writes: dict[Buffer, list[int]] = defaultdict(list)
        for position, stage in enumerate(stages):
            for ref in stage.inputs:
                self._first_readers.setdefault(ref.buffer, position)
            for ref in stage.outputs:
                self._writes[ref.buffer].append(position)
        for offer in offers:
            buffer = offer.product.outputs[0].buffer
            self._writes[buffer].append(self._first_readers.get(buffer, offer.position))

    def fusion(self, offer: Offer) -> Fusion | None:
        (result,), problem = offer.product.outputs, offer.problem
        at = self._first_readers.get(result.buffer)
        if at is None or problem.is_transposed or self._stages[at].phase is not offer.product.phase:
            return None
        reader = self._stages[at]
        keeps = self._reads[result.buffer] > 1 or result.buffer.slot is not None
        for first, *rest in _cuts(reader, result.buffer):
            tail = tail_of(first, result, problem.n, keeps)
            if tail and _fits_tiles(tail, problem):
                refs = first.inputs + first.outputs
                ready = max(i for ref in refs for i in self._writes.get(ref.buffer, ()) if i < at)
                if self._is_near(offer, ready):
                    return Fusion(reader, tail, tuple(rest), keeps, ready)
        return None

    def _is_near(self, offer: Offer, ready: int) -> bool:
        """While a product waits, its operands stay in memory beside what is made meanwhile."""
        waited = self._stages[offer.position + 1 : ready + 1]
        made = (ref.size * ref.buffer.dtype.itemsize for stage in waited for ref in stage.outputs)
        return sum(made) <= offer.product.outputs[0].buffer.nbytes


def _cuts(reader: Stage, product: Buffer) -> Iterator[tuple[Stage, ...]]:
    yield (reader,)
    if halves := split_off_map(reader, product):
        yield halves


def _fits_tiles(tail: Tail, problem: Problem) -> bool:
    """Whether a tile can lie within one stretch of rows, and each window starts with a vector."""
    stretches = problem.batches == 1 and tail.stretch % tilings.SHORTEST_TILE == 0
    windows = tail.windows == 1 or tail.lanes * problem.dtype.itemsize == VECTOR_BYTES
    return windows and (stretches or not tail.stretch)
