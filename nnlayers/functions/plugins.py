"""Functions that other packages add to F, through the entry point group `nnlayers.functions`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@functools.cache
def installed() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="nnlayers.functions")}


def find(name: str) -> Any:
    """F's `__getattr__`: a package is imported only when its function is used."""
    if name.startswith("_") or name not in installed():
        raise AttributeError(f"module 'nnlayers.functions' has no attribute {name!r}")
    return installed()[name].load()
