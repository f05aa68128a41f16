"""Indices that repeat or lie out of range, and empty or broadcast inputs, on every backend."""

from functools import partial
from math import inf, nan

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.support.case import assert_close
from tests.support.evaluate import evaluate

THREE = np.float32([1, 2, 3])

# Each reads or writes one of three places.
INDEXED = {
    "embed": lambda i: F.embed(i, THREE[:, None]),
    "gather": lambda i: F.gather(THREE, i),
    "gather_nd": lambda i: F.gather_nd(THREE, i[None]),
    "scatter_nd": lambda i: F.scatter_nd(THREE[:1], i[None], (3,)),
    "scatter_add": lambda i: F.scatter_add(THREE, i, THREE[:1]),
    "one_hot": lambda i: F.one_hot(i, (3,)),
    "softmax_cross_entropy": partial(F.softmax_cross_entropy, THREE),
    "categorical_cross_entropy": partial(F.categorical_cross_entropy, THREE),
    "top_n_error": partial(F.top_n_error, THREE),
    "confusion_matrix": partial(F.confusion_matrix, THREE),
}
LABELLED = ("softmax_cross_entropy", "categorical_cross_entropy", "top_n_error", "confusion_matrix")


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_is_named_exactly(name, context):
    for index in (3, 16_777_217, 2**40):
        message = rf"{name}: (index|label) {index} is out of range: expected (-\d|0) to 2"
        with pytest.raises(ValueError, match=message):
            evaluate(INDEXED[name], np.array([index]))


@pytest.mark.parametrize("name", INDEXED)
def test_a_negative_index_is_no_label_or_counts_from_the_end_or_is_refused(name, context):
    def result(index):
        return evaluate(INDEXED[name], np.array([index]))[0]

    if name in LABELLED:
        assert not any(result(index).any() for index in (-1, -100))
        return
    wraps = name in ("gather_nd", "scatter_nd", "one_hot")
    if wraps:
        np.testing.assert_array_equal(result(-3), result(0))
    with pytest.raises(ValueError, match=f"{name}: .* is out of range"):
        result(-4 if wraps else -1)


def test_on_a_gpu_the_error_comes_at_the_next_read(cuda):
    index = nn.Variable.from_numpy_array(np.array([2]))
    y = F.gather(THREE, index)
    step = nn.compile(y)
    for _ in range(3):
        step()
    index.d = 3
    step()
    with pytest.raises(ValueError, match="gather: index 3 is out of range"):
        _ = y.d
    index.d = 1
    step()
    assert y.d == 2


def test_a_smoothed_label_is_checked_too(context):
    with pytest.raises(ValueError, match="label 3 is out of range"):
        evaluate(partial(F.softmax_cross_entropy, label_smoothing=0.1), THREE, np.array([3]))


@pytest.mark.parametrize(
    ("function", "shape", "counts", "message"),
    [
        (F.pack_padded_sequence, (3, 2), [4, 1], "length 4 is over the 3 padded steps"),
        (F.pack_padded_sequence, (3, 2), [2, -1], "lengths"),
        (F.pack_padded_sequence, (3, 2), [1, 2], "lengths"),
        (F.pad_packed_sequence, (3,), [2, 2], "batch_sizes add up to 4"),
        (F.pad_packed_sequence, (3,), [1, 2], "batch_sizes"),
    ],
)
def test_sequence_lengths_must_fit(function, shape, counts, message):
    with pytest.raises(ValueError, match=message):
        evaluate(lambda *inputs: function(*inputs)[0], np.ones(shape), np.array(counts))


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("context", ["numpy", "cuda"], indirect=True)
def test_a_float_index_must_be_finite(name, context):
    for index in (nan, inf, 1e30):
        with pytest.raises(ValueError, match=f"{name}: .* NaN, inf or a huge number is out of"):
            evaluate(INDEXED[name], [index])


def test_a_box_names_an_image_that_exists(context):
    with pytest.raises(ValueError, match="roi_align: image 2 is out of range: expected 0 to 1"):
        evaluate(partial(F.roi_align, output_size=(1, 1)), np.ones((2, 1, 2, 2)), [[2, 0, 0, 1, 1]])


