"""Contexts and modes, within one thread and across two."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from tests.support.variables import computed, leaf, run


def typed(type_config):
    return nn.context_scope(get_extension_context("numpy", type_config=type_config))


def test_a_node_and_its_gradient_keep_the_context_that_built_it():
    x = leaf([1])
    with typed("double"):
        y = (x + 1e-12) * x
    (gradient,) = nn.grad(y, x)
    assert computed(y) == 1 + 1e-12
    assert_allclose(computed(gradient), 2 + 1e-12, rtol=1e-15)
    assert computed(y * 1).dtype == np.float32


@pytest.mark.parametrize("type_config", ["half", "bfloat16"])
def test_16_bit_values_with_float32_parameters_and_sums(type_config):
    with typed(type_config):
        hidden = PF.affine(leaf([[1, 2]], need_grad=False), 2)
        y = F.sum(hidden)
    run(y)
    w = nn.get_parameters()["affine/W"]
    assert hidden.d.itemsize == hidden.g.itemsize == 2
    assert y.d.dtype == w.d.dtype == w.g.dtype == np.float32


def test_a_scope_ends_with_its_block_even_after_an_error():
    before = nn.get_current_context()
    with pytest.raises(KeyError), typed("half"), nn.auto_forward(), nn.parameter_scope("inner"):
        raise KeyError
    assert nn.get_current_context() is before
    assert not nn.get_auto_forward()
    assert list(nn.get_current_parameter_scope()) == ["inner"]


def test_fields():
    context = nn.Context(["numpy:half"], "CpuArray", 1)
    assert (context["device_id"], context.backend) == ("1", ["numpy:half"])


def test_bad_contexts_name_the_choices():
    with pytest.raises(ValueError, match=r"choose from .*cuda"):
        get_extension_context("tpu")
    with pytest.raises(ValueError, match=r"choose from .*bfloat16"):
        get_extension_context("numpy", type_config="float8")
    with pytest.raises(TypeError, match="get_extension_context"):
        nn.set_default_context("cpu")


def test_a_new_thread_starts_from_the_default_and_cannot_change_it():
    default = nn.get_current_context()

    def work():
        seen = nn.get_current_context()
        nn.set_default_context(get_extension_context("numpy", type_config="half"))
        return seen

    with typed("double"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is default
    assert nn.get_current_context() is default


def test_two_threads_train_under_their_own_contexts_and_scopes():
    def train(name, type_config, auto, wait=lambda: None):
        with typed(type_config), nn.parameter_scope(name), nn.auto_forward(auto):
            wait()
            x = leaf([[1, 2], [3, -1]], need_grad=False)
            y = PF.affine(x, 2, w_init=np.eye(2))
            loss = F.mean((F.tanh(y) - 0.5) ** 2)
            wait()
            solver = S.Adam(0.1)
            solver.set_parameters(nn.get_parameters())
            for _ in range(10):
                wait()
                solver.zero_grad()
                loss.forward(clear_no_need_grad=True)
                loss.backward(clear_buffer=True)
                solver.update()
            return loss.d.copy()

    wait = threading.Barrier(2, timeout=60).wait
    with ThreadPoolExecutor(2) as pool:
        a = pool.submit(train, "a", "double", True, wait)
        b = pool.submit(train, "b", "float", False, wait)
    assert list(map(str, sorted(nn.get_parameters()))) == [
        f"{scope}/affine/{name}" for scope in "ab" for name in "Wb"
    ]
    assert (a.result().dtype, b.result().dtype) == (np.float64, np.float32)
    assert a.result() == train("c", "double", True)
    assert b.result() == train("d", "float", False)


def test_an_unknown_option_warns():
    with pytest.warns(UserWarning, match="did you mean deterministic="):
        get_extension_context("numpy", determinstic=True)
    with pytest.warns(UserWarning, match="dtype= is ignored: .*type_config") as caught:
        get_extension_context("numpy", dtype="half")
    assert len(caught) == 1
