"""Products and lookups read 16-bit arrays as they are stored."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nnlayers as nn
import nnlayers.functions as F
from tests.cpu.compare import check, draw
from tests.support.case import assert_close

NARROW = [bfloat16, np.float16]
leaf = nn.Variable.from_numpy_array


def weights(shape, dtype):
    return np.random.default_rng(2).normal(size=shape).astype(dtype)


def run_without_a_copy(outputs, w, **options):
    step = nn.compile(outputs, **options)
    step()
    # A product's own scratch may have any size.
    others = [stage for stage in step._plan().stages if stage.function.name != "MatMul"]
    assert w.size not in [ref.buffer.size for stage in others for ref in stage.outputs]


def check_product(dtype, rows, depth, columns):
    """The forward reads the weights along their depth, and the backward across it."""
    stored, (values, dy) = weights((columns, depth), dtype), draw((rows, depth), (rows, columns))
    x, w = leaf(values, need_grad=True), leaf(stored)
    y = x @ w.T + 1
    run_without_a_copy([F.sum(y * dy), y], w, backward=True)
    assert_close(y.d, values @ stored.astype(float).T + 1, 1e-5)
    assert_close(x.g, dy @ stored.astype(float), 1e-5)


@pytest.mark.parametrize(("dtype", "rows"), [(bfloat16, 1), (np.float16, 29)])
def test_a_product_and_its_gradient(dtype, rows):
    check_product(dtype, rows, 150, 37)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("rows", [1, 3, 8, 9, 70])
@pytest.mark.parametrize(("depth", "columns"), [(5, 2), (64, 384), (2100, 131)])
def test_edges_and_slabs(dtype, rows, depth, columns):
    check_product(dtype, rows, depth, columns)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NARROW)
def test_every_bit_pattern_widens_exactly(dtype):
    stored = np.arange(1 << 16, dtype=np.uint16).view(dtype)[None]
    y = leaf(np.ones((1, 1), np.float32)) @ leaf(stored)
    nn.compile(y)()
    np.testing.assert_array_equal(y.d, stored.astype(np.float32))


def test_batches_of_windows_on_the_left():
    stored, (values,) = weights((2, 21, 40), bfloat16), draw((2, 37, 1))
    w = leaf(stored)
    window = w[:, 1:, 3:]
    y = window @ leaf(values)
    run_without_a_copy(y, window)
    assert_close(y.d, stored[:, 1:, 3:].astype(float) @ values, 1e-5)


def test_a_lookup_converts_only_its_rows():
    stored = weights((11, 3, 2), bfloat16)
    table = leaf(stored)
    y = F.embed(leaf(np.array([7, 0, 7])), table)
    run_without_a_copy(y, table)
    assert y.d.dtype == np.float32
    np.testing.assert_array_equal(y.d, stored[[7, 0, 7]].astype(np.float32))


@pytest.mark.slow
def test_trained_and_tied_weights_keep_their_gradients():
    def model(table, index):
        return F.tanh(F.embed(index, table)) @ table.T

    check(model, weights((23, 18), np.float16), np.array([4, 22, 4]))


@pytest.mark.slow
def test_a_product_reads_what_was_assigned_before_it():
    stored, (values,) = weights((40, 20), bfloat16), draw((1, 20))
    w, x = leaf(stored), leaf(values)
    before = x @ w.T
    doubled = F.assign(w, F.cast(w * 2, bfloat16))
    after = x @ w.T
    nn.compile([before, doubled, after])()
    assert_close(before.d, values @ stored.astype(float).T, 1e-5)
    assert_close(after.d, 2 * before.d, 1e-5)
