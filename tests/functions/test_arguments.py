"""Arguments in the forms that scripts give them."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from tests.support.variables import computed, leaf

X = np.float32([[1, 2, 3], [4, 5, 6]])


def test_the_ends_of_a_range_of_scales_may_come_in_either_order():
    one, other = (
        computed(F.image_augmentation(leaf(X), min_scale=low, max_scale=high, seed=1))
        for low, high in ((1, 2), (2, 1))
    )
    assert one.tolist() == other.tolist() != X.tolist()


def test_a_count_of_layers_may_be_a_float():
    x, h = leaf(X[None]), nn.Variable((2, 1, 2, 4))
    one, other = (computed(PF.gru(x, h, num_layers=n)[0]) for n in (2, 2.0))
    assert one.tolist() == other.tolist()


def test_an_iterator_is_read_once():
    assert computed(F.transpose(leaf(X), reversed(range(2)))).tolist() == X.T.tolist()
    assert computed(F.sum(leaf(X), (axis for axis in [1]))).tolist() == [6, 15]


@pytest.mark.parametrize("two", [np.array(2.0), np.float32([2]), np.int64(2)])
def test_an_array_of_one_element_is_a_number(two):
    assert computed(F.mul_scalar(leaf(X), two)).tolist() == (2 * X).tolist()
    assert computed(F.constant(two, (3,))).tolist() == [2, 2, 2]
