"""A replay of a recording gives what the work itself would, or else nothing."""

import math

import numpy as np
import pytest

from nnlayers.graph.recordings import Recordings
from nnlayers.ir import symbols
from nnlayers.ir.spans import length, sliced

#: Each takes two numbers. With it, whether one recording serves other numbers at all.
WORK = {
    "arithmetic": (lambda a, b: (a * b - 3, -(-a // 4), 1 / b, divmod(a, 5), 2**3 * a), True),
    "a branch": (lambda a, b: a + 1 if a % 2 else b, True),
    "min": (lambda a, b: [min(a, b), sorted((b, a, 20))], True),
    "least": (lambda a, b: {"n": symbols.least(a, b, 20)}, True),
    "bits": (lambda a, b: (1 << (a - 1).bit_length(), a ^ b, 1 | ~a, +b), True),
    "a set": (lambda a, b: (a in {16, 24}, {(30, 0): "found"}.get((b, 0))), False),
    "a zero": (lambda a, b: repr(math.copysign(1, (a - 30) * -0.5)), False),
    "a division by zero": (lambda a, b: b // (a - 16), True),
    "a slice": (lambda a, b: (r := sliced(a, slice(-b, 2, -3)), length(r), bool(r)), True),
    "range": (lambda a, b: sum(range(a)), False),
    "text": (lambda a, b: f"{a} {b!r}", False),
    "numpy": (lambda a, b: (np.arange(3) * a + np.ones(b).sum()).tolist(), False),
    "numpy's scalars": (lambda a, b: (np.float32(0.1) * a, np.int64(3) * b), False),
    "numpy's types": (lambda a, b: repr(np.multiply(np.uint8([30]), a) + b * np.int8(3)), False),
    "numpy's functions": (lambda a, b: repr(np.where([True], np.float32([1]), 1 / a)), False),
    "numpy on a list": (lambda a, b: np.stack([a, b]).tolist(), False),
    "math": (lambda a, b: (math.sqrt(a), math.gcd(a, b)), False),
    "repetition": (lambda a, b: (0,) * a, False),
    "a closure": (lambda a, b: Later(lambda: a), False),
}


class Later:
    def __init__(self, get):
        self.get = get

    def __eq__(self, other):
        return self.get() == other.get()


@pytest.mark.parametrize("name", WORK)
def test_a_replay_is_right_or_absent(name):
    (work, generalises), recordings, runs = WORK[name], Recordings([(23, 9)]), []

    def recorded(numbers):
        runs.append(numbers)
        return work(*numbers)

    replays = 0
    for numbers in [(a, b) for a in range(31, 11, -1) for b in (7, 12, 13, 30)]:
        before, found = len(runs), recordings.result(numbers, recorded)
        if found is not None:
            assert found == work(*numbers), numbers
            replays += len(runs) == before
    assert replays > 30 if generalises else len(runs) < 40


def test_numbers_that_were_equal_may_come_apart():
    recordings = Recordings([(3, 3, 8)])
    for numbers in (5, 5, 8), (6, 6, 8), (6, 7, 8), (6, 7, 9):
        assert repr(recordings.result(numbers, list)) == repr(list(numbers))


def test_a_symbol_that_outlives_its_recording_equals_nothing_and_cannot_be_used():
    kept = []
    Recordings([(3,)]).result((5,), kept.extend)
    assert kept != [5]
    assert 5 not in set(kept)
    with pytest.raises(symbols.StaleSymbolError, match="keep what `setup` works out on `self`"):
        kept[0] + 1
