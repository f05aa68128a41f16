import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.cpu.compare import check


@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize("pool", [F.max_pooling, F.average_pooling])
def test_overlapping_padded_windows(pool, channel_last):
    shape = (2, 9, 8, 70) if channel_last else (2, 3, 9, 8)
    check(lambda x: pool(x, (3, 2), (2, 1), False, (1, 1), channel_last), shape)


def test_second_order_picks_the_same_taps():
    def slope(x):
        return nn.grad([F.sum(F.max_pooling(x, (2, 2)) ** 3)], [x])[0]

    check(slope, (2, 3, 5, 6))


def test_nan_wins_and_the_first_of_equals_gets_the_gradient():
    values = np.array([[[[1, np.nan, 3, 3, -np.inf, -np.inf]]]], np.float32)
    x = nn.Variable.from_numpy_array(values, need_grad=True)
    y = F.max_pooling(x, (1, 2))
    nn.compile(y, backward=True)()
    np.testing.assert_array_equal(y.d.ravel(), [np.nan, 3, -np.inf])
    np.testing.assert_array_equal(x.g.ravel(), [0, 1, 1, 0, 1, 0])
