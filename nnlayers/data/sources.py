"""DataSource, which gives one sample at a time, and the sources built from other things."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

__all__ = ["ConcatDataSource", "DataSource", "SimpleDataSource", "SlicedDataSource"]

#: One value for each of a source's variables.
Sample: TypeAlias = Sequence[Any]
Rng: TypeAlias = np.random.RandomState | np.random.Generator | None
GENERATORS = (np.random.RandomState, np.random.Generator)


class DataSource:
    """The base class of data sets.

    A subclass sets `_size` and `_variables` (the names of a sample's values) and defines
    `_get_data`. It shuffles in `reset`, which an iterator calls before each epoch.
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
        """A hook for subclasses, called when `order` is assigned."""

    @property
    def order(self) -> Any:
        return self._order

    @order.setter
    def order(self, order: Any) -> None:
        self._order = order
        self.apply_order()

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


def is_order(value: Any, size: int) -> bool:
    """Whether `value` could be a source's list of sample numbers."""
    listed = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return listed and len(value) == size > 0 and isinstance(value[0], (int, np.integer))


def family(source: DataSource) -> list[DataSource]:
    """`source` and the sources inside it."""
    members = [source]
    for member in members:
        for value in vars(member).values():
            nested = isinstance(value, (list, tuple)) and value and isinstance(value[0], DataSource)
            found = (x for x in (value if nested else [value]) if isinstance(x, DataSource))
            members.extend(x for x in found if all(x is not known for known in members))
    return members


def fork(source: DataSource) -> DataSource:
    """A source on the same data, whose order moves on independently."""
    twins = {id(member): copy.copy(member) for member in family(source)}
    memo: dict[int, Any] = dict(twins)
    for twin in twins.values():
        for name, value in list(vars(twin).items()):
            first = value[0] if isinstance(value, (list, tuple)) and value else value
            if isinstance(first, (DataSource, *GENERATORS)) or is_order(value, twin.size):
                vars(twin)[name] = copy.deepcopy(value, memo)
        if isinstance(twin, IndexedDataSource):
            twin._generation = -1
    return twins[id(source)]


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

    def _load(self, number: int) -> Sample:
        raise NotImplementedError

    def _initial_order(self) -> np.ndarray:
        return self._fresh_order()

    def _fresh_order(self) -> np.ndarray:
        return self._rng.permutation(self._size) if self._shuffle else np.arange(self._size)

    def _get_data(self, position: int) -> Sample:
        return self._load(int(self._order[position]))

    def reset(self) -> None:
        self._generation += 1
        early = self._generation < self._epochs_in_first_order
        self._order = self._first_order if early else self._fresh_order()
        super().reset()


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


class SlicedDataSource(DataSource):
    """Positions `slice_start` to `slice_end` of each epoch, in `data_source`'s own order.

    Slices of one source, or of equally seeded ones, therefore never overlap within an epoch.
    `shuffle` and `rng` are accepted as in nnabla, and change nothing.
    """

    def __init__(
        self,
        data_source: DataSource,
        shuffle: bool = False,
        rng: Rng = None,
        slice_start: int | None = None,
        slice_end: int | None = None,
    ) -> None:
        super().__init__(data_source.shuffle)
        start = 0 if slice_start is None else int(slice_start)
        end = data_source.size if slice_end is None else int(slice_end)
        if not 0 <= start < end <= data_source.size:
            raise ValueError(f"cannot take samples {start} to {end} of {data_source.size}")
        self._data_source = fork(data_source)
        self._start, self._size = start, end - start

    def _get_data(self, position: int) -> Sample:
        return sample_at(self._data_source, self._start + position)

    def reset(self) -> None:
        self._data_source.reset()
        super().reset()

    @property
    def variables(self) -> Any:
        return self._data_source.variables
