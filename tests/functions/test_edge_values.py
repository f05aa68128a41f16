"""Inputs on which a naive formula fails, and stated gradients, on every backend."""

from functools import partial
from math import inf, nan

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.support.evaluate import evaluate

FAR = [-200, 200]
HUGE = [3e20, 4e20]
UNIT = [-1.2247, 0, 1.2247]
STEPS = [-3, -0.7, -0.1, 0, 0.3, 1, 2.7, 3]
# The first query sees no key, and the second sees only the first.
PAIR, SEEN = [[[[1], [2]]]], np.array([[False, False], [True, False]])
ONE_KEY = np.reshape([[0, 1], [0, 0], [0, 0], [1, 0]], (4, 1, 1, 2, 1))


def label(*values):
    return np.array(values)


def row(function, inputs, *expected, incoming=1, **kwargs):
    """`expected` is the result and then the gradients, as far as given; None is not compared."""
    call = partial(function, **kwargs)
    return pytest.param(call, inputs, incoming, expected, id=function.__name__)


def normalization(name, *unused, **kwargs):
    function = getattr(F, name)

    def call(x):
        return F.reshape(function(F.reshape(x, (2, 1, 3)), *unused, **kwargs), (2, 3))

    call.__name__ = name
    return row(call, [[[10000, 10001, 10002], [7, 7, 7]]], [UNIT, [0, 0, 0]])


def pooled_block(x):
    return F.max_pooling(F.relu(F.convolution(x[None, None], np.ones((1, 1, 1, 1)))), (2, 2))[0, 0]


def rectified_affine(x):
    return F.relu(F.affine(x, np.ones((1, 1)), np.zeros(1)))


def normalized_convolution(x):
    one = np.ones((1, 1, 1))
    return F.fused_convolution(x[None, None], one, gamma=one, nonlinearity="identity")[0, 0]


def self_attention(x, hidden):
    w = np.ones((1, 1))
    return F.multi_head_attention(x, x, x, 1, w, w, w, w, key_padding_mask=hidden)[0]


