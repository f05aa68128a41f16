"""Arguments in the forms that scripts give them."""

import numpy as np
import pytest

import nnlayers.functions as F
from tests.support.variables import computed, leaf

X = np.float32([[1, 2, 3], [4, 5, 6]])


def test_an_iterator_is_read_once():
    assert computed(F.transpose(leaf(X), reversed(range(2)))).tolist() == X.T.tolist()
    assert computed(F.sum(leaf(X), (axis for axis in [1]))).tolist() == [6, 15]


@pytest.mark.parametrize("two", [np.array(2.0), np.float32([2]), np.int64(2)])
def test_an_array_of_one_element_is_a_number(two):
    assert computed(F.mul_scalar(leaf(X), two)).tolist() == (2 * X).tolist()
    assert computed(F.constant(two, (3,))).tolist() == [2, 2, 2]
