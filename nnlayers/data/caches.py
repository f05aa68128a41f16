"""Sources that keep another's samples, in memory or in nnabla's cache folders."""

from __future__ import annotations

import csv
import math
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO

import numpy as np

from nnlayers.data.cursor import stacked
from nnlayers.data.sources import DataSource, IndexedDataSource, Rng, Sample, sample_at
from nnlayers.io.files import FileFormatError, FilePath, atomic_write, reading, size_of

__all__ = [
    "CacheDataSource",
    "DataSourceWithFileCache",
    "DataSourceWithFileCacheError",
    "DataSourceWithMemoryCache",
]

_MAX_MEMORY = 1 << 30
_SAMPLES_PER_FILE = 100
_INDEX, _INFO = "cache_index.csv", "cache_info.csv"


class DataSourceWithFileCacheError(ValueError):
    """A source's samples cannot be written to a cache."""


class DataSourceWithMemoryCache(IndexedDataSource):
    """Loads each sample of `data_source` once, and keeps it."""

    # As in nnabla, so that a script sees the same batches under both.
    _epochs_in_first_order = 2

    def __init__(self, data_source: DataSource, shuffle: bool = False, rng: Rng = None) -> None:
        super().__init__(data_source.size, data_source.variables, shuffle, rng)
        self._data_source = data_source
        self._samples: dict[int, Sample] = {}

    def _initial_order(self) -> np.ndarray:
        return np.arange(self._size)  # The source inside has done the shuffling.

    def _load(self, number: int) -> Sample:
        if number not in self._samples:
            self._samples[number] = tuple(map(np.array, sample_at(self._data_source, number)))
        return self._samples[number]

    def close(self) -> None:
        self._data_source.close()
        super().close()


def fits_in_memory(source: DataSource) -> bool:
    """Whether all samples take at most 1 GiB, to judge by the first."""
    first = sample_at(source, 0) if source.size else ()
    return sum(np.asarray(value).nbytes for value in first) * source.size <= _MAX_MEMORY


class CacheDataSource(IndexedDataSource):
    """Reads a cache folder. `normalize` scales 8-bit and 16-bit unsigned values to [0, 1]."""

    def __init__(
        self, cachedir: FilePath, shuffle: bool = False, rng: Rng = None, normalize: bool = False
    ) -> None:
        self._folder, self._normalize = Path(cachedir), normalize
        if not (self._folder / _INDEX).exists():
            raise FileNotFoundError(
                f"{cachedir} holds no finished cache, as it has no {_INDEX}: check the path, or "
                "write one with with_file_cache=True"
            )
        variables = [row[0] for row in _rows(self._folder / _INFO)]
        self._files, counts = [], []
        for name, *count in _rows(self._folder / _INDEX):
            if len(count) != 1 or not count[0].isdecimal():
                raise FileFormatError(f"{self._folder / _INDEX}: {name!r} lacks its sample count")
            self._files.append(self._folder / Path(name).name)
            counts.append(int(count[0]))
        self._starts = np.cumsum([0, *counts])
        self._loaded: tuple[int, list[np.ndarray]] = (-1, [])
        super().__init__(sum(counts), variables, shuffle, rng)

    def _fresh_order(self) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._size)
        # File by file, so that an epoch reads each once.
        spans = (
            (self._starts[i], self._starts[i + 1]) for i in self._rng.permutation(len(self._files))
        )
        return np.concatenate([start + self._rng.permutation(end - start) for start, end in spans])

    def _load(self, number: int) -> Sample:
        part = int(np.searchsorted(self._starts, number, side="right")) - 1
        if self._loaded[0] != part:
            self._loaded = (part, self._read(part))
        return tuple(column[number - self._starts[part]] for column in self._loaded[1])

    def _read(self, part: int) -> list[np.ndarray]:
        path, count = self._files[part], self._starts[part + 1] - self._starts[part]
        with reading(path, "NumPy", ValueError, EOFError) as file:
            columns = [read_npy(file) for _ in self._variables]
        if any(column.shape[:1] != (count,) for column in columns):
            raise FileFormatError(f"{path} does not hold the {count} samples that {_INDEX} lists")
        return [normalized(column) for column in columns] if self._normalize else columns


class DataSourceWithFileCache(CacheDataSource):
    """Writes `data_source`'s samples to `cache_dir`, or a temporary folder, and reads them."""

    def __init__(
        self,
        data_source: DataSource,
        cache_dir: FilePath | None = None,
        cache_file_name_prefix: str = "cache",
        shuffle: bool = False,
        rng: Rng = None,
    ) -> None:
        self._temporary = None
        if cache_dir is None:
            self._temporary = _TemporaryFolder()
            cache_dir = self._temporary.path
        _write_cache(data_source, Path(cache_dir), Path(cache_file_name_prefix).name)
        super().__init__(cache_dir, shuffle, rng)
        self._variables, self._close_source = data_source.variables, data_source.close

    def close(self) -> None:
        self._temporary = None  # The folder goes with its last user, which may be a slice.
        self._close_source()
        super().close()


class _TemporaryFolder:
    """Unlike tempfile's, it stays when a forked child drops it or exits."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="nnlayers-")
        weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: str, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)


def _write_cache(source: DataSource, folder: Path, prefix: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The index goes first and comes last, so a cache that has it is whole.
    with atomic_write(folder / _INDEX) as index:
        # Until every sample has loaded, the new files wait in the index's scratch folder.
        names = _write_files(source, index.parent, prefix)
        (folder / _INDEX).unlink(missing_ok=True)
        for name in names:
            index.with_name(name).replace(folder / name)


def _write_files(source: DataSource, folder: Path, prefix: str) -> list[str]:
    """Fill `folder` with a cache, and return the names of all files but its index."""
    index: list[tuple[str, int]] = []
    for start in range(0, source.size, _SAMPLES_PER_FILE):
        numbers = range(start, min(start + _SAMPLES_PER_FILE, source.size))
        columns = stacked([[np.array(v) for v in sample_at(source, i)] for i in numbers])
        if any(column.dtype.hasobject for column in columns):
            raise DataSourceWithFileCacheError("a file cache holds arrays, not Python objects")
        name = f"{prefix}_{numbers[0]:08d}_{numbers[-1]:08d}.npy"
        with (folder / name).open("wb") as file:
            for column in columns:
                np.save(file, column)
        index.append((name, len(numbers)))
    names = source.variables or [f"x{i}" for i in range(len(sample_at(source, 0)))]
    for name, rows in ((_INFO, [[variable] for variable in names]), (_INDEX, index)):
        with (folder / name).open("w", encoding="utf-8") as text:
            csv.writer(text, lineterminator="\n").writerows(rows)
    return [_INFO, *(name for name, _ in index)]


def _rows(path: Path) -> list[list[str]]:
    with reading(path, "CSV", UnicodeDecodeError, csv.Error) as file:
        return [row for row in csv.reader(file.read().decode("utf-8-sig").splitlines()) if row]


def read_npy(file: IO[bytes]) -> np.ndarray:
    """The next array in a .npy file, unless it declares more than the file holds."""
    start, npy = file.tell(), np.lib.format
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if math.prod(shape) * dtype.itemsize > size_of(file) - file.tell():
        raise ValueError(f"it is too short for its shape {shape}")
    file.seek(start)
    array: np.ndarray = npy.read_array(file, allow_pickle=False)
    return array


def normalized(values: np.ndarray) -> np.ndarray:
    if values.dtype not in (np.uint8, np.uint16):
        return values
    scaled: np.ndarray = values / np.float32(np.iinfo(values.dtype).max)
    return scaled
