import pytest

import nnlayers.functions as F
from tests.cpu.compare import check


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (1, 300, 257), (100, 1100, 130), (530, 9, 10)]
)
def test_edges_slabs_and_packing(rows, depth, columns):
    check(F.affine, (rows, depth), (depth, columns))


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
