"""The literal values are those of nnabla 1.39, from the same seed."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.initializer as I
from tests.support.case import assert_close


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [
        (I.ConstantInitializer(2), [2, 2]),
        (I.NormalInitializer(2), [3.24869, -1.22351]),
        (I.UniformInitializer((-(3**0.5), 3**0.5)), [-0.287444]),
        (I.UniformIntInitializer(), [[5, 8, 9], [5, 0, 0]]),
        (I.RangeInitializer(1, 2), [[1, 3, 5], [1, 3, 5]]),
        (I.OrthogonalInitializer(), [0.8953, -0.33718, -0.29111]),
    ],
)
def test_values_from_a_seed(initializer, expected):
    nn.seed(1)
    assert_close(initializer(np.shape(expected)), expected)


@pytest.mark.parametrize("shape", [(3, 2, 4), (7, 3), (4, 4)])
def test_orthogonal(shape):
    matrix = I.OrthogonalInitializer(gain=2)(shape).reshape(shape[0], -1)
    assert_close(np.linalg.svd(matrix, compute_uv=False), [2] * min(matrix.shape))


def test_an_own_generator_leaves_the_shared_one_alone():
    expected = I.NormalInitializer()((3,))
    nn.seed(0)
    I.NormalInitializer(rng=np.random.RandomState(5))((3,))
    assert_close(I.NormalInitializer()((3,)), expected)


def test_weight_normalization_scale_of_a_computed_weight():
    w = nn.Variable.from_numpy_array(np.float32([[3, 0], [4, 1]])) * 2
    assert_close(I.WeightNormalizationScaleInitializer(w, dim=1)((2,)), [10, 2])


@pytest.mark.parametrize(("asked", "shape"), [((2, 3), (3,)), (None, (3,)), ((1, 3), (1, 3))])
def test_weight_normalization_scale_takes_its_size_from_the_weight(asked, shape):
    w = nn.Variable.from_numpy_array(np.ones((2, 3)))
    assert I.WeightNormalizationScaleInitializer(w, dim=1)(asked).shape == shape


def test_limits():
    deviations = (
        I.calc_normal_std_he_forward,
        I.calc_normal_std_he_backward,
        I.calc_normal_std_glorot,
    )
    assert_close([f(3, 5, (2, 2)) ** -2 for f in deviations], [6, 10, 16])
    assert_close([f(3, 5, 4) ** -2 for f in deviations], [6, 10, 16])
    assert_close(I.calc_uniform_lim_glorot(3, 5, (2, 2)), [-0.4330127, 0.4330127])
