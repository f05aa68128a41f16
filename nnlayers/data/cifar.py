"""CIFAR-10, from a folder that holds its binary or its Python version."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.data.digits import Examples, Splits
from nnlayers.io.files import FileFormatError, FilePath

__all__ = ["cifar10"]

_IMAGE = (3, 32, 32)
_RECORD = 1 + 3 * 32 * 32
_CLASSES = 10


def cifar10(directory: FilePath) -> Splits:
    """`(train, test)`, each `(images, labels)`: uint8 arrays of shape (N, 3, 32, 32) and (N, 1).

    `directory`, or one folder in it, holds `data_batch_1` to `data_batch_5` and `test_batch`,
    with or without `.bin`. Reading the pickles of the Python version runs none of their code.
    """
    folder = Path(directory).expanduser()
    patterns = ("test_batch.bin", "test_batch", "*/test_batch.bin", "*/test_batch")
    test = next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)
    if test is None:
        problem = "has no test_batch or test_batch.bin" if folder.is_dir() else "is not a folder"
        raise FileNotFoundError(f"{folder} {problem}: name the unpacked CIFAR-10 archive")
    return Splits(
        _examples([test.with_stem(f"data_batch_{n}") for n in range(1, 6)]), _examples([test])
    )


def _examples(paths: list[Path]) -> Examples:
    records = np.concatenate([_records(path) for path in paths])
    return Examples(records[:, 1:].reshape(-1, *_IMAGE).copy(), records[:, :1].copy())


def _records(path: Path) -> np.ndarray:
    """A row for each image: its label, then its pixels."""
    values = np.fromfile(path, np.uint8) if path.suffix == ".bin" else _unpickled(path)
    if not values.size or values.size % _RECORD:
        raise FileFormatError(
            f"{path} has {values.size:,} bytes, which is not whole records of {_RECORD:,}"
        )
    records = values.reshape(-1, _RECORD)
    if (highest := records[:, 0].max()) >= _CLASSES:
        raise FileFormatError(f"{path} has the label {highest}, expected 0 to {_CLASSES - 1}")
    return records


class _Inert:
    """Stands in for whatever a pickle names. An array's state ends with its bytes."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.content = state[-1]


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return _Inert


def _unpickled(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            batch = _InertUnpickler(file, encoding="bytes").load()
            labels = np.array(batch[b"labels"], np.uint8)
            pixels = np.frombuffer(batch[b"data"].content, np.uint8)
            return np.column_stack([labels, pixels.reshape(len(labels), _RECORD - 1)])
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise FileFormatError(f"{path} is not a batch of CIFAR-10: {error!r}") from error