EDGES = [
    row(F.pow_scalar, [[0, 2]], [1, 1], [0, 0], val=0),
    row(F.pow2, [[0, 2], [0, 0]], [1, 1], [0, 0], [0, np.log(2)]),
    row(F.r_pow_scalar, [[1, 2]], [0, 0], [0, 0], val=0),
    row(F.prod, [[2, 0, 3]], 0, [0, 6, 0]),
    row(F.prod, [np.zeros((2, 0))], [1, 1], axis=1),
    row(F.cumprod, [[2, 0, 3, 0, 5]], [2, 0, 0, 0, 0], [1, 8, 0, 0, 0]),
    row(F.cumprod, [[0] + [1e30] * 199], [0] * 200),
    row(F.cumsum, [np.zeros((0, 3))], np.zeros((0, 3)), exclusive=True),
    row(F.norm, [[0, 0, 0]], 0, [0, 0, 0]),
    row(F.norm, [[0, 0, 0]], 0, [0, 0, 0], p=1),
    row(F.norm, [HUGE], 5e20, [0.6, 0.8]),
    row(F.norm, [[3e-30, 4e-30]], None, [0.6, 0.8]),
    row(F.norm, [[inf, 1]], inf),
    row(F.norm_normalization, [[[0, 0], HUGE]], [[0, 0], [0.6, 0.8]], np.zeros((2, 2)), axes=1),
    row(F.clip_by_norm, [[[0, 0], HUGE]], [[0, 0], [0.6, 0.8]], clip_norm=1, axis=1),
    row(F.clip_by_norm, [[0, 0]], [0, 0], [1, 1], clip_norm=1),
    row(F.weight_normalization, [[[0, 0], HUGE], [1, 1]], [[0, 0], [0.6, 0.8]]),
    row(F.spectral_norm, [[HUGE], [1]], [[0.6, 0.8]]),
    row(F.spectral_norm, [[[0, 0]], [1]], [[0, 0]], [[0, 0]]),
    row(F.elu, [FAR], [-1, 200], [0, 1]),
    row(F.selu, [FAR], [-1.7581, 210.14], [0, 1.0507]),
    row(F.celu, [FAR], [-1, 200, 200, -1], [-1, 1], axis=0),
    row(F.sigmoid, [FAR], [0, 1], [0, 0]),
    row(F.log_sigmoid, [FAR], [-200, 0], [1, 0]),
    row(F.softplus, [[-1000, 0, 1000]], [0, np.log(2), 1000], [0, 0.5, 1]),
    row(F.softsign, [[-1e30, 1e30]], [-1, 1], [0, 0]),
    *(row(f, [[-1e15, *FAR]], [0, 0, 200], [0, 0, 1]) for f in (F.swish, F.mish, F.gelu)),
    *(row(F.gelu, [[-3e38, 1e20]], [0, 1e20], [0, 1], approximate=a) for a in (True, False)),
    row(F.sinc, [[0, 1e30]], [1, 0], [0, 0]),
    row(F.atan2, [[0, 3], [0, 4]], [0, 0.6435], [0, 0.16], [0, -0.12]),
    row(
        F.convolution,
        [[[[1, 2]]], [[[1, 10, 100]]]],
        [[[21]]],
        [[[1, 10]]],
        [[[1, 2, 0]]],
        stride=2,
    ),
    row(F.tanh, [FAR], [-1, 1], [0, 0]),
    row(F.erf, [[-1e30, 1e30]], [-1, 1], [0, 0]),
    row(F.asinh, [[-1e30, 1e30]], [-69.7707, 69.7707], [0, 0]),
    row(F.huber_loss, [[1e30], [0]], [2e30], [2], [-2]),
    row(F.bool_fill, [[nan, 2], label(1, 0)], [0, 2], [0, 1]),
    row(F.trilu, [[[1, 2], [nan, 3]]], [[1, 2], [0, 3]], [[1, 1], [0, 1]]),
    row(F.matrix_diag, [[inf, 1]], [[inf, 0], [0, 1]], [1, 1]),
    row(F.top_k_data, [[[-inf, 2]]], [[0, 2]], k=1, reduce=False),
    row(F.interpolate, [[1, inf]], [1, inf, inf], output_size=(3,), align_corners=True),
    row(F.where, [label(1, 0), [1, nan], [inf, 2]], [1, 2], [1, 0], [0, 1]),
    row(F.reset_nan, [[nan, 2]], [0, 2], [0, 1]),
    row(F.reset_inf, [[-inf, 2]], [0, 2], [0, 1]),
    row(F.max, [[3, 3, 1]], 3, [1, 0, 0]),
    row(F.min, [[1, 1, 3]], 1, [1, 0, 0]),
    *(row(f, [[1]], [1], [0], val=1) for f in (F.maximum_scalar, F.minimum_scalar)),
    row(pooled_block, [[[3, 3], [3, 3]]], [[3]], [[1, 0], [0, 0]]),
    row(pooled_block, [[[1, nan], [2, -1]]], [[nan]]),
    row(rectified_affine, [[[nan], [-1]]], [[nan], [0]]),
    row(F.max, [[-3e9, -2e9]], -2e9),
    row(F.max, [[-inf, -inf]], -inf, [1, 0]),
    row(F.min, [[inf, inf]], inf, [1, 0]),
    *(row(f, [[1, nan, 2]], nan) for f in (F.max, F.min)),
    *(row(f, [[1, nan, 0], [1, 0, nan]], [1, nan, nan]) for f in (F.maximum2, F.minimum2)),
    *(row(f, [1, 1], 1, 0, 1) for f in (F.maximum2, F.minimum2)),
    row(F.max_pooling, [[[3, 3], [3, 3]]], [[3]], [[1, 0], [0, 0]], kernel=(2, 2)),
    row(F.max_pooling, [[-3e9, -2e9, 1, nan, nan, 1]], [-2e9, nan, nan], kernel=(2,)),
    row(F.max_pooling, [[-inf, -inf]], [-inf], [1, 0], kernel=(4,), pad=(1,)),
    row(F.top_k_data, [[[-3e9, -2e9, -2e9]]], [[-2e9]], [[0, 1, 0]], k=1),
    row(F.top_k_data, [[[-inf, -inf, nan]]], [[nan, -inf]], [[1, 0, 1]], k=2),
    row(F.sort, [[30, 10, 20]], [10, 20, 30], [3, 1, 2], incoming=[1, 2, 3]),
    row(F.sort, [[nan, 1, 1, -inf]], [-inf, 1, 1, nan], [4, 2, 3, 1], incoming=[1, 2, 3, 4]),
    row(F.clip_by_value, [[nan]], [nan], min=0, max=1),
    row(F.log_softmax, [[1000, 0, -inf]], [0, -1000, -inf], [-2, 1, 1]),
    row(F.softmax_cross_entropy, [[0, -inf], label(0)], [0], [0, 0]),
    *(
        row(F.scaled_dot_product_attention, [PAIR, PAIR, PAIR, mask], *ONE_KEY)
        for mask in (SEEN, np.where(SEEN, 0, -inf))
    ),
    row(self_attention, [[[[1]], [[2]]], label([1, 1])], np.zeros((2, 1, 1)), np.zeros((2, 1, 1))),
    row(F.softmax, [[[0, -inf, 0], [-inf] * 3]], [[0.5, 0, 0.5], [nan] * 3]),
    row(F.softmax_cross_entropy, [[1000, 0, -1000], label(2)], [2000], [1, 0, -1]),
    row(F.softmax_cross_entropy, [[1, 2, 3], label(-1)], [0], [0, 0, 0]),
    row(F.softmax_cross_entropy, [[1, 2, 3], label(-1)], [0], [0, 0, 0], label_smoothing=0.1),
    row(F.categorical_cross_entropy, [[0, 1], label(-1)], [0], [0, 0]),
    row(F.categorical_cross_entropy, [[0, 1], label(0)], [87.3365], [-(2.0**126), 0]),
    row(
        F.sigmoid_cross_entropy,
        [[-1000, 0, 1000], [1, 0.9, 0]],
        [1000, 0.69315, 1000],
        [-1, -0.4, 1],
    ),
    row(F.binary_cross_entropy, [[0, 1, 0], label(0, 1, 1)], [0, 0, 87.3365], [1, -1, -(2.0**126)]),
    row(F.kl_multinomial, [[[0, 1]], [[0, 1]]], [[0]], [[0, 1]], [[0, -1]]),
    row(F.top_n_error, [[[1, 1], [nan, 0], [0, 1], [0, 1]], label(0, 0, -1, 1)], [1, 1, 0, 0]),
    normalization("layer_normalization", None, None),
    normalization("instance_normalization", None, None),
    normalization("group_normalization", None, None, 1),
    normalization("batch_normalization", None, None, None, None, axes=[0]),
    normalization("weight_standardization"),
    normalization("tensor_normalization", 0),
    row(
        F.fused_batch_normalization,
        [[[10000], [10001], [10002]]],
        [[0], [0], [1.2247]],
        **dict.fromkeys(("beta", "gamma", "mean", "variance")),
    ),
    row(normalized_convolution, [[10000, 10001, 10002]], UNIT),
    row(F.mul2, [[[1], [2]], [[10, 20, 30]]], None, [[60], [60]], [[3, 3, 3]]),
    row(F.sum, [np.zeros((0, 3))], [0, 0, 0], axis=0),
]

