"""Parts of a source: a range of its positions, or one rank's share."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from nnlayers.data.sources import (
    GENERATORS,
    DataSource,
    IndexedDataSource,
    Rng,
    Sample,
    family,
    sample_at,
)

__all__ = ["SlicedDataSource"]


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
        self._data_source = _independent_copy(data_source)
        self._start, self._size = start, end - start

    def _get_data(self, position: int) -> Sample:
        return sample_at(self._data_source, self._start + position)

    def reset(self) -> None:
        self._data_source.reset()
        super().reset()

    def apply_order(self) -> None:
        self._data_source.apply_order()

    @property
    def variables(self) -> Any:
        return self._data_source.variables


class Share(SlicedDataSource):
    """Slice `rank` of `ranks` equally long ones. The last ones overlap, unless `drop_last`."""

    def __init__(self, data_source: DataSource, rank: int, ranks: int, drop_last: bool) -> None:
        size = data_source.size
        length = size // ranks if drop_last else -(-size // ranks)
        self._starts = np.minimum(np.arange(ranks) * length, size - length)[:, None]
        start = int(self._starts[rank, 0])
        super().__init__(data_source, slice_start=start, slice_end=start + length)
        #: Positions of the whole source that stand in for each other in this epoch.
        self.swaps: dict[int, int] = {}
        self._last_epoch: tuple[dict[str, np.ndarray], dict[int, int]] = ({}, {})

    def _get_data(self, position: int) -> Sample:
        position += self._start
        return sample_at(self._data_source, self.swaps.get(position, position))

    def reset(self) -> None:
        self._last_epoch, self.swaps = (_orders(self._data_source), self.swaps), {}
        super().reset()

    def avoid_repeats(self, taken: int, wanted: int) -> None:
        """For a batch with `taken` samples of the last epoch, and `wanted` of the new one.

        A sample may end one rank's share and begin another's next one, so that both would use it
        in this step. It trades places with a later sample. Every rank finds the same trades.
        """
        (before, old_swaps), now = self._last_epoch, _orders(self._data_source)
        shuffled = (k for k in before if k in now and not np.array_equal(before[k], now[k]))
        if (name := next(shuffled, None)) is None:
            return
        offsets = np.arange(self._size)
        ends, beginnings = self._starts + offsets[-taken:], self._starts + offsets[:wanted]
        in_use = before[name][[old_swaps.get(p, p) for p in ends.ravel().tolist()]]
        is_repeat = np.isin(now[name], in_use)
        is_early = np.isin(np.arange(len(is_repeat)), beginnings)
        repeats, spares = (
            np.flatnonzero(chosen).tolist()
            for chosen in (is_early & is_repeat, ~is_early & ~is_repeat)
        )
        for repeat, spare in zip(repeats, spares, strict=False):
            self.swaps |= {repeat: spare, spare: repeat}


def _is_order(value: Any, size: int) -> bool:
    """Whether `value` could be a source's list of sample numbers."""
    listed = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return listed and len(value) == size > 0 and isinstance(value[0], (int, np.integer))


def _orders(source: DataSource) -> dict[str, np.ndarray]:
    """Copies of the lists that may say which sample is at each position, by attribute."""
    if isinstance(source, SlicedDataSource):
        positions = np.arange(source._start, source._start + source.size)
        if isinstance(source, Share):
            positions = np.array([source.swaps.get(p, p) for p in positions.tolist()])
        return {name: order[positions] for name, order in _orders(source._data_source).items()}
    return {
        name: np.array(value)
        for name, value in vars(source).items()
        # Labels may be listed in the same way, but they repeat.
        if _is_order(value, source.size) and len(np.unique(value)) == source.size
    }


def _independent_copy(source: DataSource) -> DataSource:
    """A source on the same data, whose order moves on independently."""
    twins = {id(member): copy.copy(member) for member in family(source)}
    memo: dict[int, Any] = dict(twins)
    for twin in twins.values():
        for name, value in list(vars(twin).items()):
            first = value[0] if isinstance(value, (list, tuple)) and value else value
            if isinstance(first, (DataSource, *GENERATORS)) or _is_order(value, twin.size):
                vars(twin)[name] = copy.deepcopy(value, memo)
        if isinstance(twin, IndexedDataSource):
            twin._generation = -1
    return twins[id(source)]
