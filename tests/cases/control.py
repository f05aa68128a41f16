import nnlayers.functions as F
from tests.support.case import Case

CASES = [
    Case(F.identity, lambda x: x, [(2, 33)]),
    Case(F.unlink, lambda x: x, [(2, 33)], order=0),
    Case(F.assign, lambda dst, src: src, [(2, 33), (2, 33)], order=0),
    Case(F.sink, lambda a, b: 0, [(2, 33), ()], order=0),
]
