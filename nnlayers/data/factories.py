"""nnabla's shortcuts, each of which makes a source, its caches and an iterator."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnlayers.data.caches import (
    CacheDataSource,
    DataSourceWithFileCache,
    DataSourceWithMemoryCache,
    fits_in_memory,
)
from nnlayers.data.csv_source import CsvDataSource
from nnlayers.data.iterator import Callbacks, DataIterator
from nnlayers.data.sources import ConcatDataSource, DataSource, Rng, Sample, SimpleDataSource
from nnlayers.io.files import FilePath

__all__ = [
    "data_iterator",
    "data_iterator_cache",
    "data_iterator_concat_datasets",
    "data_iterator_csv_dataset",
    "data_iterator_simple",
]


def data_iterator(
    data_source: DataSource,
    batch_size: int,
    rng: Rng = None,
    use_thread: bool = True,
    with_memory_cache: bool = True,
    with_file_cache: bool = False,
    cache_dir: FilePath | None = None,
    epoch_begin_callbacks: Callbacks = (),
    epoch_end_callbacks: Callbacks = (),
    stop_exhausted: bool = False,
) -> DataIterator:
    """A DataIterator over `data_source`.

    Args:
        rng: shuffles the caches.
        with_memory_cache: load each sample only once. Turn it off for random augmentation.
        with_file_cache: first write all samples to `cache_dir`, or to a temporary folder.
    """
    shuffle = data_source.shuffle
    if with_file_cache:
        data_source = DataSourceWithFileCache(data_source, cache_dir, shuffle=shuffle, rng=rng)
    if with_memory_cache and fits_in_memory(data_source):
        data_source = DataSourceWithMemoryCache(data_source, shuffle, rng)
    callbacks = (epoch_begin_callbacks, epoch_end_callbacks)
    return DataIterator(data_source, batch_size, rng, use_thread, *callbacks, stop_exhausted)


def data_iterator_simple(
    load_func: Callable[[int], Sample],
    num_examples: int,
    batch_size: int,
    shuffle: bool = False,
    rng: Rng = None,
    use_thread: bool = True,
    with_memory_cache: bool = False,
    with_file_cache: bool = False,
    cache_dir: FilePath | None = None,
    epoch_begin_callbacks: Callbacks = (),
    epoch_end_callbacks: Callbacks = (),
    stop_exhausted: bool = False,
) -> DataIterator:
    """`data_iterator` over the samples `load_func(0)` to `load_func(num_examples - 1)`."""
    source = SimpleDataSource(load_func, num_examples, shuffle, rng)
    caches = (with_memory_cache, with_file_cache, cache_dir)
    callbacks = (epoch_begin_callbacks, epoch_end_callbacks)
    return data_iterator(source, batch_size, rng, use_thread, *caches, *callbacks, stop_exhausted)


def data_iterator_csv_dataset(
    uri: FilePath,
    batch_size: int,
    shuffle: bool = False,
    rng: Rng = None,
    use_thread: bool = True,
    normalize: bool = True,
    with_memory_cache: bool = True,
    with_file_cache: bool = True,
    cache_dir: FilePath | None = None,
    epoch_begin_callbacks: Callbacks = (),
    epoch_end_callbacks: Callbacks = (),
    stop_exhausted: bool = False,
    *,
    decimal: str | None = None,
) -> DataIterator:
    """`data_iterator` over the rows of a CSV file, as `CsvDataSource` reads it."""
    source = CsvDataSource(uri, shuffle, rng, normalize, decimal=decimal)
    caches = (with_memory_cache, with_file_cache, cache_dir)
    callbacks = (epoch_begin_callbacks, epoch_end_callbacks)
    return data_iterator(source, batch_size, rng, use_thread, *caches, *callbacks, stop_exhausted)


def data_iterator_cache(
    uri: FilePath,
    batch_size: int,
    shuffle: bool = False,
    rng: Rng = None,
    use_thread: bool = True,
    normalize: bool = True,
    with_memory_cache: bool = True,
    epoch_begin_callbacks: Callbacks = (),
    epoch_end_callbacks: Callbacks = (),
    stop_exhausted: bool = False,
) -> DataIterator:
    """`data_iterator` over a folder that `with_file_cache` has written."""
    source = CacheDataSource(uri, shuffle, rng, normalize)
    caches = (with_memory_cache, False, None)
    callbacks = (epoch_begin_callbacks, epoch_end_callbacks)
    return data_iterator(source, batch_size, rng, use_thread, *caches, *callbacks, stop_exhausted)


def data_iterator_concat_datasets(
    data_source_list: Sequence[DataSource],
    batch_size: int,
    shuffle: bool = False,
    rng: Rng = None,
    use_thread: bool = True,
    with_memory_cache: bool = True,
    with_file_cache: bool = False,
    cache_dir: FilePath | None = None,
    epoch_begin_callbacks: Callbacks = (),
    epoch_end_callbacks: Callbacks = (),
    stop_exhausted: bool = False,
) -> DataIterator:
    """`data_iterator` over the samples of several sources."""
    source = ConcatDataSource(data_source_list, shuffle, rng)
    caches = (with_memory_cache, with_file_cache, cache_dir)
    callbacks = (epoch_begin_callbacks, epoch_end_callbacks)
    return data_iterator(source, batch_size, rng, use_thread, *caches, *callbacks, stop_exhausted)
