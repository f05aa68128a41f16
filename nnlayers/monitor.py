"""Monitors, which log a run to nnabla's text and image files, and optionally to TensorBoard."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.variable import Variable
from nnlayers.io.files import FileFormatError, FilePath, atomic_write
from nnlayers.io.pictures import add_captions, tile_images, write_curve, write_png
from nnlayers.log import logger

__all__ = [
    "Monitor",
    "MonitorImage",
    "MonitorImageTile",
    "MonitorSeries",
    "MonitorTimeElapsed",
    "plot_series",
    "plot_time_elapsed",
    "save_tiles",
    "tile_images",
]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SERIES, _TIMER = ".series.txt", ".timer.txt"
_COLUMNS = {_SERIES: ("index", "mean"), _TIMER: ("index", "seconds", "iterations", "total_seconds")}
_IMAGE = re.compile(r"\d{6,}(-\d{3,})?\.png")
#: The name of the monitor that writes to each path in this process.
_writers: dict[Path, str] = {}


class Monitor:
    """The folder into which other monitors write.

    Args:
        resume_at: the first index of this run. Earlier lines of its text files are kept. At 0,
            an earlier run's files are set aside, under names that end in .1, .2 and so on.
        tensorboard: also write series and images as TensorBoard events.
    """

    def __init__(
        self, save_path: FilePath, *, resume_at: int = 0, tensorboard: bool = False
    ) -> None:
        self._save_path, self._resume_at = os.fspath(save_path), resume_at
        Path(save_path).mkdir(parents=True, exist_ok=True)
        self._image_folders: set[Path] = set()
        self._events: Any = None
        if tensorboard:
            try:
                from tensorboardX import SummaryWriter
            except ImportError as error:
                raise ImportError(
                    "tensorboard=True needs tensorboardX: pip install 'nnlayers[tensorboard]'"
                ) from error
            folder = os.path.abspath(save_path)  # So that no name is taken for a cloud address.
            self._events = SummaryWriter(folder, purge_step=resume_at or None, flush_secs=5)
            weakref.finalize(self, self._events.close)

    @property
    def save_path(self) -> str:
        return self._save_path

    def close(self) -> None:
        """Write out the TensorBoard events that are still queued. Exiting does so too."""
        if self._events is not None:
            self._events.close()

    def _path(self, name: str, suffix: str = "") -> Path:
        """Where the monitor `name` writes: always directly inside the folder, and on its own."""
        stem = re.sub(r"[ /\\:\x00-\x1f]", "-", name)
        if not stem.strip("."):
            raise ValueError(f"a monitor's name needs more than dots, got {name!r}")
        stems = (f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))
        paths = (Path(self._save_path, each + suffix) for each in stems)
        return next(path for path in paths if _writers.setdefault(path.resolve(), name) == name)


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}.{n}") for n in itertools.count(1))
    return next(each for each in numbered if not each.exists())


def _set_aside_text(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another rank may have come first.
        if path.stat().st_size:
            path.rename(_unused(path))


def _set_aside_images(folder: Path) -> None:
    target = _unused(folder)
    for image in [path for path in folder.iterdir() if _IMAGE.fullmatch(path.name)]:
        target.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            image.rename(target / image.name)


class _Log:
    """A text file with a line for each interval, which starts with the index."""

    def __init__(self, name: str, suffix: str, monitor: Monitor | None) -> None:
        self.path = monitor._path(name, suffix) if monitor else None
        self.last = monitor._resume_at - 1 if monitor else -1
        self.kept: list[str] = []
        if self.path is not None:
            if self.last < 0:
                _set_aside_text(self.path)
            elif self.path.exists():
                # What follows the last newline is empty, or a line that a kill cut short.
                rows = _rows(self.path, _lines(self.path)[:-1], _COLUMNS[suffix])
                self.kept = [line for line, numbers in rows if numbers[0] <= self.last]
            with atomic_write(self.path) as scratch:
                scratch.write_text("".join(f"{line}\n" for line in self.kept))

    def is_due(self, index: int, interval: int) -> bool:
        return index - self.last >= interval

    def write(self, index: int, text: str) -> None:
        self.last = index
        if self.path is not None:
            with self.path.open("a") as file:
                file.write(f"{index} {text}\n")


def _lines(path: FilePath) -> list[str]:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")


def _rows(
    path: FilePath, lines: Sequence[str], columns: Sequence[str]
) -> Iterator[tuple[str, list[float]]]:
    """Each line that is not blank, with its numbers."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            numbers = [float(cell) for cell, _ in zip(line.split(), columns, strict=True)]
        except ValueError:
            raise FileFormatError(
                f"{path}, line {number}: expected `{' '.join(columns)}`, got {line[:80]!r}"
            ) from None
        yield line, numbers


