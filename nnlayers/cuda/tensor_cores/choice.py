"""Replaces products and their readers by own kernels, where a cached timing says that it pays."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from nnlayers.cuda import device
from nnlayers.cuda.libraries import tuning
from nnlayers.cuda.tensor_cores.offers import Offer, find_offers
from nnlayers.cuda.tensor_cores.tail_source import tail_source
from nnlayers.cuda.tensor_cores.tilings import Tiling
from nnlayers.plan.decline import Declined
from nnlayers.plan.stage import Stage
from nnlayers.runtime import cache
from nnlayers.runtime.prepare import set_up

#: An own kernel with no tail seldom beats a library's, so fewer are tried.
_TIMED_TILINGS, _PLAIN_TILINGS = 4, 2
#: Under this, what an own kernel could gain on a library's would not repay compiling it.
_FEWEST_FLOPS = 1 << 30
_MARGIN = 0.98
#: None leaves the stages as they are.
Choice = Tiling | None


def use_tensor_cores(stages: Sequence[Stage], with_tails: bool) -> Sequence[Stage]:
    offers = find_offers(stages, with_tails)
    choices = _choose({offer.key: offer for offer in offers})
    instead: dict[Stage, Sequence[Stage]] = {}
    after: dict[int, list[Stage]] = defaultdict(list)
    for offer in offers:
        if (tiling := choices[offer.key]) and (fusion := offer.fusion_in(tiling)):
            instead |= {offer.product: (), fusion.reader: fusion.rest}
            after[fusion.ready] += offer.own_stages(tiling)
        elif tiling:
            instead[offer.product] = offer.own_stages(tiling)
    return [s for at, old in enumerate(stages) for s in (*instead.get(old, [old]), *after[at])]


def _choose(offers: dict[Hashable, Offer]) -> dict[Hashable, Choice]:
    choices: dict[Hashable, Choice] = {}
    contests: dict[Hashable, _Contest] = {}
    for key, offer in offers.items():
        candidates = list(_candidates(offer))
        choices[key] = candidates[0]
        if len(candidates) > 1 and tuning.may_tune(offer.context):
            contests[key] = _Contest(offer, candidates)
    # By now all are compiling in the background.
    choices |= {key: contest.winner() for key, contest in contests.items()}
    for gpu in {contest.gpu for contest in contests.values()}:
        gpu.release_unused()
    return choices


def _candidates(offer: Offer) -> Iterator[Choice]:
    """The first is taken when nothing may be timed."""
    if offer.by_library:
        yield None
        # With no tail, only Hopper's kernel can match a library's.
        if offer.problem.flops < _FEWEST_FLOPS or not (offer.fusion or offer.tilings[0].hopper):
            return
    is_plain = offer.by_library and not offer.fusion
    yield from offer.tilings[: _PLAIN_TILINGS if is_plain else _TIMED_TILINGS]


class _Contest:
    def __init__(self, offer: Offer, candidates: Sequence[Choice]) -> None:
        self.gpu, self._candidates = device.gpu_of(offer.context), candidates
        self._offer, self._path = offer, self._entry(offer)
        self._known = cache.read(self._path)
        own = () if self._known else filter(None, candidates)
        self._trials = {tiling: list(map(set_up, offer.trial(tiling))) for tiling in own}

    def _entry(self, offer: Offer) -> Path:
        rival, kernel = type(offer.product.function).__name__, offer.tail.kernel
        facts = self.gpu.model, offer.problem, rival, kernel.shape, self._candidates
        return cache.entry_path(repr(facts), tail_source(offer.tail))

    def winner(self) -> Choice:
        if self._known:
            return self._candidates[int(json.loads(self._known))]
        try:
            seconds = [self._seconds(candidate) for candidate in self._candidates]
        except MemoryError:
            return self._candidates[0]
        seconds[0] *= _MARGIN
        best = seconds.index(min(seconds))
        cache.write(self._path, json.dumps(best).encode())
        return self._candidates[best]

    def _seconds(self, candidate: Choice) -> float:
        try:
            stages = self._trials[candidate] if candidate else map(set_up, self._offer.trial(None))
            return tuning.seconds_of_stages(self.gpu, list(stages))
        except Declined:
            return math.inf