# Of [1, 2] convolved with weights that quantise to [1, -1].
SIGNS = [[[[-1]]], [[[1, -1]]], [[[1, 2]]]]

STATED_GRADIENTS = [
    *(row(f, [STEPS], None, STEPS, incoming=STEPS) for f in (F.floor, F.ceil, F.round, F.sign)),
    row(F.abs, [[-1, 0]], None, [-1, 1]),
    row(F.crelu, [[0]], None, [-3], incoming=[2, 3], axis=0),
    row(F.relu6, [[0, 3, 6]], None, [0, 1, 0]),
    row(F.hard_tanh, [[-2, -1, 1, 2]], None, [0, 1, 1, 0]),
    row(F.clip_by_value, [[0, 1, 2]], None, [0, 1, 0], min=0, max=2),
    row(F.min, [[3, 1, 2]], 1, [0, 7, 0], incoming=7, only_index=True),
    row(F.clip_grad_by_norm, [[1, 2]], [1, 2], [0.6, 0.8], incoming=HUGE, clip_norm=1),
    row(
        F.clip_grad_by_norm,
        [np.ones((2, 2))],
        None,
        [[0, 0], [6, 8]],
        incoming=[[0, 0], [3, 4]],
        clip_norm=10,
        axes=[1],
    ),
    row(F.clip_grad_by_value, [[1, 1, 1], 0, 2], None, [0, 1, 2], 0, 0, incoming=[-1, 1, 3]),
    row(F.unlink, [[1, 2]], [1, 2], [0, 0]),
    row(F.assign, [[1, 2], [3, 4]], [3, 4], [5, 6], [0, 0], incoming=[5, 6]),
    row(F.binary_sigmoid, [[-1, 0, 0.5, 1]], [0, 0, 1, 1], [0, 0.5, 0.5, 0]),
    row(F.binary_tanh, [[-1, 0, 0.5, 1]], [-1, -1, 1, 1], [0, 1, 1, 0]),
    row(
        F.fixed_point_quantize,
        [STEPS],
        [0, 0, 0, 0, 0.5, 1, 1.5, 1.5],
        [0, 0, 0, 1, 1, 1, 0, 0],
        sign=False,
        n=2,
        delta=0.5,
    ),
    row(F.fixed_point_quantize, [STEPS], None, [1] * 8, n=2, ste_fine_grained=False),
    row(F.pow2_quantize, [STEPS], [-2, 0, 0, 0, 0, 1, 2, 2], [0, 1, 1, 1, 1, 1, 1, 0], n=3),
    row(
        F.pow2_quantize,
        [STEPS],
        [0.25] * 5 + [1, 2, 2],
        [0, 0, 0, 1, 1, 1, 1, 0],
        sign=False,
        with_zero=False,
        n=2,
    ),
    row(F.pow2_quantize, [STEPS], STEPS, [1] * 8, quantize=False),
    row(
        F.min_max_quantize,
        [[-2, -0.4, 1.1, 4], -1, 2.5, 0, 7],
        [-1, -0.5, 1, 2.5],
        [0, 2, 3, 0],
        1,
        4,
        0,
        0,
        incoming=[1, 2, 3, 4],
    ),
    row(
        F.min_max_quantize,
        [[-2, 4], -1, 2.5, 0, 7],
        None,
        [1, 1],
        0,
        0,
        ema=True,
        ste_fine_grained=False,
    ),
    row(F.top_k_data, [[[1, 2]]], [[0, 2]], [[1, 1]], k=1, reduce=False),
    row(F.top_k_grad, [[[1, 2, 3]]], [[1, 2, 3]], [[0, 2, 1]], incoming=[-3, 2, 1], k=2),
    row(F.top_k_grad, [[[1, 2, 3]]], None, [[-3, 0, 0]], incoming=[-3, 2, 1], k=1, abs=True),
    row(F.binary_connect_convolution, [[[[1, 2]]], [[[3, -4]]], [[[0, 0]]]], *SIGNS),
    row(F.binary_weight_convolution, [[[[1, 2]]], [[[1.5, -0.5]]], [[[0, 0]]], [0]], *SIGNS),
    row(F.inq_convolution, [[[[1, 2]]], [[[0.9, -1.1]]], label([[1, 1]])], *SIGNS),
    row(F.prune, [[1, -2, 5, 3, 4]], [0, 0, 5, 3, 4], [1] * 5, rate=0.74),
    row(F.prune, [[1, -2]], [0, 0], [1, 1], rate=1),
    row(F.quantize_linear, [[-999, -5, 1, 999], 2, label(1)], [-128, -2, 2, 127], [0.5] * 4),
    row(
        F.quantize_linear,
        [[-999, -5, 1], 2, label(1)],
        [-127, -1, 1],
        round_mode="HALF_TO_EVEN",
        narrow_range=True,
    ),
    row(
        F.binary_connect_affine,
        [[[1, 2]], [[1, 0], [-3, 4]], np.zeros((2, 2))],
        [[-1, 3]],
        [[2, 0]],
        [[1, 1], [2, 2]],
    ),
    row(
        F.binary_weight_affine,
        [[[1, 2]], [[1, 0], [-3, 4]], np.zeros((2, 2)), [0, 0]],
        [[-2, 6]],
        [[4, 0]],
        [[1, 1], [2, 2]],
    ),
    row(F.inq_affine, [[[3]], [[0.7, 0.3]], label([1, 0])], [[1.5, 0.9]], [[0.8]], [[3, 3]]),
]


