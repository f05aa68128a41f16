import itertools
import random

import numpy as np
import pytest

from nnlayers.ir import scalar as s
from nnlayers.ir.evaluate import Evaluator
from nnlayers.ir.expression import Kind, argument, constant
from nnlayers.ir.intervals import Interval, intervals

T, S = argument(0, Kind.INT), argument(1, Kind.INT)
NUMBERS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: abs(a) + -b,
    lambda a, b: T // 4 * a + S % 3 + b,
    lambda a, b: s.floor(a / 2.5) * -0.5 + b,
    lambda a, b: s.maximum(a, b) - s.minimum(a, 2),
    lambda a, b: s.where(a < b, a, 3) + (a == b),
]
TESTS = [
    lambda a, b: a <= b,
    lambda a, b: (a < b) | (a == 2),
    lambda a, b: ~(a > b) & (a != b),
]


def bounds(e, *ranges):
    leaves = {x: Interval(*map(constant, ends)) for x, ends in zip((T, S), ranges, strict=True)}
    return [end.payload for end in intervals([e], leaves)[e]]


def test_bounds_hold_every_value():
    rng = random.Random(0)

    def tree(depth):
        return (
            rng.choice(NUMBERS)(tree(depth - 1), tree(depth - 1)) if depth else rng.choice([T, S])
        )

    for _ in range(60):
        number = tree(2)
        ranges = [sorted(rng.randint(-9, 9) for _ in range(2)) for _ in range(2)]
        points = np.array([*itertools.product(*(range(low, high + 1) for low, high in ranges))]).T
        for e in (number, rng.choice(TESTS)(number, tree(1))):
            (values,), (low, high) = Evaluator([e], np.dtype(float))(points), bounds(e, *ranges)
            assert low <= np.min(values) and np.max(values) <= high


@pytest.mark.parametrize(
    ("keys", "expected"),
    [((0, 7), [False, False]), ((8, 15), [False, True]), ((16, 31), [True, True]),
     ((32, 39), [False, True]), ((40, 47), [False, False])],
)  # fmt: skip
def test_a_window_is_bounded_exactly(keys, expected):
    assert bounds((S <= T) & (abs(T - S) < 24), (32, 39), keys) == expected
