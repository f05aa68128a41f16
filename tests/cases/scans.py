import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

WITH_ZEROS = np.float32([[2, 0, 3, 0, 5], [1, -2, 4, 3, 0]])
BACKWARDS = {"axis": 1, "exclusive": True, "reverse": True}
NEAR_ONE = (0.8, 1.2)

CASES = [
    Case(F.cumsum, lambda x: x.cumsum(0), [(33, 70)]),
    Case(F.cumsum, lambda x: x.sum(1, keepdims=True) - x.cumsum(1), [(2, 301)], BACKWARDS),
    Case(F.cumprod, lambda x: x.cumprod(1), [WITH_ZEROS], {"axis": -1}, order=3),
    Case(
        F.cumprod,
        lambda x: x.prod(1, keepdims=True) / x.cumprod(1),
        [(2, 33, 3)],
        BACKWARDS,
        domain=NEAR_ONE,
    ),
    Case(F.cumprod, np.ones_like, [(2, 1)], BACKWARDS),
]
