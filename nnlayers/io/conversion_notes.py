"""What a conversion cannot carry over, in words for its user."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.io.stored import StoredParameters

_MOST_NAMES = 5
_FLOAT32_ONLY = (".protobuf", ".nntxt", ".prototxt")


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(map(repr, names[:_MOST_NAMES])) + (f" and {more} more" if more > 0 else "")


def replaced(sources: Sequence[tuple[Path, StoredParameters]]) -> Iterator[str]:
    earlier: StoredParameters = {}
    for source, held in sources:
        if names := [
            name
            for name, (values, _) in held.items()
            if name in earlier and not np.array_equal(earlier[name].values, values, equal_nan=True)
        ]:
            yield f"{source} replaces an earlier input's other values of {_listed(names)}"
        earlier |= held


def rounded(arrays: Mapping[str, np.ndarray], kind: str) -> Iterator[str]:
    if kind in _FLOAT32_ONLY and (names := [n for n, a in arrays.items() if not _fits_float32(a)]):
        yield f"{kind} holds only float32, which rounds the values of {_listed(names)}"


def _fits_float32(values: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        back = values.astype(np.float32, copy=False).astype(values.dtype, copy=False)
    return np.array_equal(back, values, equal_nan=True)


def assumed_need_grad(stored: StoredParameters, kind: str) -> Iterator[str]:
    if names := [name for name, parameter in stored.items() if parameter.need_grad is None]:
        yield (
            f"{kind} must say need_grad, and the input does not for {_listed(names)}: all floats "
            "are marked to be trained, running statistics too"
        )


def unfilled(proto: Any, stored: StoredParameters) -> Iterator[str]:
    for network in proto.network:
        needed = (v.name for v in network.variable if v.type == "Parameter")
        if names := [name for name in needed if name not in stored]:
            yield f"the network {network.name!r} has no values for {_listed(names)}"