@pytest.mark.parametrize(("function", "inputs", "incoming", "expected"), EDGES + STATED_GRADIENTS)
def test_values_and_gradients(function, inputs, incoming, expected, context):
    for have, want in zip(evaluate(function, *inputs, incoming=incoming), expected, strict=False):
        if want is not None:
            assert have.shape == np.shape(want)
            np.testing.assert_allclose(have, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("width", [3, 768, 20_001])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_constant_whose_sum_rounds_is_normalized_to_zeros(width, transposed, context):
    constants = np.float32([[0.1], [10000.1], [-123456.7], [1e15], [1e30]])
    values = np.broadcast_to(constants, (len(constants), width))
    normalized = partial(F.tensor_normalization, axes=int(transposed))
    y, gradient = evaluate(normalized, values.T if transposed else values)
    assert not y.any()
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "layer"])
def test_statistics_are_accurate_wherever_an_outlier_or_a_rare_feature_lies(axis, context):
    values = np.random.default_rng(0).standard_normal((20_001, 9), np.float32)
    values[:, :3] = 0
    places = [0, 12_345, -1]
    values[places * 3, range(9)] = np.repeat([3.7, 1e3, -1e7], 3)
    values = values.T.copy() if axis else values
    x = nn.Variable.from_numpy_array(values)
    if axis:
        outputs = F.layer_normalization(x, None, None, output_stat=True)
    else:
        outputs = F.batch_normalization(x, None, None, None, None, output_stat=True)
    nn.compile(outputs)()
    mean, variance = (f(values, axis, np.float64, keepdims=True) for f in (np.mean, np.var))
    np.testing.assert_allclose(outputs[2].d, variance, rtol=1e-3)
    expected = (values - mean) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(outputs[0].d, expected, rtol=1e-3, atol=1e-3)


