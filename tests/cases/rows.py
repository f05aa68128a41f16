import nnlayers.functions as F
from tests.support.case import Case, Ints

CASES = [
    Case(F.embed, lambda i, w: w[i], [Ints((4, 5), 6), (7, 33)], order=3),
    Case(F.embed, lambda i, w: w[i], [Ints((70,), 3), (3, 2, 4)]),
    Case(F.embed, lambda i, w: w[i], [Ints((), 3), (3,)]),
]
