"""MNIST: the sample in this package, a folder of IDX files, or a download."""

from __future__ import annotations

import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnlayers.data.download import fetch
from nnlayers.data.idx import read_idx
from nnlayers.io.files import FileFormatError, FilePath

__all__ = ["MNIST_MIRROR", "mnist"]

MNIST_MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_SAMPLE = Path(__file__).with_name("mnist_sample")
_MAX_DOWNLOAD = 64 << 20
#: SHA-256 of each file's values, since mirrors pack the same files differently.
_CHECKSUMS = {
    "train-images-idx3-ubyte": "741c988805d008ac6e4c904b69001ba184c24b2c540a4ef403f4c71b676cf757",
    "train-labels-idx1-ubyte": "1feba77c54802fa5339a11837ea4b2866434b83314ec45192930f1df69120c13",
    "t10k-images-idx3-ubyte": "6d87418db22cc8025d05968bec9bd5c3932904b23485740db143a061a2c9d161",
    "t10k-labels-idx1-ubyte": "ddeff807876a9661a1110d45c266c86239a3a1b7d37da0c3716a7a683c852ff5",
}


class Examples(NamedTuple):
    images: np.ndarray  # (N, 1, H, W)
    labels: np.ndarray  # (N, 1)


class Splits(NamedTuple):
    train: Examples
    test: Examples


def mnist(
    directory: FilePath | None = None, *, download: bool = False, mirror: str = MNIST_MIRROR
) -> Splits:
    """`(train, test)`, each `(images, labels)`: uint8 arrays of shape (N, 1, 28, 28) and (N, 1).

    With no arguments it is the packaged sample: 8,000 training and 1,000 test images.

    Args:
        directory: holds the four IDX files of MNIST, or of a set in its form.
        download: fetch missing files into `directory`, by default the user's cache folder.
        mirror: the address of the folder that has the .gz files.
    """
    if directory is None and download:
        from platformdirs import user_cache_path

        directory = user_cache_path("nnlayers") / "mnist"
    folder = _SAMPLE if directory is None else Path(directory).expanduser()
    paths = {
        name: _find(folder, name) or _obtain(folder, name, download, mirror) for name in _CHECKSUMS
    }
    train_images, train_labels, test_images, test_labels = paths.values()
    return Splits(_examples(train_images, train_labels), _examples(test_images, test_labels))


def _spelling(name: str) -> str:
    """What stays the same in "t10k-images.idx3-ubyte" and "TEST_images_idx3_ubyte.gz"."""
    return re.sub(r"\.gz$|idx\d|ubyte|[-_. ]", "", name.lower()).replace("test", "t10k")


def _find(folder: Path, name: str) -> Path | None:
    # Unpacking tools and torchvision put the files one or two folders down.
    for pattern in ("*", "*/*", "*/*/*"):
        found = (path for path in folder.glob(pattern) if _spelling(path.name) == _spelling(name))
        if files := sorted(path for path in found if path.is_file()):
            if other := next((path for path in files if path.parent != files[0].parent), None):
                raise ValueError(f"both {files[0].parent} and {other.parent} hold {name}: pick one")
            return files[0]
    return None


def _obtain(folder: Path, name: str, download: bool, mirror: str) -> Path:
    if not download:
        problem = f"has no {name}, packed or not" if folder.is_dir() else "is not a folder"
        raise FileNotFoundError(f"{folder} {problem}: check the path, or ask for a download")
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{name}.gz"
    check = functools.partial(_verify, _CHECKSUMS[name])
    fetch(f"{mirror.rstrip('/')}/{target.name}", target, _MAX_DOWNLOAD, check)
    return target


def _verify(expected: str, path: Path) -> None:
    found = hashlib.sha256(read_idx(path).data).hexdigest()
    if found != expected:
        raise FileFormatError(f"its checksum is {found}, expected {expected}")


def _examples(images_path: Path, labels_path: Path) -> Examples:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.ndim != 3:
        raise FileFormatError(f"{images_path} has shape {images.shape}, expected (N, H, W)")
    if labels.shape != images.shape[:1]:
        raise FileFormatError(
            f"{labels_path} has shape {labels.shape}, but {images_path.name} has "
            f"{len(images)} images"
        )
    return Examples(images[:, None], labels[:, None])
