"""Passes the Sizes in a kernel's source as its parameter `const Words<SIZES> sizes`."""

from __future__ import annotations

import numpy as np

from nnlayers.cuda.kernel import by_value
from nnlayers.ir.sizes import lifted


def with_sizes_passed(source: str) -> tuple[str, np.ndarray]:
    """The source that reads them from there, and the argument for that parameter."""
    places: dict[int, int] = {}
    source, _ = lifted(source, lambda _, n: f"Index(sizes.at[{places.setdefault(n, len(places))}])")
    return f"constexpr int SIZES = {len(places)};\n{source}", by_value([n % 2**64 for n in places])
