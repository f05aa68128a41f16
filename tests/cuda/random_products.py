"""Random products and convolutions, each followed by a random tail."""

import numpy as np

import nnlayers.functions as F


def _spread(vector, y):
    """One value for each of y's channels, which are its second axis or its last."""
    return vector.reshape((1, -1, *[1] * (y.ndim - 2))) if y.shape[1] == vector.size else vector


def _normalized(y, other, vector):
    shape = (1, y.shape[1], *[1] * (y.ndim - 2))
    return F.tanh(
        F.batch_normalization(y, F.constant(0.5, shape), F.constant(2, shape), None, None)
    )


def _with_rows_normalized(y):
    rows = F.transpose(y, (0, *range(2, y.ndim), 1)) if y.ndim > 3 else y
    return rows, F.layer_normalization(rows, None, None, batch_axis=tuple(range(rows.ndim - 1)))


def _per_sample(y, other, vector):
    """A later product, which is broadcast over y."""
    samples = F.mean(other.reshape((y.shape[0], -1, 1)), axis=1) + F.arange(0, 8).reshape((1, 8))
    weights = F.broadcast(F.mean(vector).reshape((1, 1)), (8, y.shape[1])) + 0.1
    return F.affine(samples, weights).reshape((*y.shape[:2], *[1] * (y.ndim - 2)))


TAILS = {
    "plain": lambda y, other, vector: y,
    "activation": lambda y, other, vector: F.gelu(y + _spread(vector, y)),
    "residual": lambda y, other, vector: y * _spread(vector, y) + other,
    "gate": lambda y, other, vector: F.swish(y) * other,
    "statistics": _normalized,
    "maximum": lambda y, other, vector: (
        y + F.max(other * y, 0, keepdims=True).apply(need_grad=False)
    ),
    "positions": lambda y, other, vector: y * F.cos(F.arange(0, y.size).reshape(y.shape) % 7),
    "normalized sum": lambda y, other, vector: _with_rows_normalized(
        y + _spread(vector, y) + other
    ),
    "rows": lambda y, other, vector: (
        y * F.arange(1, y.shape[0] + 1).reshape((-1, *[1] * (y.ndim - 1)))
    ),
    "second product": lambda y, other, vector: F.tanh(y + _per_sample(y, other, vector)),
    "three sums": lambda y, other, vector: (
        y * sum(F.mean(f(y), 0, keepdims=True) for f in (F.sin, F.cos, F.abs))
    ),
    "piece": lambda y, other, vector: F.concatenate(other, F.tanh(y), axis=1),
}


def _extent(rng, most, aligned):
    return int(rng.integers(1, most // 8 + 1) * 8 if aligned else rng.integers(2, most))


def _with_tail(rng, layer, operands, shape, channels):
    tail = TAILS[rng.choice(list(TAILS))]

    def build(a, b, other, vector):
        # A formula before the product gives the product in its gradient a tail too.
        return tail(layer(F.tanh(a + 0.1), b), other, vector)

    arrays = [rng.standard_normal(x, np.float32) for x in (*operands, shape, (channels,))]
    arrays[1] *= (channels / arrays[1].size) ** 0.5
    return build, arrays


def random_product(rng, most):
    aligned = rng.random() < 0.7
    m, n, k = (_extent(rng, most * scale, aligned) for scale in rng.permutation([1, 1, 4]))
    batch = (int(rng.integers(2, 4)),) * (rng.random() < 0.3)
    flips = rng.random(2) < 0.5
    a, b = (
        (*batch, *x[:: -1 if flip else 1]) for x, flip in zip([(m, k), (k, n)], flips, strict=True)
    )
    return _with_tail(rng, lambda a, b: F.batch_matmul(a, b, *flips), (a, b), (*batch, m, n), n)


def random_convolution(rng, most):
    spatial = int(rng.choice([1, 2, 2, 2, 3]))
    channels, maps = (_extent(rng, most // 2, rng.random() < 0.9) for _ in range(2))
    kernel, stride, dilation = (
        rng.choice(x, spatial) for x in ([1, 2, 3, 3], [1, 1, 2, 3], [1, 1, 2])
    )
    pad = rng.integers(0, kernel + 1)
    if rng.random() < 0.15:
        kernel, stride, pad = kernel * 0 + 1, stride * 0 + 1, pad * 0
    span = (kernel - 1) * dilation + 1
    image = span + rng.integers(1, round(most ** (1 / spatial)) + 1, spatial)
    options = {"pad": pad.tolist(), "stride": stride.tolist(), "dilation": dilation.tolist()}
    count = int(rng.integers(2, 5))
    operands = (count, channels, *image), (maps, channels, *kernel)
    shape = (count, maps, *(image + 2 * pad - span) // stride + 1)
    return _with_tail(rng, lambda x, w: F.convolution(x, w, **options), operands, shape, maps)


def random_group_norm(rng):
    """Between two convolutions, on images that are whole tiles."""
    channels, height = _extent(rng, 100, aligned=True), 8 * int(rng.integers(1, 5))

    def build(x, first, second, gamma, beta):
        h = F.group_normalization(F.convolution(x, first, pad=(1, 1)), beta, gamma, 4)
        return F.convolution(F.swish(h), second)

    shapes = (
        (3, 8, height, 16),
        (channels, 8, 3, 3),
        (16, channels, 1, 1),
        *[(1, channels, 1, 1)] * 2,
    )
    return build, [rng.standard_normal(shape, np.float32) for shape in shapes]


def random_gated_pair(rng):
    """One half of a product's or a convolution's channels gates the other half."""
    rows, depth, half = int(rng.integers(2, 300)), *(_extent(rng, 200, True) for _ in range(2))
    kind = rng.integers(3)
    shapes = [[(rows, depth), (depth, 2 * half)], [(rows, depth), (2 * half, depth)]]
    shapes.append([(2, depth, rows), (2 * half, depth, 2)])

    def build(x, w):
        y = F.convolution(x, w) if kind == 2 else F.batch_matmul(x, w, transpose_b=kind == 1)
        return F.swish(y[:, :half] * 0.1) * y[:, half:]

    return build, [rng.standard_normal(shape, np.float32) for shape in shapes[kind]]
