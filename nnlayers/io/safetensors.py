"""Parameters in .safetensors files. The metadata keeps their order and `need_grad`."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.forks import scratch_folder
from nnlayers.io.files import File, is_path, reading
from nnlayers.io.names import check_parameter_names
from nnlayers.io.stored import StoredParameter, StoredParameters

_LISTING = "nnlayers.parameters"
# What a missing tensor, an unknown dtype or metadata of another form raises.
_ERRORS = (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError)


def write_parameters(
    path: Path,
    parameters: StoredParameters,
    other_tensors: Mapping[str, np.ndarray] | None = None,
    other_metadata: Mapping[str, str] | None = None,
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    check_parameter_names(parameters)
    if reserved := parameters.keys() & {"__metadata__", *(other_tensors or ())}:
        raise ValueError(f"safetensors needs the name {min(reserved)!r}: rename that parameter")
    tensors = {name: p.values for name, p in parameters.items()} | dict(other_tensors or {})
    listing = json.dumps({name: p.need_grad for name, p in parameters.items()})
    dense = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    try:
        save_file(dense, path, {_LISTING: listing, **(other_metadata or {})})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error


def has_header(file: File) -> bool:
    """Whether `file` starts as safetensors do: with a JSON object's length, and its brace."""
    with reading(file, "safetensors") as stream:
        start = stream.read(9)
        stream.seek(-len(start), os.SEEK_CUR)
    return start[4:] == b"\0\0\0\0{"  # The length has 8 bytes, and is far below 2**32.


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    """The library's reader. Whatever is amiss inside the block is reported as the file's fault."""
    from safetensors import SafetensorError, safe_open

    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(reading(file, "safetensors", SafetensorError, *_ERRORS))
        path: Any = file
        if not is_path(file):
            path = Path(stack.enter_context(scratch_folder()), "contents")
            with path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        # A mapped file would count a second time against the process's memory.
        yield stack.enter_context(safe_open(path, "numpy", backend="pread"))


def parameters_in(reader: Any) -> StoredParameters:
    """The listed parameters or, in another program's file, every tensor."""
    listing = (reader.metadata() or {}).get(_LISTING)
    flags = dict.fromkeys(reader.offset_keys()) if listing is None else json.loads(listing)
    return {name: StoredParameter(reader.get_tensor(name), flag) for name, flag in flags.items()}


def read_parameters(file: File) -> StoredParameters:
    with opened(file) as reader:
        return parameters_in(reader)


def read_other_metadata(file: File) -> dict[str, str]:
    with opened(file) as reader:
        return {key: text for key, text in (reader.metadata() or {}).items() if key != _LISTING}
