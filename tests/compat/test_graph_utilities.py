import nnabla
import numpy as np
import pytest
from nnabla import backward_functions
from nnabla.function import PythonFunction
from nnabla.utils import rnn
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.variables import computed


class Power(PythonFunction):
    def __init__(self, n):
        self.args = {"n": n}

    def setup_impl(self, inputs, outputs):
        outputs[0].reset_shape(inputs[0].shape, True)

    def forward_impl(self, inputs, outputs):
        outputs[0].d = inputs[0].d ** self.args["n"]

    def backward_impl(self, inputs, outputs, propagate_down, accum):
        inputs[0].g = 7  # Wrong on purpose, to tell it from the rule.


def new_rule(grad_inputs, inputs, input_shapes, outputs, output_shapes, n):
    return grad_inputs[0] * n * inputs[0] ** (n - 1)


def old_rule(inputs, n):
    return inputs[0] * n * inputs[1] ** (n - 1)


@pytest.mark.parametrize("rule", [new_rule, old_rule])
def test_a_registered_rule_serves_grad_alone(rule, monkeypatch):
    monkeypatch.setattr(backward_functions._sources()[0], "registry", {})
    backward_functions.register("Power", rule)
    x = nnabla.Variable.from_numpy_array(np.float32([2]), need_grad=True)
    y = Power(3)(x)
    (second,) = nnabla.grad(nnabla.grad([y], [x]), [x])
    assert_allclose(computed(second), [12])
    y.forward()
    y.backward()
    assert_array_equal(x.g, [7])


@pytest.mark.parametrize("batch_first", [False, True])
def test_sequences_are_packed_and_come_back_in_their_order(batch_first):
    sequences = [nnabla.Variable.from_numpy_array(np.float32(s)) for s in ([1], [2, 3, 4], [5, 6])]
    with nnabla.auto_forward():
        packed = rnn.pack_sequence(sequences, batch_first, enforce_sorted=False)
        padded, lengths = rnn.pad_packed_sequence(packed, batch_first, padding_value=-1)
    assert_array_equal(packed.data.d, [2, 5, 1, 3, 6, 4])
    assert_array_equal(
        padded.d if batch_first else padded.d.T, [[1, -1, -1], [2, 3, 4], [5, 6, -1]]
    )
    assert_array_equal(lengths.d, [1, 3, 2])
