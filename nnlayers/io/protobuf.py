"""Parameters and solver states in nnabla's .protobuf files, which hold float32 only."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.io.files import File, FileFormatError, name_of, reading, size_of
from nnlayers.io.names import check_parameter_names, check_text
from nnlayers.io.schema import messages
from nnlayers.io.stored import StoredParameter, StoredParameters, StoredState, StoredStates

_MAX_BYTES = 2**31 - 1
_FLOAT32 = np.dtype("<f4")


def parse(file: File, message: Any) -> Any:
    """Fill `message` from a binary file, and return it."""
    from google.protobuf.message import DecodeError

    with reading(file, "protobuf", DecodeError, UnicodeDecodeError) as stream:
        if size_of(stream) > _MAX_BYTES:
            raise FileFormatError(f"{name_of(file)} is past protobuf's limit of 2 GiB")
        message.ParseFromString(stream.read())
    return message


def _check_size(values: int) -> None:
    if values * _FLOAT32.itemsize > _MAX_BYTES:
        raise ValueError(f"{values:,} values are past protobuf's limit of 2 GiB: use .h5")


def _put_array(message: Any, values: np.ndarray) -> None:
    message.shape.SetInParent()
    message.shape.dim[:] = values.shape
    raw = messages().RawData(data=values.astype(_FLOAT32, copy=False).tobytes())
    del message.data[:]
    message.MergeFromString(raw.SerializeToString())


def _array(message: Any, what: str) -> np.ndarray:
    shape = tuple(message.shape.dim)
    if min(shape, default=0) < 0 or len(shape) > 32 or math.prod(shape) != len(message.data):
        raise FileFormatError(f"{what} has shape {shape} but {len(message.data)} values")
    raw = messages().RawData.FromString(message.SerializeToString()).data
    return np.frombuffer(raw, _FLOAT32, len(message.data)).reshape(shape)


def add_parameters(message: Any, parameters: StoredParameters) -> None:
    """Append to the `parameter` field of an NNablaProtoBuf."""
    for name, (values, need_grad) in parameters.items():
        _put_array(message.parameter.add(variable_name=name, need_grad=need_grad), values)


def parameters_in(message: Any, origin: str) -> StoredParameters:
    """The parameters of an NNablaProtoBuf. `origin` names it in errors."""
    return {
        p.variable_name: StoredParameter(_array(p, f"{origin}: {p.variable_name!r}"), p.need_grad)
        for p in message.parameter
    }


def write_parameters(path: Path, parameters: StoredParameters) -> None:
    check_parameter_names(parameters)
    _check_size(sum(parameter.values.size for parameter in parameters.values()))
    if not parameters:
        raise ValueError("there are no parameters to save, and an empty .protobuf cannot be read")
    with path.open("wb") as stream:
        for name, parameter in parameters.items():  # Joined messages read as one.
            message = messages().NNablaProtoBuf()
            add_parameters(message, {name: parameter})
            stream.write(message.SerializeToString())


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
            _put_array(state.state_parameter[name], values)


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
    _check_size(sum(values.size for s in states.values() for values in s.arrays.values()))
    optimizer = messages().Optimizer()
    add_states(optimizer, states)
    path.write_bytes(optimizer.SerializeToString(deterministic=True))


def read_states(file: File) -> StoredStates:
    optimizer = parse(file, messages().Optimizer())
    if not optimizer.HasField("solver"):
        raise FileFormatError(f"{name_of(file)} holds no solver's state: is it parameters?")
    return states_in(optimizer, name_of(file))
