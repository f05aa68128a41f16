import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.initializer import ConstantInitializer
from tests.parametric_functions.calls import CALLS, IMAGES, RECORDED, STEPS, build, observe, values
from tests.support.case import assert_close

NNABLA = json.loads(RECORDED.read_text())
variable = nn.Variable.from_numpy_array


def computed(y):
    y.forward()
    return y.d


def shapes():
    return {name: x.shape for name, x in nn.get_parameters(grad_only=False).items()}


@pytest.mark.parametrize("layer", CALLS)
def test_parameters_and_outputs_are_nnablas(layer):
    found, expected = observe(nn, layer), NNABLA[layer]
    assert [row[:3] for row in found] == [row[:3] for row in expected]
    assert_allclose([row[3] for row in found], [row[3] for row in expected], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", CALLS)
def test_a_fixed_second_call_shares_the_parameters_and_trains_none(layer):
    build(nn, layer)
    first, trainable = nn.get_parameters(grad_only=False), list(nn.get_parameters())
    assert not any(y.need_grad for y in build(nn, layer, fix_parameters=True))
    assert nn.get_parameters(grad_only=False) == first
    assert list(nn.get_parameters()) == trainable


def test_channel_last_weights():
    x = variable(IMAGES)
    PF.convolution(x, 4, (3, 1), group=2, channel_last=True, with_bias=False)
    PF.deconvolution(x, 4, (3, 1), group=2, channel_last=True, with_bias=False)
    assert shapes() == {"conv/W": (4, 3, 1, 3), "deconv/W": (6, 3, 1, 2)}


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, kernel: PF.convolution(x, 6, kernel),
        lambda x, kernel: PF.deconvolution(x, 6, kernel),
        PF.depthwise_convolution,
        PF.depthwise_deconvolution,
        lambda x, kernel: PF.svd_convolution(x, 6, kernel, 2),
        lambda x, kernel: PF.cpd3_convolution(x, 6, kernel, 2, max_iter=1),
    ],
)
def test_one_kernel_size_serves_every_axis(layer):
    x = variable(IMAGES)
    assert_close(computed(layer(x, 3)), computed(layer(x, (3, 3))))


def test_given_values_pass_through_apply():
    w, x = values(8, 5), variable(STEPS)
    y = PF.affine(x, 5, w_init=w, b_init=ConstantInitializer(2), apply_w=F.abs, apply_b=F.exp)
    assert_close(computed(y), STEPS.reshape(3, 8) @ abs(w) + np.exp(2))


def test_a_quantized_layer_keeps_the_weights_that_it_used():
    w = values(8, 5)
    y = PF.fixed_point_quantized_affine(variable(STEPS), 5, w_init=w, delta_w=0.5, name="q")
    y.forward()
    stored = nn.get_parameters(grad_only=False)
    assert_close(stored["q/fp_quantized_affine/W"].d, w)
    assert_close(stored["q/fp_quantized_affine/W_q"].d, np.round(2 * w) / 2)


@pytest.mark.parametrize(
    ("layer", "start"), [(PF.svd_convolution, "uv_init"), (PF.cpd3_convolution, "oik_init")]
)
def test_factors_reproduce_a_weight_of_their_rank(layer, start):
    w = np.einsum("or,ir,hwr->oihw", values(6, 2), values(4, 2), values(3, 2, 2))
    x = variable(IMAGES)
    y = layer(x, 6, (3, 2), 2, pad=(1, 1), **{start: w})
    assert_close(computed(y), computed(F.convolution(x, variable(w), pad=(1, 1))), 1e-3)


def test_a_measured_range_follows_the_input_and_is_not_trained():
    PF.min_max_quantize(variable(STEPS), decay=0.5, x_min_max=True, ema=True).forward()
    highest = nn.get_parameters(grad_only=False)["min_max_quantize/qr_max"]
    assert_allclose(highest.d, (6 + STEPS.max()) / 2, rtol=1e-6)
    assert not nn.get_parameters()


def test_rms_normalization():
    y = PF.rms_normalization(variable(STEPS), param_init={"gamma": ConstantInitializer(3)})
    assert shapes() == {"rms_normalization/gamma": (1, 1, 4)}
    assert_close(computed(y), 3 * STEPS / np.sqrt(np.mean(STEPS**2, -1, keepdims=True)))


@pytest.mark.parametrize("layer", [PF.rnn, PF.gru, PF.lstm])
def test_recurrent_layers_take_their_depth_from_h(layer):
    x, h = variable(np.ones((5, 3, 2))), variable(np.ones((3, 2, 3, 4)))
    states = [h, h] if layer is PF.lstm else [h]
    implied = layer(x, *states, bidirectional=True)[0]
    stated = layer(x, *states, num_layers=3, bidirectional=True)[0]
    nn.forward_all([implied, stated])
    np.testing.assert_array_equal(implied.d, stated.d)
    with pytest.warns(UserWarning, match="num_layers is 2, .* there are 3"):
        assert layer(x, *states, num_layers=2, bidirectional=True)[1].shape == (3, 2, 3, 4)


def test_an_lstm_cell_carries_its_state_until_reset():
    cell, x = PF.LSTMCell(2, 3, name="cell"), variable(STEPS[0])
    first, second = cell(x), cell(x)
    zeros = nn.Variable((2, 3))
    state = PF.lstm_cell(x, zeros, zeros, 3, name="cell")
    assert_close(computed(second), computed(PF.lstm_cell(x, *state, 3, name="cell")[0]))
    cell.reset_state()
    assert_close(computed(cell(x)), computed(first))


def test_a_layer_of_ones_own():
    @PF.parametric_function_api("gain")
    def gain(x, start=1.0):
        return x * PF.get_parameter_or_create("g", (), ConstantInitializer(start))

    assert_close(computed(gain(variable(STEPS), 2.0, "first")), 2 * STEPS)
    assert shapes() == {"first/gain/g": ()}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: PF.affine(x, 3, base_axis=4), "base_axis"),
        (lambda x: PF.affine(x, 3, w_init=np.ones((2, 2))), r"\(2, 2\)"),
        (lambda x: PF.convolution(x, 6, (3, 3), group=3), "group 3 must divide"),
        (lambda x: PF.convolution(x, 6, (3,)), r"kernel, .* must have 2 entries .* got \(3,\)"),
        (lambda x: PF.depthwise_convolution(x, (3, 0)), "kernel, .* of at least 1"),
        (lambda x: PF.deconvolution(x, 6, (3, 3), base_axis=3), "no spatial axis"),
        (lambda x: PF.depthwise_deconvolution(x, (3, 3), divisor=3), "divisor 3 must divide 4"),
        (lambda x: PF.batch_normalization(x, axes=[4]), "axes"),
        (lambda x: PF.svd_affine(x, 3, r=4), "between 1 and 3, got 4"),
        (lambda x: PF.svd_affine(x, 3, 2, uv_init=np.ones((3, 3))), r"expected \(120, 3\)"),
        (lambda x: PF.lstm_cell(x, x, x, 3), r"must be \(B, I\)"),
    ],
)
def test_bad_input_names_its_cause_and_makes_no_parameter(call, message):
    with pytest.raises(ValueError, match=message):
        call(variable(IMAGES))
    assert not shapes()
