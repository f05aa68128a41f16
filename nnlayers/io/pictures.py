"""Tiles, captions and charts, as PNG files.

Pillow and matplotlib are slow to import, so each function loads the one that it needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnlayers.io.files import FilePath, atomic_write

# matplotlib's axes overflow near the end of float64's range.
_LARGEST_DRAWN = 1e300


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


def add_captions(images: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """Bytes (N, C, H, W), grown to hold a white caption under each image."""
    from PIL import Image, ImageDraw, ImageFont

    font, ruler = ImageFont.load_default(), ImageDraw.Draw(Image.new("L", (1, 1)))
    boxes = [ruler.textbbox((0, 0), caption, font) for caption in captions]
    count, channels, height, width = images.shape
    full_width = max([width, *(math.ceil(right) for _, _, right, _ in boxes)])
    strip_height = max([0, *(math.ceil(bottom) for *_, bottom in boxes)]) + 2
    grown = np.zeros((count, channels, height + strip_height, full_width), np.uint8)
    left = (full_width - width) // 2
    grown[:, :, :height, left : left + width] = images
    for tile, caption, (_, _, right, _) in zip(grown, captions, boxes, strict=True):
        strip = Image.new("L", (full_width, strip_height))
        ImageDraw.Draw(strip).text(((full_width - right) // 2, 0), caption, 255, font)
        tile[:, height:] = np.asarray(strip)
    return grown


def write_png(path: FilePath, pixels: np.ndarray) -> None:
    """Write bytes of shape (H, W), or (H, W, C) with 1, 3 or 4 channels."""
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    with atomic_write(path) as scratch:
        image.save(scratch, "PNG")


def write_curve(path: FilePath, x: np.ndarray, y: np.ndarray, name: str) -> None:
    """Write a chart of `y` against the iterations `x`. Values that are not finite leave a gap."""
    from matplotlib.figure import Figure  # Unlike pyplot, it leaves the user's figures alone.

    figure = Figure(figsize=(6.4, 4), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.plot(x, np.where(np.abs(y) < _LARGEST_DRAWN, y, np.nan), marker=".", markersize=3)
    axes.set_xlabel("iteration")
    axes.set_ylabel(name, parse_math=False, usetex=False)
    axes.grid(alpha=0.3)
    with atomic_write(path) as scratch:
        figure.savefig(scratch, format="png")
