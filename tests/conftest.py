import functools
import gc
import os

# Test workers already fill the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# The programs that tests start import this checkout too, and would each compile it anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH")])
)

import pytest

import nnlayers as nn
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.function import Function
from nnlayers.runtime import plans, runner


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--emulate", action="store_true", help="with no GPU, run the cuda tests on the emulator"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        parts = (part for p in parameters for part in (p if isinstance(p, tuple) else [p]))
        names = {*item.fixturenames, *(part for part in parts if isinstance(part, str))}
        if names & {"gpu", "cuda", "cudnn"}:
            item.add_marker(pytest.mark.gpu)
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def pytest_collection_finish():
    gc.freeze()  # Or else every full collection would walk the thousands of tests.
    gc.set_threshold(10_000)  # Graphs are many small objects, and the default walks them often.


@functools.cache
def has_gpu():
    try:
        get_extension_context("cuda")
    except Exception:
        return False
    return True


def enter(request, extension, **options):
    """Make `extension` the default context for one test, or skip the test."""
    if extension in ("cuda", "cudnn") and not has_gpu():
        if extension == "cudnn" or not request.config.getoption("--emulate"):
            pytest.skip("needs a GPU")
        request.getfixturevalue("emulator")
    context = get_extension_context(extension, **options)
    nn.set_default_context(context)
    return context


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(plans, "_families", plans.Recent(1024))
    nn.set_default_context(get_extension_context("numpy"))
    nn.set_auto_forward(False)
    nn.clear_parameters()
    nn.seed(0)


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def context(request):
    """Each extension in turn. None may fall back to the reference."""
    return enter(request, request.param, fallback=False)


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    """Each extension that has kernels of its own."""
    return enter(request, request.param, fallback=False)


@pytest.fixture
def cuda(request):
    return enter(request, "cuda", fallback=False)


@pytest.fixture
def cudnn(request):
    return enter(request, "cudnn", fallback=False)


@pytest.fixture
def gpu(request):
    """`cuda` on a real GPU only."""
    if not has_gpu():
        pytest.skip("needs a GPU")
    return enter(request, "cuda", fallback=False)


@pytest.fixture
def emulator():
    from tests.support.emulator import emulated_gpu

    with emulated_gpu():
        yield


@pytest.fixture
def uncompiled_cpu(monkeypatch):
    """The `cpu` extension plans as for hot work, but every stage runs on its reference."""
    nn.set_default_context(get_extension_context("cpu"))
    monkeypatch.setattr(Function, "_candidates", lambda self, chain: iter(()))
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    monkeypatch.setattr(runner, "_WARM_RUNS", 0)
    monkeypatch.setattr(runner, "_WARM_ELEMENTS", 0)
