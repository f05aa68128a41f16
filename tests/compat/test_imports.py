import functools
import importlib
import inspect
import logging
import sys
import types
from pathlib import Path

import nnabla
import numpy as np
import pytest

import nnlayers as nn
from nnlayers import compat
from nnlayers.compat.paths import SOURCES
from nnlayers.graph import extension


@pytest.mark.parametrize("path", SOURCES)
def test_every_module_imports_with_its_public_names(path):
    module = importlib.import_module(path)
    assert module.__name__ == path
    assert all(hasattr(module, name) for name in module.__all__)


def test_every_name_that_published_scripts_use_is_there():
    lines = Path(__file__).with_name("used_names.txt").read_text().splitlines()[1:]
    names = [f"{owner}.{name}" for owner, *listed in map(str.split, lines) for name in listed]
    assert len(names) > 200
    for name in names:
        functools.reduce(getattr, name.split(".")[1:], nnabla)


def test_both_names_are_one_thing():
    import nnabla.functions as F
    from nnabla.solver import Adam

    assert (nnabla.Variable, F.relu, Adam) == (nn.Variable, nn.functions.relu, nn.solvers.Adam)
    assert nnabla.utils.data_iterator.data_iterator is nn.data.data_iterator
    assert nnabla.__version__ == "1.39.0"
    names = {}
    exec("from nnabla.initializer import *", names)
    exec("from nnabla.utils.data_iterator import *", names)
    assert names["UniformInitializer"] is nn.initializer.UniformInitializer
    assert names["data_iterator_simple"] is nn.data.data_iterator_simple
    assert nnabla.function.PythonFunction is nn.function.PythonFunction
    assert nnabla._variable.Variable is nn.Variable


def test_replacing_the_generator_of_weights(monkeypatch):
    monkeypatch.setattr(nn.random, "prng", nn.random.prng)  # Restores it afterwards.
    nnabla.random.prng = np.random.RandomState(5)
    drawn = nnabla.initializer.NormalInitializer()((3,))
    np.testing.assert_allclose(drawn, np.random.RandomState(5).randn(3), rtol=1e-6)


def test_every_way_to_the_logger(capsys):
    import nnabla.logger as first
    from nnabla import logger as second
    from nnabla.logger import logger as third

    assert first is second is third is nnabla.logger
    assert first is logging.getLogger("nnabla")
    first.info("step %d", 3)
    assert capsys.readouterr().out.endswith("[INFO]: step 3\n")


@pytest.mark.parametrize(
    ("statement", "error", "name"),
    [
        ("import nnabla.models.imagenet", ImportError, "nnabla.models"),
        ("import nnabla_ext.opencl", ImportError, "nnabla_ext.opencl"),
        ("from nnabla.functions import unheard_of", ImportError, "nnabla.functions.unheard_of"),
        ("nnabla.graph_def", AttributeError, "nnabla.graph_def"),
        ("nnabla.plan", AttributeError, "nnabla.plan"),
    ],
)
def test_an_uncovered_name_says_so(statement, error, name):
    with pytest.raises(error, match=f"{name} is not covered by nnlayers"):
        exec(statement, {"nnabla": nnabla})


def test_install_comes_before_the_real_nnabla(monkeypatch):
    compat.install()
    monkeypatch.setitem(sys.modules, "nnabla", types.ModuleType("nnabla"))
    with pytest.raises(RuntimeError, match="already imported"):
        compat.install()


def test_extension_modules():
    import nnabla_ext.cpu
    import nnabla_ext.cudnn
    from nnabla.contrib.context import extension_context
    from nnabla.ext_utils import import_extension_module

    cpu = import_extension_module("cpu")
    assert cpu is nnabla_ext.cpu
    assert cpu.context(type_config="half") == extension_context("cpu", type_config="half")
    assert cpu.get_devices() == ["0"]
    cpu.synchronize(device_id="0")
    assert len(nnabla_ext.cudnn.get_devices()) == nnabla_ext.cudnn.get_device_count()


def test_every_listed_extension_imports_and_gives_its_context():
    names = nnabla.ext_utils.list_extensions()
    assert {"numpy", "cpu"} <= set(names)
    for name in names:
        assert nnabla.ext_utils.import_extension_module(name).context().extension == name


def test_another_packages_extension_imports(monkeypatch):
    monkeypatch.setitem(extension._BUILT_IN, "plain", "nnlayers.graph.extension:Extension")
    module = nnabla.ext_utils.import_extension_module("plain")
    assert module.context(type_config="half").type_config == "half"


def test_modules_that_a_module_imports():
    assert nnabla.initializer.random.prng is nn.random.prng
    assert nnabla.parametric_functions.F.relu is nn.functions.relu


def test_install_puts_back_numpy_s_names():
    assert np.alltrue([1]) and np.int is int
    assert np.in1d([[1, 2]], [2]).tolist() == [False, True]
    assert np.asfarray([1], int).dtype == np.float64


def test_assert_allclose_has_an_absolute_tolerance():
    nnabla.testing.assert_allclose([5e-7], [0])
    with pytest.raises(AssertionError):
        nnabla.testing.assert_allclose([5e-6], [0])


def test_function_api_passes_the_context():
    @importlib.import_module("nnabla.functions").function_api
    def layer(ctx, x, scale=2):
        return ctx, x * scale

    assert layer(3) == (nn.get_current_context(), 6)
    assert str(inspect.signature(layer)) == "(x, scale=2)"


def test_recompute_fn():
    assert nnabla.recompute_fn()(lambda x: x * 2)(nn.Variable()).recompute


def test_swapping_warns():
    with pytest.warns(UserWarning, match="does not swap"), nnabla.lms.SwapInOutScheduler(1, 2):
        pass