def test_the_mean_of_a_row_that_holds_inf(context):
    x = nn.Variable.from_numpy_array(np.float32([[1, inf, 2], [-inf, 1, 2], [inf, -inf, 0]]))
    outputs = F.layer_normalization(x, None, None, output_stat=True)
    nn.compile(outputs)()
    np.testing.assert_array_equal(outputs[1].d.ravel(), [inf, -inf, nan])


def test_activations_pass_nan_on(context):
    names = [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "sigmoid",
        "log_sigmoid",
        "hard_sigmoid",
        "hard_tanh",
        "softplus",
        "softsign",
        "swish",
        "mish",
        "gelu",
        "sinc",
        "sign",
        "round",
        "binary_tanh",
        "binary_sigmoid",
        "pow2_quantize",
        "fixed_point_quantize",
        "maximum_scalar",
        "minimum_scalar",
    ]
    x = nn.Variable.from_numpy_array(np.float32([nan]))
    outputs = [getattr(F, name)(x) for name in names]
    nn.compile(outputs)()
    assert [name for name, y in zip(names, outputs, strict=True) if not np.isnan(y.d)] == []


def test_powers_of_two_are_exact(context):
    powers = np.float32(2.0 ** np.arange(-40, 21))
    y, _ = evaluate(partial(F.pow2_quantize, m=20), powers * np.float32(1.2))
    np.testing.assert_array_equal(y, powers)


