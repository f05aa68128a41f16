import numpy as np

import nnlayers.functions as F
from tests.support.case import Case, Ints


def outside_top_ten(x, labels):
    return (np.argsort(-x)[:, :10] != labels).all(1, keepdims=True)


def confusions(x, labels):
    edges = np.arange(5)
    return np.histogram2d(labels.ravel(), x.argmax(1).ravel(), (edges, edges))[0]


CASES = [
    Case(F.top_n_error, outside_top_ten, [(20, 33), Ints((20, 1), 33)], {"n": 10}, order=0),
    Case(F.binary_error, lambda x, t: (x >= 0.5) ^ t, [(2, 33), Ints((2, 33), 2)], order=0),
    Case(F.confusion_matrix, confusions, [(2, 4, 33), Ints((2, 33), 4, -1)], {"axis": 1}, order=0),
]
