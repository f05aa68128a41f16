"""DataIterator: batches of a source's samples, read ahead in the background."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from nnlayers.data.arrays import checked_batch_size
from nnlayers.data.caches import DataSourceWithFileCache, DataSourceWithMemoryCache
from nnlayers.data.cursor import Batch, Cursor
from nnlayers.data.read_ahead import ReadAhead
from nnlayers.data.slices import Share, SlicedDataSource
from nnlayers.data.sources import DataSource, Rng
from nnlayers.io.files import FilePath

__all__ = ["DataIterator"]

#: Each is called with an epoch's number.
Callbacks: TypeAlias = Sequence[Callable[[int], object]]


class DataIterator:
    """Endless batches, each a tuple of arrays. A batch wraps across the end of an epoch.

    Args:
        rng: accepted as in nnabla. The order is the source's own.
        use_thread: read the next batch while the caller works on this one, unless that may draw
            from NumPy's or Python's global generator, which the caller uses too.
        stop_exhausted: stop after the last whole batch of the first epoch.
    """

    def __init__(
        self,
        data_source: DataSource,
        batch_size: int,
        rng: Rng = None,
        use_thread: bool = True,
        epoch_begin_callbacks: Callbacks = (),
        epoch_end_callbacks: Callbacks = (),
        stop_exhausted: bool = False,
    ) -> None:
        self._batch_size = checked_batch_size(batch_size)
        if data_source.size < 1:
            raise ValueError(f"{type(data_source).__name__} has no samples: its size is 0")
        self._data_source, self._size = data_source, data_source.size
        self._use_thread, self._stop_exhausted = use_thread, stop_exhausted
        self._on_begin, self._on_end = list(epoch_begin_callbacks), list(epoch_end_callbacks)
        self._cursor = Cursor(data_source)
        #: After the last batch that was handed out. The cursor may be ahead of it.
        self._place = self._cursor.place()
        self._ahead: ReadAhead[tuple[Batch, dict[str, Any]]] | None = None
        self._closed = False
        #: Whether these use a global generator. None until one has been watched.
        self._loads_draw: bool | None = None
        self._resets_draw: bool | None = None

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def size(self) -> int:
        """The samples in an epoch."""
        return self._size

    @property
    def variables(self) -> Any:
        return self._data_source.variables

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return int(self._place["consumed"]) // self._size

    @property
    def position(self) -> int:
        """The samples handed out in the present epoch."""
        return int(self._place["consumed"]) % self._size

    def next(self) -> Batch:
        """The next batch. Whatever the source raises for it is raised here."""
        if self._closed:
            raise ValueError("the iterator is closed")
        if self._is_exhausted():
            raise StopIteration
        first = self.epoch
        self._wait()
        ahead, self._ahead = self._ahead, None
        batch, self._place = ahead.result() if ahead else self._read_here()
        for epoch in range(first, self.epoch):
            for callback in self._on_end:
                callback(epoch)
            for callback in self._on_begin:
                callback(epoch + 1)
        if self._may_read_ahead():
            self._ahead = ReadAhead(self._read)
        return batch

    def __next__(self) -> Batch:
        return self.next()

    def __iter__(self) -> Self:
        return self

    def close(self) -> None:
        """Stop reading, and close the source."""
        if not self._closed:
            self._wait()
            self._closed = True
            self._data_source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def register_epoch_begin_callback(self, callback: Callable[[int], object]) -> None:
        self._on_begin.append(callback)

    def register_epoch_end_callback(self, callback: Callable[[int], object]) -> None:
        self._on_end.append(callback)

    def slice(
        self,
        rng: Rng,
        num_of_slices: int | None = None,
        slice_pos: int | None = None,
        slice_start: int | None = None,
        slice_end: int | None = None,
        cache_dir: FilePath | None = None,
        use_cache: bool = False,
        drop_last: bool = False,
    ) -> DataIterator:
        """An iterator over share `slice_pos` of `num_of_slices`, or over a range of positions.

        Shares are equally long: the last ones overlap, unless `drop_last` leaves the rest out.
        `use_cache` or `cache_dir` keeps the first epoch's share for good.
        """
        self._wait()
        source: DataSource
        if num_of_slices is None and slice_pos is None:
            source = SlicedDataSource(self._data_source, False, rng, slice_start, slice_end)
        elif num_of_slices is None or slice_pos is None or not 0 <= slice_pos < num_of_slices:
            raise ValueError(f"slice: there is no slice_pos {slice_pos} of {num_of_slices}")
        else:
            source = Share(self._data_source, slice_pos, num_of_slices, drop_last)
        if cache_dir is not None:
            source = DataSourceWithFileCache(source, cache_dir, shuffle=source.shuffle, rng=rng)
        if use_cache:
            source = DataSourceWithMemoryCache(source, source.shuffle, rng)
        return DataIterator(
            source, self._batch_size, rng, self._use_thread, stop_exhausted=self._stop_exhausted
        )

    def get_state(self) -> dict[str, Any]:
        """Where it stands, for a checkpoint."""
        return dict(self._place)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continue from `get_state`'s result."""
        self._wait()
        self._ahead = None
        self._cursor.go_to(state)
        self._place = self._cursor.place()

    def _reset(self) -> None:
        """Start again. nnabla's scripts call this after `stop_exhausted` has stopped them."""
        self._wait()
        self._ahead = None
        self._cursor.rewind()
        self._place = self._cursor.place()

    def _is_exhausted(self) -> bool:
        return self._stop_exhausted and self._place["consumed"] + self._batch_size > self._size

    def _may_read_ahead(self) -> bool:
        if self._cursor.ends_epoch(self._batch_size) and self._resets_draw is not False:
            return False
        return self._use_thread and not self._loads_draw and not self._is_exhausted()

    def _read_here(self) -> tuple[Batch, dict[str, Any]]:
        """Read in the caller's thread, and learn whether another would race with it."""
        if not self._use_thread or self._loads_draw:
            return self._read()
        ends_epoch = self._cursor.ends_epoch(self._batch_size)
        batch, drew = self._cursor.read_and_watch(self._batch_size)
        if ends_epoch:
            self._resets_draw = self._resets_draw or drew
        if not ends_epoch or self._loads_draw is None:
            self._loads_draw = drew
        return batch, self._cursor.place()

    def _read(self) -> tuple[Batch, dict[str, Any]]:
        return self._cursor.read(self._batch_size), self._cursor.place()

    def _wait(self) -> None:
        """Take the cursor back from the thread that reads ahead."""
        if self._ahead is None:
            return
        if self._ahead.is_lost:
            self._cursor.go_to(self._place)
            self._ahead = None
        else:
            self._ahead.wait()