def test_integers_never_pass_through_a_float(context):
    big = label(16_777_217)
    assert evaluate(F.mod2, big, label(2**25))[0] == big
    assert evaluate(F.bit_shift, big, label(1))[0] == 2 * big
    assert evaluate(F.assign, label(0), big)[0] == big
    assert evaluate(F.where, label(1), big, label(0))[0] == big
    assert evaluate(F.random_choice, big, label(1))[0] == big
    assert evaluate(lambda: F.randint(16_777_217, 16_777_218))[0] == big


def test_where_credits_values_that_are_integers(context):
    a, b = (nn.Variable.from_numpy_array(v, need_grad=True) for v in (label(1, 2, 3), label(4)))
    nn.compile(F.sum(F.where(label(1, 0, 0), a, b)), backward=True)()
    assert (a.g.tolist(), b.g.tolist()) == ([1, 0, 0], [2])


@pytest.mark.parametrize(
    "indices",
    [
        lambda: F.arange(257, 259),
        lambda: F.broadcast(F.reshape(F.arange(257, 259), (1, 2)), (3, 2))[1],
        lambda: F.where(label(1, 0), label(257, 0), label(0, 258)),
        lambda: F.where(label(1, 1), label(257, 258), F.constant(0)),
    ],
)
def test_indices_outlast_a_short_float(indices, context):
    with nn.context_scope(context.replace(type_config="bfloat16")):
        (y,) = evaluate(lambda: F.gather(np.arange(300), indices()))
    assert y.tolist() == [257, 258]


@pytest.mark.parametrize(
    ("function", "value", "expected"),
    [
        (F.sum, 1, 4096),
        (F.mean, 32, 32),
        (lambda x: F.sum_pooling(x, (4096,), pad=(1,))[0], 3, 3 * 4095),
        (lambda x: F.average_pooling(x, (4096,))[0], 32, 32),
        (lambda x: F.average_pooling(x, (4096,), pad=(1,), including_pad=False)[0], 32, 32),
        (lambda x: F.global_average_pooling(x[None, None])[0, 0, 0], 32, 32),
        (lambda x: F.affine(x[None], x[:, None])[0, 0], 1, 4096),
        (lambda x: F.convolution(x[None, None], x[None, None])[0, 0, 0], 1, 4096),
        (lambda x: F.scatter_add(x[:1] * 0, np.zeros(4096, int), x)[0], 1, 4096),
        (lambda x: F.softmax(x)[0], 32, 1 / 4096),
        (lambda x: F.rms_normalization(x)[0], 512, 1),
        (F.norm, 512, 512 * 64),
        (lambda x: F.cumsum(x)[-1], 1, 4096),
        (lambda x: F.add_n(x * 2048, x, x)[0], 1, 2050),
        (lambda x: F.clip_by_norm(x, 64)[0], 2048, 1),
        (lambda x: F.weight_normalization(x[None], x[:1])[0, 0], 512, 8),
    ],
)
def test_half_precision_accumulates_in_float32(function, value, expected, context):
    fallback = context.extension == "cpu"  # Which has no kernels of 16 bits.
    with nn.context_scope(context.replace(type_config="half", fallback=fallback)):
        y, _ = evaluate(function, np.full(4096, value, np.float16))
    assert y == pytest.approx(expected, rel=4e-4)
