"""Parameters and solver states in nnabla's .h5 files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.io.files import (
    File,
    FileFormatError,
    check_declared_size,
    name_of,
    reading,
    size_of,
)
from nnlayers.io.names import check_parameter_names, check_text, path_of, scopes_of
from nnlayers.io.stored import StoredParameter, StoredParameters, StoredState, StoredStates

# h5py reports a damaged file with any of these.
_ERRORS = (OSError, RuntimeError, KeyError, TypeError, ValueError, OverflowError)


def check_names(names: Iterable[str]) -> None:
    """Raise unless HDF5 gives each of `names` back as it is."""
    for name in names:
        if "\0" in name or {"", "."} & set(name.split("/")):
            raise ValueError(
                f".h5 cannot hold the name {name!r}: it must have no NUL, and no part between "
                "slashes may be empty or a single dot"
            )


@contextlib.contextmanager
def _created(path: Path) -> Iterator[Any]:
    import h5py

    # Through a Python file, since HDF5's own driver crashes the process after a failed write.
    with path.open("w+b") as stream, h5py.File(stream, "w") as root:
        yield root


def _add(group: Any, name: str, values: np.ndarray, **attributes: Any) -> None:
    portable = values if values.dtype.kind in "biuf" else values.astype(np.float32)  # bfloat16
    group.create_dataset(name, data=portable).attrs.update(attributes)


@contextlib.contextmanager
def _datasets(file: File, packed_size: int | None = None) -> Iterator[dict[str, Any]]:
    """Every dataset by its path, once all are known to be safe to read."""
    import h5py

    found: dict[str, Any] = {}

    def collect(path: str | bytes, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if isinstance(path, bytes):  # h5py's answer to a name that it cannot decode
            raise FileFormatError(f"{name_of(file)}: the name {path!r} is not UTF-8 text")
        if item.external or item.is_virtual:
            raise FileFormatError(f"{name_of(file)}: {path!r} is stored in another file")
        if item.dtype.kind not in "biuf" or item.shape is None:
            raise FileFormatError(f"{name_of(file)}: {path!r} is no array of real numbers")
        found[path] = item

    with reading(file, "HDF5", *_ERRORS) as stream, h5py.File(stream, "r") as root:
        root.visititems(collect)
        declared = sum(dataset.nbytes for dataset in found.values())
        check_declared_size(name_of(file), declared, packed_size or size_of(stream))
        yield found


def write_parameters(path: Path, parameters: StoredParameters) -> None:
    check_parameter_names(parameters)
    check_names(map(path_of, parameters))
    with _created(path) as root:
        for index, (name, (values, need_grad)) in enumerate(parameters.items()):
            _add(root, path_of(name), values, index=index, need_grad=bool(need_grad))


def read_parameters(file: File, packed_size: int | None = None) -> StoredParameters:
    """`packed_size` is that of the archive which `file` came from, and then sets the limit."""
    parameters = {}
    with _datasets(file, packed_size) as datasets:
        for name in sorted(datasets, key=lambda n: int(datasets[n].attrs.get("index", 0))):
            dataset = datasets[name]
            if "need_grad" not in dataset.attrs:
                raise FileFormatError(
                    f"{name_of(file)} is no parameter file, since {name!r} has no need_grad "
                    "attribute: is it a solver's state?"
                )
            parameters[name] = StoredParameter(dataset[...], bool(dataset.attrs["need_grad"]))
    return parameters


def other_attributes(file: File) -> list[str]:
    """The names of the attributes that are no part of a parameter file."""
    import h5py

    with reading(file, "HDF5", *_ERRORS) as stream, h5py.File(stream, "r") as root:
        found = set(root.attrs)
        root.visititems(lambda _, item: found.update(item.attrs))
    return sorted(map(str, found - {"index", "need_grad"}))


def _check_state_names(states: StoredStates) -> None:
    """Each parameter is a group, which holds its states and its step count `t`."""
    check_text(name for key, state in states.items() for name in (key, *state.arrays))
    for key, state in states.items():
        if odd := [name for name in state.arrays if name == "t" or "/" in name]:
            raise ValueError(f".h5 cannot hold a state named {odd[0]!r}, which {key!r} has")
    paths = {f"{key}/{name}" for key, state in states.items() for name in ("t", *state.arrays)}
    check_names([*states, *paths])
    if clashes := paths & scopes_of(paths):
        raise ValueError(f".h5 cannot hold {min(clashes)!r} as both a state and a parameter")


def write_states(path: Path, states: StoredStates) -> None:
    _check_state_names(states)
    with _created(path) as root:
        for index, (key, (t, arrays)) in enumerate(states.items()):
            group = root.require_group(key)
            group.attrs["index"] = index
            _add(group, "t", np.array(t, np.int64))
            for position, (name, values) in enumerate(arrays.items()):
                _add(group, name, values, index=position)


def read_states(file: File) -> StoredStates:
    groups: dict[str, dict[str, np.ndarray]] = {}
    with _datasets(file) as datasets:
        for path, dataset in datasets.items():
            key, _, name = path.rpartition("/")
            if f"{key}/t" not in datasets:
                raise FileFormatError(
                    f"{name_of(file)} is no solver's state, since {key!r} has no step count t: "
                    "is it parameters?"
                )
            groups.setdefault(key, {})[name] = dataset[...]
        return {key: StoredState(int(group.pop("t")), group) for key, group in groups.items()}
