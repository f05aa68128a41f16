"""`nnabla.utils.data_source_loader`: files that are downloaded once and kept."""

from __future__ import annotations

import os
import sys
from pathlib import Path, PureWindowsPath
from typing import IO
from urllib.parse import urlsplit

import numpy as np

from nnlayers.compat import images
from nnlayers.data.caches import read_npy
from nnlayers.data.download import fetch
from nnlayers.io.files import File, reading

__all__ = ["download", "get_data_home", "load_image", "load_npy"]


def get_data_home() -> str:
    """The folder `~/nnabla_data`, which is made if it is missing."""
    folder = Path.home() / "nnabla_data"
    folder.mkdir(exist_ok=True)
    return str(folder)


def download(
    url: str,
    output_file: str | os.PathLike[str] | None = None,
    open_file: bool = True,
    allow_overwrite: bool = False,
) -> IO[bytes] | None:
    """Fetch `url` unless it is there already, and with `open_file` return it open for reading.

    It goes to `output_file`, or under its own name to `get_data_home()`. A failure leaves nothing.
    """
    if output_file is None:
        name = PureWindowsPath(urlsplit(url).path).name  # Splits at either kind of slash.
        if name in ("", ".."):
            raise ValueError(f"download: {url} ends in no file name: pass output_file")
        output_file = Path(get_data_home(), name)
    target = Path(output_file)
    if allow_overwrite or not target.exists():
        fetch(url, target, sys.maxsize, check=lambda path: None)
    return target.open("rb") if open_file else None


def load_image(
    file: File, shape: tuple[int, int, int] | None = None, normalize: bool = False
) -> np.ndarray:
    """An image as (channels, height, width), at `shape` if given. `normalize` scales to [0, 1]."""
    if shape is None:
        image = images.imread(file)
    else:
        channels, height, width = shape
        wanted = -1 if channels == 1 else channels
        image = images.imread(file, channels == 1, (width, height), num_channels=wanted)
    image = np.atleast_3d(image).transpose(2, 0, 1)
    return image.astype(np.float32) / np.iinfo(image.dtype).max if normalize else image


def load_npy(path: File, shape: object = None, normalize: bool = False) -> np.ndarray:
    """The array in a .npy file. As in nnabla, `shape` and `normalize` change nothing."""
    with reading(path, "NumPy", ValueError, EOFError) as file:
        return read_npy(file)
