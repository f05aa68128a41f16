"""Recordings: work that depends on some numbers, done once on Symbols and replayed for others."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from nnlayers.graph.stencil import Stencil
from nnlayers.ir.symbols import Recording

T = TypeVar("T")
Numbers = tuple[Any, ...]

_MOST_REPLAYS, _MOST_SAMPLES = 16, 8
#: After this many recordings that were never replayed, the wait before the next one doubles.
_FREE_ATTEMPTS = 3

_logger = logging.getLogger(__name__)


class _Replay(Generic[T]):
    """One recording. Positions whose numbers were equal in every sample share a variable."""

    def __init__(self, samples: Sequence[Numbers], work: Callable[[Numbers], T]) -> None:
        recording = Recording()
        with recording.active():
            columns = [(type(column[0]), *column) for column in zip(*samples, strict=True)]
            first = {column: place for place, column in reversed(list(enumerate(columns)))}
            variables = {
                column: recording.variable(column[-1], column[1:-1])
                for column in first
                if len(set(column[1:])) > 1
            }
            stencil = Stencil(work(tuple(variables.get(x, x[-1]) for x in columns)))
            self._formulas, self._fill = recording.formulas(stencil.symbols), stencil.fill
        self._variables = [first[column] for column in variables]
        self._sample = samples[-1]
        #: Where each number is found among a call's numbers followed by the sample's.
        self._sources = [first[x] + len(columns) * (x not in variables) for x in columns]

    def result(self, numbers: Numbers) -> T | None:
        if tuple(map((numbers + self._sample).__getitem__, self._sources)) != numbers:
            return None
        try:
            values = self._formulas(*map(numbers.__getitem__, self._variables))
        except (ArithmeticError, ValueError):
            return None  # The work itself will raise, and say more.
        return None if values is None else self._fill(values)


class Recordings(Generic[T]):
    """The numbers that have differed among its samples are variables, and the rest constants."""

    def __init__(self, samples: Iterable[Numbers] = ()) -> None:
        self._samples = list(samples)
        self._replays: list[_Replay[T]] = []
        self._attempts = self._misses = 0

    @property
    def samples(self) -> int:
        return len(self._samples)

    def note(self, numbers: Numbers) -> None:
        if numbers not in self._samples:
            first, *later = *self._samples, numbers
            self._samples = [first, *later[1 - _MOST_SAMPLES :]]

    def result(self, numbers: Numbers, work: Callable[[Numbers], T]) -> T | None:
        """What `work(numbers)` would return, or None if the caller should run that itself."""
        for replay in self._replays:
            if (found := replay.result(numbers)) is not None:
                self._attempts = self._misses = 0
                if replay is not self._replays[0]:  # The next numbers are likely to be like these.
                    self._replays = [replay, *(x for x in self._replays if x is not replay)]
                return found
        self.note(numbers)
        self._misses += 1
        if self._misses < 2 ** (self._attempts + 1 - _FREE_ATTEMPTS):
            return None
        self._attempts, self._misses = self._attempts + 1, 0
        try:
            replay = _Replay([*self._samples, numbers], work)
        except Exception:  # If the Symbols were not at fault, the caller's run raises it again.
            _logger.debug("this work cannot be recorded", exc_info=True)
            return None
        self._replays = [replay, *self._replays][:_MOST_REPLAYS]
        return replay.result(numbers)
