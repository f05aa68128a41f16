"""DataSource, which gives one sample at a time, and the sources built from other things."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

__all__ = ["ConcatDataSource", "DataSource", "SimpleDataSource"]

#: One value for each of a source's variables.
Sample: TypeAlias = Sequence[Any]
Rng: TypeAlias = np.random.RandomState | np.random.Generator | None
GENERATORS = (np.random.RandomState, np.random.Generator)


class DataSource:
    """The base class of data sets.

    A subclass sets `_size` and `_variables` (the names of a sample's values) and defines
    `_get_data`. It shuffles in `reset`, which an iterator calls before each epoch, or in
    `apply_order`, which follows every `reset` but the first.
    """

    def __init__(self, shuffle: bool = False, rng: Rng = None) -> None:
        self._shuffle = shuffle
        self._rng = np.random.RandomState(313) if rng is None else rng
        self._variables: Any = None
        self._size = 0
        self._position = 0
        self._generation = -1
        self._order: Any = None
        self._closed = False

    def _get_data(self, position: int) -> Sample:
        """The sample at `position` in this epoch's order."""
        raise NotImplementedError(f"{type(self).__name__} must define _get_data(position)")

    def reset(self) -> None:
        """Start an epoch."""
        self._position = 0

    def next(self) -> Sample:
        """The sample at `position`, which then moves on."""
        if self._position >= self.size:
            raise StopIteration
        sample = self._get_data(self._position)
        self._position += 1
        return sample

    def __next__(self) -> Sample:
        return self.next()

    def close(self) -> None:
        """Release what the source holds open."""
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def apply_order(self) -> None:
        """Take the order of a new epoch, unless `reset` has just done so."""

    @property
    def order(self) -> Any:
        return self._order

    @order.setter
    def order(self, order: Any) -> None:
        self._order = order

    @property
    def position(self) -> int:
        return self._position

    @property
    def shuffle(self) -> bool:
        return self._shuffle

    @shuffle.setter
    def shuffle(self, shuffle: bool) -> None:
        self._shuffle = shuffle

    @property
    def size(self) -> int:
        return self._size

    @property
    def variables(self) -> Any:
        return self._variables


def sample_at(source: DataSource, position: int) -> Sample:
    source._position = position  # Some sources read this in place of their argument.
    return source._get_data(position)


def family(source: DataSource) -> list[DataSource]:
    """`source` and the sources inside it."""
    members = [source]
    for member in members:
        for value in vars(member).values():
            nested = isinstance(value, (list, tuple)) and value and isinstance(value[0], DataSource)
            found = (x for x in (value if nested else [value]) if isinstance(x, DataSource))
            members.extend(x for x in found if all(x is not known for known in members))
    return members


class IndexedDataSource(DataSource):
    """A source that can load any sample by its number, and shuffles those numbers."""

    #: How many epochs keep the order with which the source was made.
    _epochs_in_first_order = 1

    def __init__(self, size: int, variables: Any, shuffle: bool, rng: Rng) -> None:
        super().__init__(shuffle, rng)
        if size < 0 or size != int(size):
            raise ValueError(f"the number of samples must be a whole number, got {size!r}")
        self._size, self._variables = int(size), variables
        self._order = self._first_order = self._initial_order()
        self._reset_has_moved_on = False

    def _load(self, number: int) -> Sample:
        raise NotImplementedError

    def _initial_order(self) -> np.ndarray:
        return self._fresh_order()

    def _fresh_order(self) -> np.ndarray:
        return self._rng.permutation(self._size) if self._shuffle else np.arange(self._size)

    def _get_data(self, position: int) -> Sample:
        return self._load(int(self._order[position]))

    def reset(self) -> None:
        self._begin_epoch(self._generation + 1)
        self._reset_has_moved_on = self._generation > 0
        super().reset()

    def apply_order(self) -> None:
        if not self._reset_has_moved_on:
            self._begin_epoch(max(self._generation, 0) + 1)
        self._reset_has_moved_on = False

    def _begin_epoch(self, number: int) -> None:
        self._generation = number
        early = number < self._epochs_in_first_order
        self._order = self._first_order if early else self._fresh_order()


class SimpleDataSource(IndexedDataSource):
    """`load_func(i)` gives the values of sample `i`. The variables are x0, x1, and so on."""

    def __init__(
        self,
        load_func: Callable[[int], Sample],
        num_examples: int,
        shuffle: bool = False,
        rng: Rng = None,
    ) -> None:
        super().__init__(num_examples, None, shuffle, rng)
        self._load_func = load_func

    def _load(self, number: int) -> Sample:
        return self._load_func(number)

    @property
    def variables(self) -> Any:
        if self._variables is None:
            self._variables = [f"x{i}" for i in range(len(self._load(0)))]
        return self._variables


class ConcatDataSource(IndexedDataSource):
    """The samples of several sources with the same variables, one source after another."""

    def __init__(
        self, data_source_list: Sequence[DataSource], shuffle: bool = True, rng: Rng = None
    ) -> None:
        self._sources = list(data_source_list)
        variables = [source.variables for source in self._sources]
        if len({len(names or ()) for names in variables}) != 1:
            raise ValueError(f"sources to join need equally many variables, got {variables}")
        self._starts = [0, *itertools.accumulate(source.size for source in self._sources)]
        super().__init__(self._starts[-1], variables[0], shuffle, rng)

    def _load(self, number: int) -> Sample:
        part = bisect.bisect_right(self._starts, number) - 1
        return sample_at(self._sources[part], number - self._starts[part])

    def close(self) -> None:
        for source in self._sources:
            source.close()
        super().close()
