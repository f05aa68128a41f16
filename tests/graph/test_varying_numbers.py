"""Under auto_forward, a Python number that changes at each step becomes an operand of one plan."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.plan.trace import Trace
from nnlayers.runtime import varying
from tests.support.case import assert_close
from tests.support.variables import leaf

STEPS = 8


@pytest.fixture(autouse=True)
def eager(fresh_state):
    nn.set_auto_forward(True)
    varying.set_record({})


@pytest.mark.parametrize("style", ["clears", "keeps", "reads first"])
def test_a_step_is_replayed_with_its_new_numbers(style, monkeypatch, context):
    w, values = leaf([1, 2]), np.array([1, 2])
    for step in range(STEPS):
        if step == STEPS - 2:
            monkeypatch.setattr(Trace, "__init__", lambda *_: pytest.fail("traced again"))
        beta, count = step / 7, step + 1
        loss = F.sum(w * w * beta + (beta - w) * 3) / count
        if style == "reads first":
            loss.item()
        w.grad.zero()
        loss.backward(clear_buffer=style == "clears")
        assert_close(loss.item(), np.sum(values**2 * beta + (beta - values) * 3) / count)
        assert_close(w.g, (2 * values * beta - 3) / count)
    assert (loss.parent.name, len(loss.parent.inputs)) == ("MulScalar", 1)
    assert loss.parent.arguments["val"] == 1 / STEPS


def test_a_number_may_start_to_change_once_its_step_is_replayed():
    x = leaf([1.0])
    pairs = [(2, 3)] * 5 + [(2, 4)] * 5 + [(5, 4), (2, 3)]
    assert [(x * a + b).item() for a, b in pairs] == [a + b for a, b in pairs]


@pytest.mark.parametrize("type_config", ["half", "float", "double"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: x * 1e4 * (number * 1e-8),
        lambda x, number: F.abs(x) ** number,
        lambda x, number: F.leaky_relu(x, number),
        lambda x, number: F.where(x > number, x, F.maximum_scalar(x, -number)),
        lambda x, number: F.cast(x, np.int64) * number + F.cast(x, np.int64) * int(number * 9) + x,
    ],
)
def test_it_gives_what_a_static_graph_gives(call, type_config):
    nn.set_default_context(get_extension_context("numpy", type_config=type_config))
    for number in (0.3, 1.7, 2.1):
        x = leaf([-2, -0.5, 1, 2])
        y = call(x, number)
        y.backward()
    with nn.auto_forward(False):
        same = leaf(x.d)
        expected = call(same, number)
    expected.forward()
    expected.backward()
    tolerance = 4 * np.finfo(expected.dtype).eps
    assert y.dtype == expected.dtype
    np.testing.assert_allclose([y.d, x.g], [expected.d, same.g], tolerance)


def test_a_whole_number_stays_exact_beside_integers():
    x = nn.Variable.from_numpy_array(np.int64([1]))
    assert [(x + 2**60 + i).item() - 2**60 for i in range(4)] == [1, 2, 3, 4]


def test_a_checkpoint_keeps_which_numbers_have_varied(tmp_path):
    w, solver = nn.parameter.get_parameter_or_create("w", (2,)), S.Sgd()
    solver.set_parameters({"w": w})
    for beta in (0.1, 0.2):
        F.sum((w + 3) * beta).backward()
    record = varying.get_record()
    nn.save_checkpoint(tmp_path / "run", [solver])
    varying.set_record({})
    nn.load_checkpoint(tmp_path / "run", [solver])
    assert varying.get_record() == record
    assert [[bits is None for bits in seen] for seen in record.values()] == [[False, True]]
