"""Products and lookups read 16-bit arrays as they are stored."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu.machine import has_fast_bfloat16
from nnlayers.ext_utils import get_extension_context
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


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [
        (1, 29, 150, 38),
        pytest.param(1, 9, 2, 3, marks=pytest.mark.slow),
        pytest.param(3, 20, 64, 130, marks=pytest.mark.slow),
        pytest.param(1, 70, 4200, 2300, marks=pytest.mark.slow),
        pytest.param(1, 12, 35, 33, marks=pytest.mark.slow),
    ],
)
def test_bfloat16_on_both_sides(batch, rows, depth, columns):
    # Sums of small integers are exact in float32, so only the result is rounded.
    rng = np.random.default_rng(0)
    shapes = (batch, depth, rows), (batch, columns, depth + 1), (batch, rows, columns)
    values, stored, dy = (rng.integers(-4, 5, shape).astype(np.float32) for shape in shapes)
    x, w = leaf(values.astype(bfloat16), need_grad=True), leaf(stored.astype(bfloat16))
    with nn.context_scope(get_extension_context("cpu", type_config="bfloat16", fallback=False)):
        y = x.swapaxes(1, 2) @ w[:, :, 1:].swapaxes(1, 2)
        step = nn.compile([F.sum(y * dy), y], backward=True)
        step()
    np.testing.assert_array_equal(y.d, (stored[:, :, 1:] @ values).mT.astype(bfloat16))
    np.testing.assert_array_equal(x.g.astype(bfloat16), (dy @ stored[:, :, 1:]).mT.astype(bfloat16))
    product = next(stage for stage in step._plan().stages if stage.function.name == "MatMul")
    assert (product.inputs[0].buffer.dtype == bfloat16) == (has_fast_bfloat16() and depth % 2 == 0)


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


@pytest.mark.slow
def test_backward_reads_the_weights_that_forward_read():
    stored, (values,) = weights((40, 20), bfloat16), draw((2, 20))
    w, x = leaf(stored), leaf(values, need_grad=True)
    loss = F.sum(x @ w.T)
    for _ in range(3):  # The later ones have a joint plan.
        w.d = stored
        loss.forward(clear_no_need_grad=True)
        w.d = -stored
        x.grad.zero()
        loss.backward(clear_buffer=True)
        assert_close(x.g, np.ones((2, 40)) @ stored.astype(float), 1e-5)
