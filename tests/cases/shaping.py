import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

CASES = [
    Case(F.reshape, lambda x: x.reshape(4, 6), [(2, 3, 4)], {"shape": (-1, 6)}),
    Case(F.transpose, lambda x: x.transpose(2, 0, 1), [(2, 3, 33)], {"axes": (-1, 0, 1)}),
    Case(F.broadcast, lambda x: np.broadcast_to(x, (2, 3, 4)), [(3, 1)], {"shape": (2, 3, 4)}),
    Case(F.concatenate, lambda *x: np.concatenate(x, -1), [(2, 3), (2, 1), (2, 0), (2, 33)]),
    Case(F.concatenate, lambda *x: np.concatenate(x, 1), [(2, 3, 5), (2, 2, 5)], {"axis": 1}),
    Case(F.stack, lambda *x: np.stack(x, 1), [(2, 3)] * 3, {"axis": -2}),
    Case(F.split, lambda x: list(x.swapaxes(0, 1)), [(2, 3, 4)], {"axis": 1}),
]
