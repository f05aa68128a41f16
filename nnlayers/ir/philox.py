"""Philox 4x32-10 (Salmon et al., 2011) in NumPy: the generator that every backend shares."""

from typing import Any

import numpy as np

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
_ROUNDS = 10
BLOCK_BITS = 128


def _halves(value: Any) -> tuple[Any, Any]:
    bits = np.asarray(value).astype(np.uint64)
    return bits & _LOW, bits >> _HALF


def philox(key: Any, draw: Any, index: Any, bits: Any) -> Any:
    """Number `index` of a stream of numbers of 16 or 32 `bits`, as an int64.

    The stream is the blocks whose counters are (0, `draw`), (1, `draw`) and so on, low bits first.
    """
    width = np.asarray(bits).astype(np.uint64)
    block, position = np.divmod(np.asarray(index).astype(np.uint64), BLOCK_BITS // width)
    k0, k1 = _halves(key)
    c0, c1, c2, c3 = *_halves(block), *_halves(draw)
    for _ in range(_ROUNDS):
        first, second = _MULTIPLIERS[0] * c0, _MULTIPLIERS[1] * c2
        c0, c1 = (second >> _HALF) ^ c1 ^ k0, second & _LOW
        c2, c3 = (first >> _HALF) ^ c3 ^ k1, first & _LOW
        k0, k1 = (k0 + _KEY_STEPS[0]) & _LOW, (k1 + _KEY_STEPS[1]) & _LOW
    word, shift = np.divmod(position * width, _HALF)
    chosen = np.choose(word.astype(np.intp), (c0, c1, c2, c3))
    return np.asarray(chosen >> shift & _LOW >> _HALF - width).astype(np.int64)
