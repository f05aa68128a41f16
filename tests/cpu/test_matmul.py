from unittest import mock

import numpy as np
import pytest

import nnlayers.functions as F
from nnlayers.cpu import matmul
from nnlayers.runtime import plans
from tests.cpu.compare import check
from tests.plan.test_random_graphs import seeds


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (1, 300, 257), (100, 1100, 130), (530, 9, 10)]
)
def test_edges_slabs_and_packing(rows, depth, columns):
    check(F.affine, (rows, depth), (depth, columns))


@pytest.mark.parametrize("seed", seeds(1, 16))
def test_panels_that_share_slabs_of_a_large_left_operand(seed, monkeypatch):
    limits = ("_LARGE_BYTES", "_LARGE_PACKED_BYTES", "_LEAST_EFFICIENCY")
    for name, value in {**dict.fromkeys(limits, 0), "_SHALLOW_SLAB": 40}.items():
        monkeypatch.setattr(matmul, name, value)
    monkeypatch.setattr(plans, "_plans", plans.Recent(4))
    rng = np.random.default_rng(seed)
    batch, rows, depth, columns = map(int, rng.integers((1, 130, 1, 270), (3, 700, 150, 400)))

    def product(a, b, bias):
        return F.batch_matmul(a, b, transpose_a=seed % 2 == 0) * bias

    left = (depth, rows) if seed % 2 == 0 else (rows, depth)
    with mock.patch.object(matmul, "_grouped_panels", wraps=matmul._grouped_panels) as grouping:
        check(product, (batch, *left), (batch, depth, columns), (columns,))
    assert grouping.called


def test_batches_of_transposed_windows():
    def product(a, b):
        return F.batch_matmul(a[:, 1:, 2:], b[:, :, 1:], transpose_a=True, transpose_b=True)

    check(product, (3, 21, 152), (3, 70, 21))


def test_bias_residual_and_activation_are_absorbed():
    def layer(x, w, b, skip):
        return F.sum(F.tanh(F.affine(x, w, b) * 0.25 + skip), axis=0) ** 2

    check(layer, (13, 5), (5, 35), (35,), (13, 35))
    functions = check(
        lambda x, w, b: F.affine(F.relu(F.affine(x, w, b)), w), (9, 20), (20, 20), (20,)
    )
    assert any(getattr(function, "epilogue", None) for function in functions)


def test_float64():
    check(F.affine, (37, 50), (50, 19), (19,), type_config="double", tolerance=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("type_config", ["float", "double"])
@pytest.mark.parametrize("rows", [1, 4, 8])
def test_few_rows_by_transposed_windows(rows, type_config):
    def product(a, b, bias):
        return F.relu(F.batch_matmul(a[:, :, 2:], b[:, 1:, 1:], transpose_b=True) + bias)

    check(product, (3, rows, 72), (3, 38, 71), (37,), type_config=type_config)
