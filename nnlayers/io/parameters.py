"""`save_parameters` and `load_parameters`, in the format that a file's extension names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnlayers.graph.ndarray import as_numeric
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.io import hdf5, protobuf, safetensors
from nnlayers.io.files import (
    File,
    FileFormatError,
    atomic_write,
    by_extension,
    is_path,
    name_of,
    rewind,
)
from nnlayers.io.names import check_parameter_names, path_of, scopes_of
from nnlayers.io.schema import messages
from nnlayers.io.stored import StoredParameter, StoredParameters
from nnlayers.parameter import get_parameter, get_parameters, set_parameter

__all__ = ["load_parameters", "save_parameters"]


class Format(NamedTuple):
    read: Callable[[File], StoredParameters]
    #: Gets a scratch path, so it need not be atomic itself.
    write: Callable[[Path, StoredParameters], None]


#: By extension, in lower case.
FORMATS: dict[str, Format] = {
    ".safetensors": Format(safetensors.read_parameters, safetensors.write_parameters),
    ".h5": Format(hdf5.read_parameters, hdf5.write_parameters),
    ".protobuf": Format(protobuf.read_parameters, protobuf.write_parameters),
}


def save_parameters(
    path: File, params: Mapping[str, Variable] | None = None, extension: str | None = None
) -> None:
    """Write `params`, or all parameters under the current scope. A failure keeps the old file.

    `extension` names the format where `path`, which may be an open binary file, does not.
    """
    write_parameters(path, snapshot(params), extension)


def load_parameters(
    path: File, proto: Any = None, needs_proto: bool = False, extension: str | None = ".nntxt"
) -> Any:
    """Fill the current scope's parameters, and create those it lacks. A failure changes none.

    `extension` names the format where `path`, which may be an open binary file, does not.
    With `proto` or `needs_proto`, the parameters are also returned in an NNablaProtoBuf.
    """
    if is_path(path) and extension == ".nntxt":  # The default must not hide an unknown extension.
        extension = None
    stored = read_parameters(path, extension)
    check_fit(stored, name_of(path))
    if proto is not None or needs_proto:
        proto = messages().NNablaProtoBuf() if proto is None else proto
        as_floats = {
            n: p._replace(values=p.values.astype("f4", copy=False)) for n, p in stored.items()
        }
        protobuf.add_parameters(proto, as_floats)
    restore(stored)
    return proto


def _format_of(file: File, extension: str | None) -> Format:
    """A binary format that `extension` names outranks a text format's suffix."""
    binary = {key: entry for key, entry in FORMATS.items() if key not in (".nntxt", ".prototxt")}
    named = "." + (extension or "").lower().removeprefix(".")
    return by_extension(binary if named in binary else FORMATS, file, extension)


def read_parameters(file: File, extension: str | None = None) -> StoredParameters:
    if safetensors.has_header(file):  # A checkpoint is safetensors under any name.
        return safetensors.read_parameters(file)
    return _format_of(file, extension).read(file)


def write_parameters(file: File, stored: StoredParameters, extension: str | None = None) -> None:
    write = _format_of(file, extension).write
    with atomic_write(file) as scratch:
        write(scratch, stored)
    rewind(file)


def snapshot(params: Mapping[str, Variable] | None = None) -> StoredParameters:
    """Read-only views of `params`, or of all parameters under the current scope."""
    params = get_parameters(grad_only=False) if params is None else params
    stored = {}
    for name, parameter in params.items():
        if not isinstance(parameter, Variable):
            raise TypeError(
                f"parameter {name!r} must be a Variable, got {type(parameter).__name__}"
            )
        stored[name] = StoredParameter(parameter.data.get_data("r"), parameter.need_grad)
    return stored


def check_fit(stored: StoredParameters, origin: str) -> None:
    """Raise whatever would stop `restore` halfway. `origin` names the file."""
    try:
        check_parameter_names(stored)
    except ValueError as error:
        raise FileFormatError(f"{origin}: {error}") from None
    existing = get_parameters(grad_only=False)
    for name, (values, _) in stored.items():
        path = path_of(name)
        if values.dtype.kind == "c":
            raise FileFormatError(f"{origin}: parameter {name!r} is complex")
        if path in existing and existing[path].shape != values.shape:
            raise ValueError(
                f"{origin}: parameter {name!r} has shape {values.shape} there, but "
                f"{existing[path].shape} here"
            )
    taken = {*existing, *map(path_of, stored)}
    if clashes := taken & scopes_of(taken):
        raise ValueError(f"{origin}: {min(clashes)!r} would be both a parameter and a scope")


def restore(stored: StoredParameters) -> None:
    """Move checked values into the current scope, emptying `stored` to free them early."""
    for name in list(stored):
        values, need_grad = stored.pop(name)
        parameter = get_parameter(path_of(name))
        if parameter is None:
            parameter = Variable.from_numpy_array(values, need_grad=is_float(values.dtype))
            set_parameter(name, parameter)
        else:
            assign(parameter, values)
        if need_grad is not None:
            parameter.need_grad = bool(need_grad)


def assign(variable: Variable, values: np.ndarray) -> None:
    """Adopt `values` with their dtype, unless that would narrow a floating-point Variable."""
    values = as_numeric(values)
    narrows = values.dtype.itemsize < variable.dtype.itemsize
    if narrows and is_float(values.dtype) and is_float(variable.dtype):
        variable.data.get_data("w")[...] = values
    else:
        variable.d = values
