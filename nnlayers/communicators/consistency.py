"""Checks that all ranks hold arrays that match, since a mismatch would hang or corrupt."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from nnlayers.communicators.group import ProcessGroup
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.spec import Shape, is_float

_MOST_DIFFERENCES = 5


def check_parameters(group: ProcessGroup, shapes: Mapping[str, Shape], what: str) -> list[str]:
    """The names in the first rank's order. If any rank's differ, every rank raises."""
    first, *others = group.gather(dict(shapes))
    for rank, theirs in zip(group.ranks[1:], others, strict=True):
        differences = [
            f"{name!r} {_state(first, name)} on rank {group.ranks[0]} "
            f"and {_state(theirs, name)} on rank {rank}"
            for name in first | theirs
            if first.get(name) != theirs.get(name)
        ]
        if differences:
            more = len(differences) - _MOST_DIFFERENCES
            raise ValueError(
                f"the ranks' {what} differ: {'; '.join(differences[:_MOST_DIFFERENCES])}"
                f"{f'; and {more} more' if more > 0 else ''}. Build the same network on every rank"
            )
    return list(first)


def _state(shapes: Mapping[str, Shape], name: str) -> str:
    return f"has shape {shapes[name]}" if name in shapes else "is missing"


def match_arrays(
    group: ProcessGroup,
    call: str,
    arrays: Sequence[NdArray],
    root: int | None = None,
    mean: bool = False,
) -> list[tuple[np.dtype, bool]]:
    """For each array, the type that it travels in, and whether any rank has touched it.

    The type is `root`'s if one is given, and otherwise one that holds every rank's values.
    """
    everyone = group.gather((call, [(a.shape, a.dtype, a.zeroing) for a in arrays]))
    for rank, (their_call, theirs) in zip(group.ranks, everyone, strict=True):
        if their_call != everyone[0][0]:
            raise ValueError(
                f"rank {group.ranks[0]} called {everyone[0][0]}, but rank {rank} {their_call}"
            )
        pairs = itertools.zip_longest(*([a[0] for a in side] for side in (everyone[0][1], theirs)))
        for position, (first, other) in enumerate(pairs):
            if first != other:
                raise ValueError(
                    f"{call}: array {position} has shape {first} on rank {group.ranks[0]}, "
                    f"but {other} on rank {rank}"
                )
    senders = everyone if root is None else [everyone[root]]
    matched = []
    for column in zip(*(theirs for _, theirs in senders), strict=True):
        dtype = common_type([dtype for _, dtype, _ in column])
        if root is None and not is_float(dtype):
            dtype = np.dtype(np.float64 if mean else np.int64)
        matched.append((dtype, not all(zeroing for _, _, zeroing in column)))
    return matched


def common_type(dtypes: Sequence[np.dtype]) -> np.dtype:
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.result_type(*(np.float32 if is_float(d) and d.itemsize < 4 else d for d in dtypes))
