"""Graphs that between them reach every schedule of a loop, and every path of each kernel.

Each takes a scale: 1 suits the emulator's one processor, and 64 a real GPU.
"""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F


def batch_norm(x, beta, gamma):
    return F.tanh(F.batch_normalization(x, beta, gamma, None, None, axes=[x.ndim - 1]))


def planar_batch_norm(x, beta, gamma):
    return F.batch_normalization(x, beta, gamma, None, None)


def layer_norm(x, beta, gamma):
    return F.layer_normalization(x, beta, gamma)


def convolution(**options):
    return lambda x, w, b: F.tanh(F.convolution(x, w * 0.125, b, **options))


def pools(x):
    return F.max_pooling(x, (3, 3), (2, 2), pad=(1, 1)), F.average_pooling(x, (3, 2), (2, 1))


def channels_last_pools(x):
    return pools(F.transpose(x, (0, 3, 1, 2)))


def indices(high, *shape):
    return np.random.default_rng(2).integers(0, high, shape)


GRAPHS = {
    "flat map with an uneven end": lambda n: (lambda a, b: a * F.tanh(b), [(4099 * n + 1,)] * 2),
    "map with a repeated operand": lambda n: (lambda a, b: a * b, [(1030 * n, 48), (48,)]),
    "transposed map": lambda n: (
        lambda a, b: F.transpose(a, (1, 0)) * b,
        [(40, 56 * n), (56 * n, 40)],
    ),
    "reversed, shifted windows": lambda n: (lambda a: a[::-1, 1:-7] * a[:, 8:], [(70 * n, 72)]),
    "sum of everything": lambda n: (lambda a: F.mean(a * a), [(20001 * n,)]),
    "few long rows": lambda n: (lambda a: F.sum(a, 1), [(3, 9000 * n)]),
    "middle axis": lambda n: (lambda a: F.max(a, 1), [(5 * n, 300, 12)]),
    "columns": lambda n: (batch_norm, [(2500 * n, 24), (1, 24), (1, 24)]),
    "odd columns": lambda n: (batch_norm, [(900 * n, 51), (1, 51), (1, 51)]),
    "interleaved axes": lambda n: (
        planar_batch_norm,
        [(9 * n, 3, 8, 20), (1, 3, 1, 1), (1, 3, 1, 1)],
    ),
    "rows in registers": lambda n: (layer_norm, [(19 * n, 384), (1, 384), (1, 384)]),
    "rows read twice": lambda n: (F.softmax, [(2 * n, 9001)]),
    "many classes": lambda n: (F.softmax_cross_entropy, [(5 * n, 1003), indices(1003, 5 * n)]),
    "embedding": lambda n: (F.embed, [indices(9, 150 * n), (9, 24)]),
    "pooling": lambda n: (pools, [(2 * n, 3, 9, 8)]),
    "channels-last pooling": lambda n: (channels_last_pools, [(2 * n, 9, 8, 16)]),
    "narrow convolution": lambda n: (convolution(), [(3 * n, 1, 12, 12), (16, 1, 5, 5), (16,)]),
    "wide convolution": lambda n: (
        convolution(pad=(1, 1), stride=(2, 1)),
        [(n, 35, 9, 8), (70, 35, 3, 3), (70,)],
    ),
    "grouped convolution": lambda n: (
        convolution(group=4, dilation=(2,)),
        [(2 * n, 8, 30), (12, 2, 3), (12,)],
    ),
    "affine": lambda n: (F.affine, [(70, 33 * n), (33 * n, 50), (50,)]),
    "long, skinny affine": lambda n: (F.affine, [(9 * n, 1000), (1000, 10), (10,)]),
    "aligned affine": lambda n: (F.affine, [(16 * n, 8 * n), (8 * n, 16 * n), (16 * n,)]),
    "batched product": lambda n: (
        lambda a, b: F.batch_matmul(a, b, transpose_a=True),
        [(3, 17, 5 * n), (3, 17, 9 * n)],
    ),
}


def plan_only(name, scale, type_config):
    """Set up a graph's kernels under the default context, without running them."""
    build, inputs = GRAPHS[name](scale)
    with nn.context_scope(nn.get_current_context().replace(type_config=type_config)):
        leaves = [
            nn.Variable(x, need_grad=True)
            if isinstance(x, tuple)
            else nn.Variable.from_numpy_array(x)
            for x in inputs
        ]
        outputs = build(*leaves)
        nn.compile(outputs, backward=True).dump()