@pytest.mark.parametrize(
    "read", [lambda x, i: F.embed(i, x), F.gather, lambda x, i: F.gather_nd(x, i[None])]
)
def test_repeated_reads_add_their_gradients(read, context):
    assert evaluate(read, [[1], [2], [3]], np.array([1, 1, 0, 1]))[1].tolist() == [[1], [3], [0]]


@pytest.mark.parametrize(
    ("write", "result", "gradient"),
    [
        (lambda x, i: F.scatter_add(np.zeros(3), i, x), [3, 3, 0], [1, 1, 1]),
        (lambda x, i: F.scatter_nd(x, i[None], (3,), add=True), [3, 3, 0], [1, 1, 1]),
        (lambda x, i: F.scatter_nd(x, i[None], (3,)), [3, 2, 0], [0, 1, 1]),
    ],
)
def test_repeated_writes(write, result, gradient, context):
    assert [a.tolist() for a in evaluate(write, THREE, np.array([1, 1, 0]))] == [result, gradient]


ROWS, IMAGES, LABELS = np.zeros((0, 3)), np.zeros((0, 2, 4, 4)), np.zeros((0, 1), int)
FILTERS, CHANNELS = np.ones((2, 2, 3, 3)), np.ones((1, 2, 1, 1))


@pytest.mark.parametrize(
    ("function", "inputs", "shape"),
    [
        (F.affine, [ROWS, np.ones((3, 2)), np.ones(2)], (0, 2)),
        (F.batch_matmul, [ROWS.T, ROWS], (3, 3)),
        (F.convolution, [IMAGES, FILTERS, np.ones(2)], (0, 2, 2, 2)),
        (F.deconvolution, [IMAGES, FILTERS], (0, 2, 6, 6)),
        (F.depthwise_convolution, [IMAGES, FILTERS[0]], (0, 2, 2, 2)),
        (partial(F.max_pooling, kernel=(2, 2)), [IMAGES], (0, 2, 2, 2)),
        (partial(F.interpolate, scale=(1.5, 2)), [IMAGES], (0, 2, 6, 8)),
        (
            partial(F.batch_normalization, mean=None, variance=None),
            [IMAGES, CHANNELS, CHANNELS],
            IMAGES.shape,
        ),
        (F.layer_normalization, [IMAGES, CHANNELS, CHANNELS], IMAGES.shape),
        (F.scaled_dot_product_attention, [IMAGES] * 3, IMAGES.shape),
        (F.softmax_cross_entropy, [ROWS, LABELS], (0, 1)),
        (F.embed, [LABELS, np.ones((3, 2))], (0, 1, 2)),
        (F.sort, [ROWS], (0, 3)),
        (F.mul2, [ROWS, np.ones((1, 3))], (0, 3)),
        (partial(F.norm, axis=0), [ROWS], (3,)),
    ],
)
def test_an_empty_batch_gives_only_zeros(function, inputs, shape, context):
    y, *gradients = evaluate(function, *inputs)
    assert y.shape == shape
    assert not any(array.any() for array in (y, *gradients))


SQUARES = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.affine(x, SQUARES, base_axis=3),
        lambda x: F.batch_matmul(x, x),
        lambda x: F.convolution(x, x, pad=(1, 1)),
        lambda x: F.max_pooling(x, (2, 2)),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.embed(np.array([1, 0, 1]), x),
        partial(F.cumsum, axis=2),
        F.softmax,
        F.sort,
    ],
)
def test_a_broadcast_input_acts_as_its_copy(function, axis, backend):
    shape = (2, 2, 4, 4)
    values = np.random.default_rng(0).standard_normal(shape, np.float32).take([0], axis)
    y, gradient = evaluate(lambda x: F.sin(function(F.broadcast(x, shape))), values)
    want, whole = evaluate(lambda x: F.sin(function(x)), np.broadcast_to(values, shape).copy())
    assert_close(y, want)
    assert_close(gradient, whole.sum(axis, keepdims=True), 1e-4)


@pytest.mark.parametrize("type_config", ["bfloat16", "half"])
def test_a_running_sum_of_floats_is_not_narrowed_on_its_way_to_an_index(type_config):
    lengths = nn.Variable.from_numpy_array(np.float32([2050, 302]))
    with nn.context_scope(nn.get_current_context().replace(type_config=type_config)):
        ends = F.gather(nn.Variable.from_numpy_array(np.arange(3000)), F.cumsum(lengths - 1))
    ends.forward()
    assert ends.d.tolist() == [2049, 2350]
