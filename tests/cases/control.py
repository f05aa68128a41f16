import numpy as np

import nnlayers.functions as F
from tests.support.case import Case

CASES = [
    Case(F.cast, lambda x: x, [(2, 33)], {"dtype": np.float64}),
    Case(F.cast, np.trunc, [(2, 33)], {"dtype": np.int16}, order=0, name="cast-integer"),
    Case(F.identity, lambda x: x, [(2, 33)]),
    Case(F.unlink, lambda x: x, [(2, 33)], order=0),
    Case(F.assign, lambda dst, src: src, [(2, 33), (2, 33)], order=0),
    Case(F.sink, lambda a, b: 0, [(2, 33), ()], order=0),
]
