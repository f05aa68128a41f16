import numpy as np

import nnlayers.functions as F
from tests.support.case import Case, Ints


def written(data, indices, out):
    out = out.copy()
    for position in np.ndindex(indices.shape[1:]):
        out[tuple(indices[:, *position])] = data[position]
    return out


def added(data, indices, out):
    out = out.copy()
    np.add.at(out, tuple(indices), data)
    return out


def scatter_add(x0, indices, x1):
    y = x0.copy()
    for i, j in np.ndindex(indices.shape):
        y[i, indices[i, j]] += x1[i, j]
    return y


CASES = [
    Case(F.gather, lambda x, i: x[:, i], [(2, 5, 3), Ints((4, 2), 5)], {"axis": -2}),
    Case(
        F.gather,
        lambda x, i: np.stack([sample[:, own] for sample, own in zip(x, i, strict=True)]),
        [(2, 3, 4), Ints((2, 5), 4)],
        {"axis": 2, "batch_dims": 1},
    ),
    Case(F.gather_nd, lambda x, i: x[tuple(i)], [(3, 4, 5), Ints((2, 3, 6), 3, -3)]),
    Case(
        F.scatter_nd,
        lambda x, i: written(x, i, np.zeros((3, 4, 2))),
        [(3, 5, 2), Ints((2, 3, 5), 3, -3)],
        {"shape": (3, 4, 2)},
    ),
    Case(
        lambda x, i, out: F.scatter_nd(x, i, out=out),
        written,
        [(300,), Ints((1, 300), 200), (200,)],
        name="scatter_nd-out",
    ),
    Case(
        lambda x, i, out: F.scatter_nd(x, i, out=out, add=True),
        added,
        [(6, 3), Ints((1, 6), 4), (4, 3)],
        name="scatter_nd-add",
    ),
    Case(F.scatter_add, scatter_add, [(4, 3), Ints((3, 5), 3), (4, 6)], {"axis": 1}),
    Case(F.one_hot, lambda i: np.eye(5)[i], [Ints((7,), 5, -5)], {"shape": (5,)}, order=0),
    Case(
        F.one_hot,
        lambda i: np.eye(12).reshape(3, 4, 3, 4)[i[..., 0], i[..., 1]],
        [Ints((2, 5, 2), 3)],
        {"shape": (3, 4)},
        order=0,
    ),
]
