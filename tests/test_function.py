import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.function import PythonFunction
from tests.support.case import assert_close


class Product(PythonFunction):
    """`a * b` through NdArrays, and `sum(a)` through NumPy."""

    def min_outputs(self):
        return 2

    def setup_impl(self, inputs, outputs):
        outputs[0].reset_shape(inputs[0].shape, True)

    def forward_impl(self, inputs, outputs):
        outputs[0].data.copy_from(inputs[0].data * inputs[1].data)
        outputs[1].d = inputs[0].d.sum()

    def backward_impl(self, inputs, outputs, propagate_down, accum):
        self.asked = propagate_down
        if propagate_down[0]:
            inputs[0].g = outputs[0].g * inputs[1].d + outputs[1].g
        if propagate_down[1]:
            inputs[1].grad += outputs[0].grad * inputs[0].data


def leaves():
    return (nn.Variable.from_numpy_array(np.float32(v), need_grad=True) for v in ([1, 2], [3, 4]))


@pytest.mark.parametrize("compiled", [False, True])
def test_values_and_gradients_between_other_functions(context, compiled):
    a, b = leaves()
    product, total = Product()(a * 2, b)
    loss = F.sum(product * a) + total
    step = nn.compile(loss, backward=True)
    for a.d in np.float32([[1, 2], [5, 6], [0, -1], [2, 2]]):
        if compiled:
            step()
        else:
            a.grad.zero(), b.grad.zero()
            loss.forward(clear_no_need_grad=True)
            loss.backward(clear_buffer=True)
        assert_close(loss.d, np.sum(2 * a.d**2 * b.d + 2 * a.d))
        assert_close([a.g, b.g], [4 * a.d * b.d + 2, 2 * a.d**2])


def test_propagate_down_follows_later_changes():
    (a, b), function = leaves(), Product()
    y, _ = function(a, b)
    for b.need_grad in (False, True):
        y.forward()
        y.backward()
        assert function.asked == [True, b.need_grad]
    assert y.parent.name == "Product"


def test_ndarrays_run_at_once():
    a, b = leaves()
    assert_close(Product()(a.data, b.data)[0].data, [3, 8])


def test_a_write_to_a_leaf_is_refused_since_it_would_be_lost():
    class Counting(Product):
        def forward_impl(self, inputs, outputs):
            inputs[0].data.cast(np.float16)
            inputs[1].d += 1
            super().forward_impl(inputs, outputs)

    a, b = nn.Variable.from_numpy_array(np.float32([0.1, np.nan])), nn.Variable((2,))
    with pytest.raises(RuntimeError, match=r"Counting.forward_impl changed input 1.*F.assign"):
        Counting()(a, b)[0].forward()
    y, _ = Counting()(a, b + 1)  # An intermediate may serve as scratch.
    y.forward()
    assert y.d[0] == pytest.approx(0.2, rel=1e-3)


def test_second_order_is_refused():
    a, b = leaves()
    with pytest.raises(NotImplementedError, match="no second-order gradient"):
        nn.grad(nn.grad(Product()(a, b)[0], a), b)


def test_recompute_fn_marks_only_the_results_inside():
    a, _ = leaves()
    layer = nn.recompute_fn()(lambda x: F.sin(x))
    assert [layer(a).recompute, layer(a).recompute, F.sin(a).recompute] == [True, True, False]
