import numpy as np
from scipy import special

import nnlayers.functions as F
from tests.support.case import Case, Ints

PAIR = [(2, 33), (2, 33)]
CHANCES = (0.05, 0.95)


def bernoulli(p, target):
    return -special.xlogy(target, p) - special.xlog1py(1 - target, -p)


def categorical(p, labels):
    return np.where(labels < 0, 0, -np.log(np.take_along_axis(p, labels.clip(0), 1)))


CASES = [
    Case(F.squared_error, lambda a, b: (a - b) ** 2, PAIR),
    Case(F.absolute_error, lambda a, b: abs(a - b), PAIR),
    Case(F.huber_loss, lambda a, b: 2 * special.huber(0.8, a - b), PAIR, {"delta": 0.8}),
    Case(F.epsilon_insensitive_loss, lambda a, b: (abs(a - b) - 1).clip(0), PAIR, {"epsilon": 1}),
    Case(F.sigmoid_cross_entropy, lambda x, t: bernoulli(special.expit(x), t), PAIR),
    Case(F.binary_cross_entropy, bernoulli, PAIR, domain=CHANCES),
    Case(
        F.binary_cross_entropy,
        lambda p, t: bernoulli(p, t[:, None]),
        [(33, 1), Ints((33,), 2)],
        domain=CHANCES,
    ),
    Case(
        F.categorical_cross_entropy,
        categorical,
        [(2, 3, 33), Ints((2, 1, 33), 3, -1)],
        {"axis": 1},
        domain=CHANCES,
    ),
    Case(
        F.kl_multinomial,
        lambda p, q: special.rel_entr(p, q).sum((1, 2))[:, None],
        [(2, 3, 11), (2, 3, 11)],
        domain=CHANCES,
    ),
]