def _table(path: FilePath, suffix: str) -> np.ndarray:
    columns = _COLUMNS[suffix]
    rows = [numbers for _, numbers in _rows(path, _lines(path), columns)]
    return np.reshape(rows, (-1, len(columns)))


def _values(value: Any) -> np.ndarray:
    """As float64, unless they are bytes."""
    array = value.data if isinstance(value, Variable) else value
    array = np.asarray(array.get_data("r") if isinstance(array, NdArray) else array)
    return array if array.dtype == np.uint8 else array.astype(np.float64)


class MonitorSeries:
    """Writes `index mean` to NAME.series.txt, for the values of each `interval` indices."""

    def __init__(
        self, name: str, monitor: Monitor | None = None, interval: int = 1, verbose: bool = True
    ) -> None:
        self.name, self.interval, self.verbose = name, interval, verbose
        self._monitor = monitor
        self._log = _Log(name, _SERIES, monitor)
        self._means: list[float] = []

    def add(self, index: int, value: Any) -> None:
        """Note a number, or the mean of an array or Variable."""
        self._means.append(float(_values(value).mean()))
        if not self._log.is_due(index, self.interval):
            return
        mean, self._means = sum(self._means) / len(self._means), []
        self._log.write(index, f"{mean:g}")
        if self._monitor and self._monitor._events:
            self._monitor._events.add_scalar(self.name, mean, index)
        if self.verbose:
            logger.info("iter=%s {%s}=%s", index, self.name, mean)

    def plot(self) -> Path:
        """Draw the curve so far into NAME.series.png, and return that path."""
        if self._log.path is None:
            raise ValueError(f"plot: the series {self.name!r} has no Monitor to write into")
        indices, means = _table(self._log.path, _SERIES).T
        write_curve(picture := self._log.path.with_suffix(".png"), indices, means, self.name)
        return picture


class MonitorTimeElapsed:
    """Writes `index seconds iterations total_seconds` to NAME.timer.txt."""

    def __init__(
        self, name: str, monitor: Monitor | None = None, interval: int = 100, verbose: bool = True
    ) -> None:
        self.name, self.interval, self.verbose = name, interval, verbose
        self._log = _Log(name, _TIMER, monitor)
        self._lap = time.perf_counter()
        self._total = float(self._log.kept[-1].split()[3]) if self._log.kept else 0.0

    def add(self, index: int) -> None:
        """Note that iteration `index` is done."""
        if not self._log.is_due(index, self.interval):
            return
        now = time.perf_counter()
        seconds, count = now - self._lap, index - self._log.last
        self._lap, self._total = now, self._total + seconds
        self._log.write(index, f"{seconds} {count} {self._total}")
        if self.verbose:
            form = "iter=%s {%s}=%s[sec/%siter] %s[sec]"
            logger.info(form, index, self.name, seconds, count, self._total)


