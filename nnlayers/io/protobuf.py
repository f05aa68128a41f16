"""Parameters and solver states in nnabla's .protobuf files, which hold float32 only."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.io.files import File, FileFormatError, name_of, reading, size_of
from nnlayers.io.names import check_parameter_names, check_text
from nnlayers.io.schema import messages
from nnlayers.io.stored import StoredParameter, StoredParameters, StoredState, StoredStates

_MAX_BYTES = 2**31 - 1
_MAX_AXES = 32
_FLOAT32 = np.dtype("<f4")
# A Header on the wire is its field's tag, then the length in 8 bytes.
_TAG_BYTES, _HEADER_BYTES = 3, 11


def parse(file: File, message: Any) -> Any:
    """Fill `message` from a binary file, and return it."""
    from google.protobuf.message import DecodeError

    with reading(file, "protobuf", DecodeError, UnicodeDecodeError) as stream:
        if size_of(stream) > _MAX_BYTES:
            raise FileFormatError(f"{name_of(file)} is past protobuf's limit of 2 GiB")
        data = memoryview(stream.read())
        if data[:_TAG_BYTES] == _header(1)[:_TAG_BYTES]:  # nnabla's own files have none.
            length = messages().Header.FromString(data[:_HEADER_BYTES]).length
            if len(data := data[_HEADER_BYTES:]) < length:
                raise DecodeError(f"it lacks its last {length - len(data):,} bytes")
        message.ParseFromString(data)
    return message


def _header(length: int) -> bytes:
    return bytes(messages().Header(length=length).SerializeToString())


def _write_joined(path: Path, parts: Iterable[Any]) -> None:
    """Write a Header and NNablaProtoBufs, which read as one. Only one is in memory at a time."""
    with path.open("wb") as stream:
        stream.seek(_HEADER_BYTES)
        length = sum(stream.write(part.SerializeToString()) for part in parts)
        _check_size(_HEADER_BYTES + length)
        stream.seek(0)
        stream.write(_header(length))


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"{size:,} bytes are past protobuf's limit of 2 GiB: use .h5")


def _as_float32(values: np.ndarray, what: str) -> np.ndarray:
    """Reals may be rounded, but no integer may change, and no number become infinite."""
    if values.dtype == _FLOAT32:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(_FLOAT32)
        if values.dtype.kind in "iu":
            changed = narrow.astype(values.dtype) != values
        else:
            changed = np.isinf(narrow) != np.isinf(values)
    if changed.any():
        raise ValueError(
            f"{what} has the value {values[changed][0]}, which float32 cannot hold, and this "
            "format has no other type: use .h5, .nnp or .safetensors"
        )
    return narrow


def _put_array(message: Any, values: np.ndarray, what: str) -> None:
    if values.ndim > _MAX_AXES:
        raise ValueError(f"{what} has {values.ndim} axes, past the limit of {_MAX_AXES}")
    message.shape.SetInParent()
    message.shape.dim[:] = values.shape
    raw = messages().RawData(data=_as_float32(values, what).tobytes())
    del message.data[:]
    message.MergeFromString(raw.SerializeToString())


def _array(message: Any, what: str) -> np.ndarray:
    shape = tuple(message.shape.dim)
    if min(shape, default=0) < 0 or len(shape) > _MAX_AXES or math.prod(shape) != len(message.data):
        raise FileFormatError(f"{what} has shape {shape} but {len(message.data)} values")
    raw = messages().RawData.FromString(message.SerializeToString()).data
    return np.frombuffer(raw, _FLOAT32, len(message.data)).reshape(shape)


def add_parameters(message: Any, parameters: StoredParameters) -> Any:
    """Append to the `parameter` field of an NNablaProtoBuf, and return that."""
    for name, (values, need_grad) in parameters.items():
        parameter = message.parameter.add(variable_name=name, need_grad=need_grad)
        _put_array(parameter, values, f"parameter {name!r}")
    return message


def parameters_in(message: Any, origin: str) -> StoredParameters:
    """The parameters of an NNablaProtoBuf. `origin` names it in errors."""
    return {
        p.variable_name: StoredParameter(_array(p, f"{origin}: {p.variable_name!r}"), p.need_grad)
        for p in message.parameter
    }


def write_parameters(path: Path, parameters: StoredParameters, *others: Any) -> None:
    """`others` are NNablaProtoBufs with the rest of the file, such as networks."""
    check_parameter_names(parameters)
    _check_size(_FLOAT32.itemsize * sum(p.values.size for p in parameters.values()))
    if not parameters and not others:
        raise ValueError("there are no parameters to save, and an empty .protobuf cannot be read")
    each = (add_parameters(messages().NNablaProtoBuf(), {n: p}) for n, p in parameters.items())
    _write_joined(path, itertools.chain(others, each))


def read_parameters(file: File) -> StoredParameters:
    parameters = parameters_in(parse(file, messages().NNablaProtoBuf()), name_of(file))
    if not parameters:
        raise FileFormatError(f"{name_of(file)} holds no parameters: is it a solver's state?")
    return parameters


def add_states(optimizer: Any, states: StoredStates) -> None:
    """Fill the `solver.states` field of an Optimizer."""
    optimizer.solver.SetInParent()
    for key, (t, arrays) in states.items():
        check_text([key, *arrays])
        state = optimizer.solver.states[key]
        state.t = t
        for name, values in arrays.items():
            _put_array(state.state_parameter[name], values, f"state {name!r} of {key!r}")


def states_in(optimizer: Any, origin: str) -> StoredStates:
    """The states of an Optimizer. `origin` names it in errors."""
    return {
        key: StoredState(
            state.t,
            {n: _array(p, f"{origin}: {n!r} of {key!r}") for n, p in state.state_parameter.items()},
        )
        for key, state in optimizer.solver.states.items()
    }


def write_states(path: Path, states: StoredStates) -> None:
    _check_size(_FLOAT32.itemsize * sum(a.size for s in states.values() for a in s.arrays.values()))
    optimizer = messages().Optimizer()
    add_states(optimizer, states)
    _check_size(path.write_bytes(optimizer.SerializeToString(deterministic=True)))


def read_states(file: File) -> StoredStates:
    optimizer = parse(file, messages().Optimizer())
    if not optimizer.HasField("solver"):
        raise FileFormatError(f"{name_of(file)} holds no solver's state: is it parameters?")
    return states_in(optimizer, name_of(file))
