"""Which extension runs a function: chains, fallback, mixed contexts and going native."""

import sys
import warnings

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.plan import fallback
from nnlayers.runtime import runner, warm_up
from tests.support.case import assert_close
from tests.support.plans import extensions, function_names, node_names, stages
from tests.support.variables import leaf


class Reverse(nn.Function):
    """A function with a reference and no kernel."""

    def setup(self, inputs):
        return (nn.Spec(inputs[0].shape, inputs[0].dtype),)

    def forward(self, inputs, outputs):
        assert isinstance(inputs[0], np.ndarray)
        outputs[0][...] = inputs[0][::-1]

    def backward(self, grads, inputs, outputs):
        return (Reverse()(grads[0]),)


def test_a_gpu_step_warns_once_and_runs_the_function_on_the_host(cuda, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    nn.set_default_context(cuda.replace(fallback=True))
    x = leaf([0, 0, 0])
    y = Reverse()(x * x) * leaf([1, 2, 3], need_grad=False)
    step = nn.compile(y, backward=True)
    with pytest.warns(UserWarning, match="Reverse has no cuda kernel.*on the host") as caught:
        for x.d in np.arange(9, dtype=np.float32).reshape(3, 3):
            step()
            assert_close(y.d, x.d[::-1] ** 2 * [1, 2, 3])
            assert_close(x.g, 2 * x.d * [3, 2, 1])
        y.forward()
    assert len(caught) == 1
    assert function_names(stages(step)).count("Transfer") == 4


def test_the_cpu_falls_back_in_silence():
    nn.set_default_context(get_extension_context("cpu"))
    y = Reverse()(leaf([1, 2]))
    with warnings.catch_warnings(action="error"):
        nn.compile(y)()
    assert y.d.tolist() == [2, 1]


def test_fallback_can_be_refused(backend):
    y = Reverse()(leaf([1, 2]))
    for run in (nn.compile(y), y.forward):
        with pytest.raises(NotImplementedError, match=f"Reverse has no {backend.extension} kernel"):
            run()


def test_a_graph_mixes_extensions_and_types_without_a_warning(backend):
    x = leaf([1, 2, 3])
    h = x * x
    with nn.context_scope(get_extension_context("numpy", type_config="double")):
        h = F.log(h)
    y = h * x
    step = nn.compile(y, backward=True)
    with warnings.catch_warnings(action="error"):
        for x.d in np.arange(1, 10, dtype=np.float32).reshape(3, 3):
            step()
            assert_close(y.d, 2 * np.log(x.d) * x.d)
            assert_close(x.g, 2 * np.log(x.d) + 2)
    assert extensions(s for s in stages(step) if "Log" in node_names([s])) == {"numpy"}
    assert backend.extension in extensions(stages(step))


@pytest.mark.parametrize(("size", "first_native"), [(1 << 19, 3), (1 << 16, 8)])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_cpu_goes_native_as_work_repeats(size, first_native, rebuilt, monkeypatch):
    nn.set_default_context(get_extension_context("cpu"))
    plan_for, extensions = runner.plan_for, []

    def watched(*arguments):
        plan = plan_for(*arguments)
        extensions.append(plan.stages[0].extension)
        return plan

    monkeypatch.setattr(runner, "plan_for", watched)
    monkeypatch.setattr(warm_up, "_counts", {})
    x = leaf(np.ones(size))
    y, history = x * 3, []
    for _ in range(10):
        y = x * 3 if rebuilt else y
        y.forward()
        history.append(extensions[-1])
    assert history == ["numpy"] * first_native + ["cpu"] * (10 - first_native)
    assert (y.d == 3).all()


@pytest.mark.parametrize("name", ["cuda", "cudnn"])
def test_a_missing_cupy_is_one_error_that_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"needs CuPy.*pip install.*cuda13"):
        get_extension_context(name, device_id=7)