def _stretched(x: np.ndarray) -> np.ndarray:
    finite = x[np.isfinite(x)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    stretched: np.ndarray = (x - low) / ((high - low) or 1)
    return stretched


def _pixels(images: np.ndarray) -> np.ndarray:
    """Images (N, C, H, W), of bytes or in [0, 1], as bytes. Two channels get a full third."""
    if images.ndim != 4 or not 1 <= images.shape[1] <= 4:
        raise ValueError(f"images must be (N, C, H, W) with 1 to 4 channels, got {images.shape}")
    if images.dtype != np.uint8:
        images = (np.nan_to_num(images).clip(0, 1) * 255).astype(np.uint8)
    if images.shape[1] == 2:
        images = np.concatenate([images, np.full_like(images[:, :1], 255)], axis=1)
    return images


def save_tiles(path: FilePath, images: Any, captions: Sequence[str] | None = None) -> None:
    """Write images (N, C, H, W) as one PNG, stretched to the full range of brightness.

    Each caption goes under its image.
    """
    pixels = _pixels(_stretched(_values(images)))
    if captions is not None:
        if len(captions) != len(pixels):
            raise ValueError(f"save_tiles: {len(captions)} captions for {len(pixels)} images")
        pixels = add_captions(pixels, captions)
    write_png(path, tile_images(pixels, padval=64))


class MonitorImage:
    """Writes the first images of a batch to NAME/000003-000.png, and so on.

    Args:
        interval: write at index 0, and at the last index of every `interval`.
        normalize_method: maps them to bytes or [0, 1]; by default their range is stretched to that.
    """

    def __init__(
        self,
        name: str,
        monitor: Monitor,
        interval: int = 1000,
        verbose: bool = True,
        num_images: int = 16,
        normalize_method: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.name, self.interval, self.verbose = name, interval, verbose
        self.num_images = num_images
        self.normalize_method = normalize_method or self.default_normalize_method
        folder = monitor._path(name)
        self.save_dir, self._monitor = os.fspath(folder), monitor
        folder.mkdir(parents=True, exist_ok=True)
        if not monitor._resume_at and folder not in monitor._image_folders:
            _set_aside_images(folder)
        monitor._image_folders.add(folder)

    def default_normalize_method(self, x: np.ndarray) -> np.ndarray:
        """Map the smallest value to 0 and the largest to 1."""
        return _stretched(x)

    def add(self, index: int, var: Any) -> None:
        """Note an array or Variable of shape (N, C, H, W) or (C, H, W)."""
        if index and (index + 1) % self.interval:
            return
        images = _values(var)
        images = images[None] if images.ndim == 3 else images
        pixels = _pixels(np.asarray(self.normalize_method(images[: self.num_images].copy())))
        self._write(index, pixels)
        if self._monitor._events:
            tiles = np.atleast_3d(tile_images(pixels))
            self._monitor._events.add_image(self.name, tiles, index, dataformats="HWC")

    def _write(self, index: int, pixels: np.ndarray) -> None:
        stem = os.path.join(self.save_dir, f"{index:06d}")
        for number, image in enumerate(pixels):
            write_png(f"{stem}-{number:03d}.png", image.transpose(1, 2, 0))
        if self.verbose:
            logger.info("iter=%s {%s} are written to %s-*.png.", index, self.name, stem)


class MonitorImageTile(MonitorImage):
    """As MonitorImage, but with the images on a grid in NAME/000003.png."""

    def _write(self, index: int, pixels: np.ndarray) -> None:
        path = os.path.join(self.save_dir, f"{index:06d}.png")
        write_png(path, tile_images(pixels))
        if self.verbose:
            logger.info("iter=%s {%s} is written to %s.", index, self.name, path)


def _plot(x: np.ndarray, y: np.ndarray, plot_kwargs: dict[str, Any] | None) -> None:
    from matplotlib import pyplot

    pyplot.plot(x, y, **(plot_kwargs or {}))


def plot_series(filename: FilePath, plot_kwargs: dict[str, Any] | None = None) -> None:
    """Add a .series.txt file to matplotlib's current axes."""
    table = _table(filename, _SERIES)
    _plot(table[:, 0], table[:, 1], plot_kwargs)


def plot_time_elapsed(
    filename: FilePath,
    elapsed: bool = False,
    unit: str = "s",
    plot_kwargs: dict[str, Any] | None = None,
) -> None:
    """Add a .timer.txt file to matplotlib's current axes: each interval's time, or the total."""
    if unit not in _SECONDS:
        raise ValueError(f"unit must be one of {', '.join(_SECONDS)}, got {unit!r}")
    table = _table(filename, _TIMER)
    _plot(table[:, 0], table[:, 3 if elapsed else 1] / _SECONDS[unit], plot_kwargs)
