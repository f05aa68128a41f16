import numpy as np
from scipy import special

import nnlayers.functions as F
from tests.support.case import Case, Ints


def cross_entropy(x, labels):
    picked = np.take_along_axis(special.log_softmax(x, 1), labels.clip(0), 1)
    return np.where(labels < 0, 0, -picked)


def smoothed(x, labels):
    return -((0.9 * np.eye(33)[labels] + 0.1 / 33) * special.log_softmax(x, 1)).sum(1)


CASES = [
    Case(F.softmax, lambda x: special.softmax(x, -1), [(3, 33)], order=3),
    Case(F.softmax, lambda x: special.softmax(x, 1), [(2, 5, 33)], {"axis": 1}),
    Case(F.log_softmax, lambda x: special.log_softmax(x, -1), [(3, 33)]),
    Case(F.log_softmax, lambda x: special.log_softmax(x, 0), [(33, 2)], {"axis": -2}),
    Case(F.softmax_cross_entropy, cross_entropy, [(2, 4, 9), Ints((2, 1, 9), 4, -1)], {"axis": 1}),
    Case(F.softmax_cross_entropy, smoothed, [(5, 33), Ints((5,), 33)], {"label_smoothing": 0.1}),
]
