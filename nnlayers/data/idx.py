"""The IDX format of MNIST and its look-alikes."""

from __future__ import annotations

import gzip
import math
import zlib
from typing import IO

import numpy as np

from nnlayers.io.files import FileFormatError, FilePath, name_of, reading

__all__ = ["read_idx"]

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_BYTES = 2 << 30
_MAX_AXES = 32
_CHUNK = 1 << 20


def read_idx(path: FilePath) -> np.ndarray:
    """The array in an IDX file, packed with gzip or not. It may hold up to 2 GiB."""
    with reading(path, "gzip", EOFError, zlib.error, gzip.BadGzipFile) as file:
        packed = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        return _parse(gzip.GzipFile(fileobj=file) if packed else file, name_of(path))


def _parse(stream: IO[bytes] | gzip.GzipFile, name: str) -> np.ndarray:
    def read(count: int, part: str) -> bytearray:
        # In chunks, so that memory follows what the file holds and not what it declares.
        found = bytearray()
        while chunk := stream.read(min(count - len(found), _CHUNK)):
            found += chunk
        if len(found) < count:
            raise FileFormatError(
                f"{name} is cut off: {len(found):,} of the {count:,} bytes of its {part} are there"
            )
        return found

    magic = read(4, "header")
    if any(magic[:2]) or magic[2] not in _DTYPES or not 0 < magic[3] <= _MAX_AXES:
        raise FileFormatError(f"{name} is not an IDX file: it starts with {bytes(magic)!r}")
    dtype = np.dtype(_DTYPES[magic[2]])
    shape = tuple(np.frombuffer(read(4 * magic[3], "shape"), ">u4").tolist())
    if math.prod(size or 1 for size in shape) * dtype.itemsize > _MAX_BYTES:
        raise FileFormatError(f"{name} declares the shape {shape}, past the limit of 2 GiB")
    values = np.frombuffer(read(math.prod(shape) * dtype.itemsize, "values"), dtype)
    if stream.read(1):
        raise FileFormatError(f"{name} holds more values than its shape {shape} declares")
    return values.reshape(shape).astype(dtype.newbyteorder("="), copy=False)
