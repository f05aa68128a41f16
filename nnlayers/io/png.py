"""Writing 8-bit PNG files, so that pictures need no imaging library."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from nnlayers.io.files import FilePath, atomic_write

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # By the number of channels: grey, RGB, RGBA.


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def write_png(path: FilePath, pixels: np.ndarray) -> None:
    """Write uint8 `pixels` of shape (H, W), or (H, W, C) with 1, 3 or 4 channels."""
    height, width, channels = np.atleast_3d(pixels).shape
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # A leading 0: no filter.
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(rows.tobytes()), b"IEND": b""}
    with atomic_write(path) as scratch:
        scratch.write_bytes(_SIGNATURE + b"".join(_chunk(*item) for item in chunks.items()))
