"""Drawing curves, captions and tiles as arrays of pixels."""

from __future__ import annotations

import math

import numpy as np

# Five rows of three pixels, an octal digit each.
_GLYPHS = {
    "0": "75557", "1": "26227", "2": "71747", "3": "71717", "4": "55711", "5": "74717",
    "6": "74757", "7": "71111", "8": "75757", "9": "75717", ".": "00002", "-": "00700",
    "+": "02720", "e": "25743", ">": "42124", " ": "00000",
}  # fmt: skip
_HEIGHT, _WIDTH = 400, 640
_LEFT, _RIGHT, _TOP, _BOTTOM = 90, 600, 20, 365
_GRID, _INK, _LINE = 225, 60, (31, 119, 180)


def lettering(text: str) -> np.ndarray:
    """A mask of shape (5, 4 * len(text)) that spells out numbers."""
    if unknown := set(text) - _GLYPHS.keys():
        raise ValueError(f"a caption may hold only {''.join(_GLYPHS)!r}, got {min(unknown)!r}")
    rows = np.array([[int(row) for row in _GLYPHS[letter]] for letter in text or " "]).T
    mask: np.ndarray = (rows[:, :, None] & (4, 2, 1, 0)) > 0
    return mask.reshape(5, -1)


def tile_images(data: np.ndarray, padsize: int = 1, padval: float = 0) -> np.ndarray:
    """Images (N, C, H, W) on a square grid: (rows, columns, C), or without C if it is 1."""
    if data.ndim != 4:
        raise ValueError(f"tile_images: data must have shape (N, C, H, W), got {data.shape}")
    side = max(math.ceil(math.sqrt(len(data))), 1)
    padding = ((0, side * side - len(data)), (0, 0), (0, padsize), (0, padsize))
    padded = np.pad(data, padding, constant_values=padval)
    _, channels, height, width = padded.shape
    grid = padded.reshape(side, side, channels, height, width).transpose(0, 3, 1, 4, 2)
    tiles = grid.reshape(side * height, side * width, channels)
    return tiles[..., 0] if channels == 1 else tiles


def _ticks(values: np.ndarray) -> np.ndarray:
    """A few round numbers that enclose `values`."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    rough = max(high - low, 1e-4 * abs(high), 1e-4 * abs(low)) / 6 or 1.0
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * step


def draw_curve(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """An RGB chart of `y` against `x`. The line breaks at values that are not finite."""
    finite = np.abs(y) < 1e300
    x_ticks, y_ticks = _ticks(x), _ticks(y[finite])
    canvas = np.full((_HEIGHT, _WIDTH, 3), 255, np.uint8)

    def write(number: float, row: int, column: int, align: float) -> None:
        mask = lettering(f"{number:g}").repeat(2, 0).repeat(2, 1)
        column = min(max(column - int(align * mask.shape[1]), 0), _WIDTH - mask.shape[1])
        canvas[row : row + mask.shape[0], column : column + mask.shape[1]][mask] = _INK

    for tick, at in zip(x_ticks, np.linspace(_LEFT, _RIGHT, len(x_ticks), dtype=int), strict=True):
        canvas[_TOP : _BOTTOM + 1, at] = _GRID
        write(tick, _BOTTOM + 10, at, align=0.5)
    for tick, at in zip(y_ticks, np.linspace(_BOTTOM, _TOP, len(y_ticks), dtype=int), strict=True):
        canvas[at, _LEFT : _RIGHT + 1] = _GRID
        write(tick, at - 5, _LEFT - 8, align=1)

    columns = np.interp(x, x_ticks[[0, -1]], (_LEFT, _RIGHT))
    rows = np.interp(np.where(finite, y, np.nan), y_ticks[[0, -1]], (_BOTTOM, _TOP))
    points = np.column_stack([rows, columns])
    for i in np.flatnonzero(finite):
        end = points[i + 1] if i + 1 < len(x) and finite[i + 1] else points[i]
        line = np.linspace(points[i], end, int(np.abs(end - points[i]).max()) + 2).astype(int)
        for down, right in np.ndindex(2, 2):
            canvas[line[:, 0] + down, line[:, 1] + right] = _LINE
    return canvas
