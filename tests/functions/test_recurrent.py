import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.ext_utils import get_extension_context
from tests.support.case import assert_close
from tests.support.plans import function_names, uncompiled_stages


def random(*shape):
    values = np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)
    return nn.Variable.from_numpy_array(values, need_grad=True)


def stage_counts(layer, states, steps):
    nn.clear_parameters()
    with nn.context_scope(get_extension_context("cpu")):
        y, *_ = layer(random(steps, 8, 16), *(random(1, 1, 8, 24) for _ in range(states)))
        step = nn.compile(F.sum(y * y), backward=True, skip=["epilogue", "bundle"])
    names = function_names(uncompiled_stages(step))
    return np.array([names.count("MatMul"), names.count("Generated")])


@pytest.mark.parametrize(("layer", "states"), [(PF.rnn, 1), (PF.lstm, 2), (PF.gru, 1)])
def test_a_step_is_one_product_and_one_loop_each_way(layer, states):
    added = stage_counts(layer, states, 7) - stage_counts(layer, states, 4)
    assert list(added) == [3 * 2, 3 * 2]


@pytest.mark.parametrize("output", [0, 1, 2])
def test_gradients_through_one_output_alone(output):
    arrays = [random(*shape).d for shape in [(2, 1, 2), (1, 1, 1, 2), (1, 1, 1, 2), (1, 4, 2, 4)]]
    report = nn.check_gradients(lambda *xs: F.lstm(*xs)[output], arrays, 2, max_elements=3)
    assert report.checked


def test_dropout_acts_between_layers_and_only_in_training():
    x, h = random(4, 3, 5), random(2, 1, 3, 5)
    plain, dropped = (PF.gru(x, h, num_layers=2, dropout=0.5, training=t) for t in (False, True))
    nn.forward_all([*plain, *dropped])
    assert_close(dropped[1].d[0], plain[1].d[0])
    assert dropped[0].d.all() and not np.allclose(dropped[0].d, plain[0].d, atol=1e-2)


def test_an_empty_batch_gives_zero_weight_gradients(context):
    y, _ = PF.rnn(random(2, 0, 3), random(1, 1, 0, 4))
    nn.compile([F.sum(y), y], backward=True)()
    assert y.d.shape == (2, 0, 4)
    assert not any(w.g.any() for w in nn.get_parameters().values())


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3), (1, 1, 3, 4), (1, 4, 9)], {}, "x must be"),
        ([(0, 3, 5), (1, 1, 3, 4), (1, 4, 9)], {}, "a step or more"),
        ([(2, 3, 5), (3, 4), (1, 4, 9)], {}, r"h has shape \(3, 4\), expected \(1, 1, 3, units\)"),
        ([(2, 3, 5), (1, 1, 3, 4), (1, 4, 8)], {}, r"weight_l0 has shape .* expected \(1, 4, 9\)"),
        ([(2, 3, 5), (2, 1, 3, 4), (1, 4, 9)], {"num_layers": 2}, "need weight"),
        ([(2, 3, 5), (1, 1, 3, 4), (1, 4, 9)], {"nonlinearity": "elu"}, "'tanh' or 'relu'"),
    ],
)
def test_bad_input_names_its_cause(shapes, options, message):
    with pytest.raises(ValueError, match=f"rnn: .*{message}"):
        F.rnn(*map(nn.Variable, shapes), **options)
