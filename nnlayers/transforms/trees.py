"""Arguments and results that nest in tuples, lists and dicts, with an axis for each array."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any


def map_with_axes(change: Callable[[Any, int | None], Any], tree: Any, axes: Any, name: str) -> Any:
    """`tree` with `change(leaf, axis)` for each leaf. One axis, or None, serves a whole branch."""
    one = axes is None or (isinstance(axes, numbers.Integral) and not isinstance(axes, bool))
    if isinstance(tree, dict) and (one or (isinstance(axes, dict) and axes.keys() == tree.keys())):
        return {
            k: map_with_axes(change, x, axes if one else axes[k], name) for k, x in tree.items()
        }
    sequences = (tuple, list)
    if isinstance(tree, sequences) and (
        one or (isinstance(axes, sequences) and len(axes) == len(tree))
    ):
        items = [
            map_with_axes(change, x, axes if one else axes[i], name) for i, x in enumerate(tree)
        ]
        return getattr(type(tree), "_make", type(tree))(items)
    if not one:
        raise ValueError(
            f"vmap: {name} must be an integer, None, or have one entry for each item: "
            f"got {axes!r} for {tree!r}"
        )
    return None if tree is None else change(tree, axes)
