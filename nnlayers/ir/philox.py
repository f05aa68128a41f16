"""Philox 4x32-10 (Salmon et al., 2011) in NumPy: the generator that every backend shares."""

from typing import Any

import numpy as np

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
_ROUNDS = 10


def _halves(value: Any) -> tuple[Any, Any]:
    bits = np.asarray(value).astype(np.uint64)
    return bits & _LOW, bits >> _HALF


def philox(key: Any, draw: Any, index: Any) -> Any:
    """The first 32-bit word of the block whose counter is (`index`, `draw`), as an int64."""
    k0, k1 = _halves(key)
    c0, c1, c2, c3 = *_halves(index), *_halves(draw)
    for _ in range(_ROUNDS):
        first, second = _MULTIPLIERS[0] * c0, _MULTIPLIERS[1] * c2
        c0, c1 = (second >> _HALF) ^ c1 ^ k0, second & _LOW
        c2, c3 = (first >> _HALF) ^ c3 ^ k1, first & _LOW
        k0, k1 = (k0 + _KEY_STEPS[0]) & _LOW, (k1 + _KEY_STEPS[1]) & _LOW
    return np.asarray(c0).astype(np.int64)
