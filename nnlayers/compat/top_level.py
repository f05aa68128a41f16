"""Names of the `nnabla` package that nnlayers itself has no use for."""

from __future__ import annotations

import nnlayers
from nnlayers.compat.backward_functions import grad

__all__ = [
    "add_available_context",
    "array_classes",
    "available_contexts",
    "grad",
    "prefer_cached_array",
    "reset_array_preference",
]

#: The release whose API this is. Scripts compare it; `nnlayers.__version__` is our own.
__version__ = "1.39.0"
available_contexts = nnlayers.ext_utils.list_extensions()


def add_available_context(ctx: str) -> None:
    if ctx not in available_contexts:
        available_contexts.append(ctx)


def array_classes() -> list[str]:
    """The values that scripts give as `Context.array_class`, which nnlayers ignores."""
    return ["CpuCachedArray", "CpuArray"]


def prefer_cached_array(prefer: bool) -> None:
    """Changes nothing: each plan lays out its own memory."""


def reset_array_preference() -> None:
    """Changes nothing, as `prefer_cached_array`."""
