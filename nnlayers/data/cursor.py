"""Cursor: reads batches from a source, and can return to any place that it has been."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnlayers.data.arrangement import Arrangement
from nnlayers.data.slices import Share
from nnlayers.data.sources import GENERATORS, DataSource, Sample, family

Batch: TypeAlias = tuple[np.ndarray, ...]


def stacked(samples: Sequence[Sample]) -> Batch:
    """One array for each variable, from samples of arrays."""
    shapes = [[value.shape for value in sample] for sample in samples]
    if odd := [shape for shape in shapes if shape != shapes[0]]:
        raise ValueError(f"samples of one batch need equal shapes, got {shapes[0]} and {odd[0]}")
    return tuple(np.stack(column) for column in zip(*samples, strict=True))


class Cursor:
    """A source keeps its order to itself. So a place is found again by repeating the calls of
    `reset`, the last of them with the generators as they were then, and by undoing what it shuffled
    in place.
    """

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.consumed = 0
        self._resets = 0
        self._pending: list[Sample] = []
        self._before_reset: Mapping[str, Any] = {}
        self._arrangement = Arrangement(source)
        self._order: Mapping[str, np.ndarray] = {}
        self._reset()

    def rewind(self) -> None:
        """Start a new pass, and count from 0 again."""
        self.consumed, self._pending = 0, []
        self._reset()

    def read(self, count: int) -> Batch:
        """The next `count` samples. After an error, the next call tries that sample again."""
        while len(self._pending) < count:
            try:
                sample = self.source.next()
            except StopIteration as error:  # It would quietly end the caller's loop.
                raise RuntimeError("the data source ran out before its size") from error
            if not isinstance(sample, (tuple, list, np.ndarray)):
                raise TypeError(f"a sample must be a tuple of values, got {type(sample).__name__}")
            # Copies, since a source may fill the same buffers again.
            self._pending.append([np.array(value) for value in sample])
            self.consumed += 1
            if self.consumed % self.source.size == 0:
                self._reset()
                if isinstance(self.source, Share) and (wanted := count - len(self._pending)):
                    self.source.avoid_repeats(len(self._pending), wanted)
        samples, self._pending = self._pending, []
        return stacked(samples)

    def read_and_watch(self, count: int) -> tuple[Batch, bool]:
        """`read`, and whether it drew from NumPy's or Python's global generator."""
        numpy, python = np.random.get_state(legacy=False), random.getstate()
        batch = self.read(count)
        same = _same(numpy, np.random.get_state(legacy=False)) and python == random.getstate()
        return batch, not same

    def ends_epoch(self, count: int) -> bool:
        """Whether reading `count` samples would reset the source."""
        return self.consumed % self.source.size + count >= self.source.size

    def place(self) -> dict[str, Any]:
        return {
            "size": int(self.source.size),
            "consumed": self.consumed,
            "resets": self._resets,
            "before_reset": self._before_reset,
            "order": self._order,
            "now": self._source_state(),
            "swaps": [*self.source.swaps.items()] if isinstance(self.source, Share) else [],
        }

    def go_to(self, place: Mapping[str, Any]) -> None:
        if place["size"] != self.source.size:
            raise ValueError(
                f"the saved iterator had {place['size']} samples, not {self.source.size}"
            )
        if "order" in place:  # Checkpoints of version 1 have none.
            self._arrangement.check(place["order"])
        while self._resets < place["resets"] - 1:  # A source may shuffle its last order again.
            self._reset()
        if self._resets != place["resets"] or not _same(self._before_reset, place["before_reset"]):
            self._resets = place["resets"] - 1
            self._repeat_reset(place["before_reset"])
        if "order" in place:
            self._arrangement.restore(place["order"])
            self._order = self._arrangement.keys()
        self._set_source_state(place["now"])
        if isinstance(self.source, Share):
            self.source.swaps = dict(place.get("swaps", ()))
        self.consumed, self._pending = place["consumed"], []
        self.source._position = self.consumed % self.source.size

    def _reset(self) -> None:
        own, shared = self._source_state(), np.random.get_state(legacy=False)
        self._before_reset = {}  # If this is cut short, `go_to` must not trust the order.
        self.source.reset()
        if self._resets:
            self.source.apply_order()
        # NumPy's global generator counts only if this source shuffles with it.
        used = not _same(shared, np.random.get_state(legacy=False))
        self._before_reset = {"own": own, "numpy": shared if used else None}
        self._order = self._arrangement.keys()
        self.source._position = 0  # Not every subclass calls the base class's reset.
        self._resets += 1

    def _repeat_reset(self, before: Mapping[str, Any]) -> None:
        self._set_source_state(before["own"])
        present = np.random.get_state(legacy=False)
        np.random.set_state(before["numpy"] or present)
        try:
            self._reset()
        finally:
            np.random.set_state(present)

    def _source_state(self) -> list[dict[str, Any]]:
        return [
            {
                "generation": getattr(member, "_generation", -1),
                "generators": _generator_states(member),
            }
            for member in family(self.source)
        ]

    def _set_source_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        members = family(self.source)
        if len(members) != len(states):
            raise ValueError("the saved iterator had other caches or slices than this one")
        for member, state in zip(members, states, strict=True):
            member._generation = state["generation"]
            for name, generator_state in state["generators"].items():
                generator = vars(member)[name]
                if isinstance(generator, np.random.RandomState):
                    generator.set_state(generator_state)
                else:
                    generator.bit_generator.state = generator_state


def _same(first: Any, second: Any) -> bool:
    """Whether two states, made of dicts, lists and arrays, are equal."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return np.array_equal(first, second)


def _generator_states(source: DataSource) -> dict[str, Any]:
    return {
        name: value.get_state(legacy=False)
        if isinstance(value, np.random.RandomState)
        else value.bit_generator.state
        for name, value in vars(source).items()
        if isinstance(value, GENERATORS)
    }
