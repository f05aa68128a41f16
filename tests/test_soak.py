"""Long runs leave memory flat, and neither threads nor processes disturb each other."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu import library
from nnlayers.ext_utils import get_extension_context
from nnlayers.runtime import cache
from tests.support import soak

MIB = 1 << 20
#: How much each measure may grow over the last quarter of a run.
FLAT = {
    "objects": 400,
    "host bytes": 2 * MIB,
    "libraries": 0,
    "device arrays' bytes": 0,
    "device pool's bytes": 0,
    "other device bytes": 4 * MIB,
}
#: The batch itself grows, and what a full cache holds is replaced by things of other sizes.
FLAT_IN_BATCH_SIZES = FLAT | {
    "objects": 10_000,
    "host bytes": 16 * MIB,
    "libraries": 100,
    "device arrays' bytes": 4 * MIB,
    "device pool's bytes": 80 * MIB,
    "other device bytes": 16 * MIB,
}
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(params=["cpu", "cuda"])
def extension(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def start(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    folder, environment = Path(__file__).parents[1], os.environ | variables
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def printed(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def assert_flat(allowed, *arguments):
    quarters = json.loads(printed(start("-m", "tests.support.soak", *arguments)))
    print(*quarters, sep="\n")
    before, after = quarters[-2:]
    growth = {name: after[name] - before[name] for name in after.keys() & allowed.keys()}
    assert not {name: more for name, more in growth.items() if more > allowed[name]}


@needs_proc
@pytest.mark.parametrize("count", [4000, slow(100_000)])
def test_compiled_steps(extension, count):
    assert_flat(FLAT, "steps", extension, count)


@needs_proc
@pytest.mark.parametrize("count", [200, slow(10_000)])
def test_graphs_built_and_dropped(extension, count):
    assert_flat(FLAT, "graphs", extension, count)


@needs_proc
@pytest.mark.slow
def test_graphs_that_all_differ():
    assert_flat(FLAT | {"objects": 2000}, "constants", "numpy", 4000)


@needs_proc
@pytest.mark.slow
def test_500_batch_sizes(extension, tmp_path, monkeypatch):
    monkeypatch.setenv("NNLAYERS_CACHE", str(tmp_path))  # So that the compilers are soaked too.
    assert_flat(FLAT_IN_BATCH_SIZES, "batch_sizes", extension, 500)


@needs_proc
def test_remembered_plans_hold_no_arrays():
    assert_flat({"host bytes": 8 * MIB}, "batch_sizes", "numpy", 32)


@needs_proc
def test_a_library_is_unloaded_once_no_step_needs_it(monkeypatch):
    def step_of(size):
        y = F.sum(nn.Variable.from_numpy_array(np.ones(size, np.float32)))
        step = nn.compile(y)
        step()
        assert y.d == size
        return step, y

    gc.collect()
    gc.freeze()  # Or else each measurement would walk all that earlier tests have left.
    monkeypatch.setattr(library, "_RECENT_UNITS", 2)
    nn.set_default_context(get_extension_context("cpu", fallback=False))
    kept, total = step_of(100)
    mapped = []
    for size in (101, 102, 103, 104, 105):
        step_of(size)
        mapped.append(soak.memory("cpu")["libraries"])
    assert mapped[-1] <= mapped[2]
    step_of(101)  # Its plan is remembered, and its library loads again.
    total.d = np.float32(0)
    kept()
    assert total.d == 100


def test_the_disk_cache_stays_under_its_limit_while_a_process_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("NNLAYERS_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_LIMIT_BYTES", MIB)
    for turn in range(200):
        cache.cached(lambda: bytes(20_000), str(turn))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= MIB
    assert cache.read(cache.entry_path("199")) and not cache.entry_path("0").exists()


def trained(name, context, seed, meet=lambda: None):
    """The parameters after some steps, compiled and not. `meet` waits for the other thread."""
    with nn.context_scope(context), nn.parameter_scope(name):
        nn.clear_parameters()
        nn.seed(seed)
        meet()
        x, t, loss = soak.classifier(4)
        solver, rng = soak.adam(), np.random.default_rng(seed)
        step = nn.compile(loss, solver=solver)
        for _ in range(3):
            meet()
            for _ in range(30):
                soak.feed(x, t, rng)
                step()
            with nn.auto_forward(bool(seed % 2)):
                meet()
                again = soak.classifier(4)[-1]
                meet()
            assert again.parent.context == context
        return {key: w.d.copy() for key, w in nn.get_parameters().items()}


@contextlib.contextmanager
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.parametrize("other", ["numpy", None], ids=["beside numpy", "twice"])
def test_two_threads_train_as_each_does_alone(extension, other):
    jobs = [
        ("a", get_extension_context(extension), 1),
        ("b", get_extension_context(other or extension, type_config="double"), 2),
    ]
    default, barrier = nn.get_current_context(), threading.Barrier(2, timeout=120)
    with ThreadPoolExecutor(2) as threads, frequent_switches():
        together = list(threads.map(lambda job: trained(*job, barrier.wait), jobs))
    assert nn.get_current_context() == default and not nn.get_auto_forward()
    assert len(nn.get_parameters()) == 8
    for job, parameters in zip(jobs, together, strict=True):
        np.testing.assert_equal(parameters, trained(*job))


def test_threads_that_set_no_seed_draw_their_own_numbers():
    def draw():
        y = F.rand(shape=(4,))
        y.forward()
        return tuple(y.d)

    def in_a_new_thread():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(draw).result()

    nn.seed(5)
    first, second, own = in_a_new_thread(), in_a_new_thread(), draw()
    assert len({first, second, own}) == 3
    nn.seed(5)
    assert (draw(), in_a_new_thread()) == (own, first)


ONE_STEP = """
import sys, numpy as np, nnlayers as nn, nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
nn.set_default_context(get_extension_context(sys.argv[1], fallback=False))
y = F.sum(F.relu(nn.Variable.from_numpy_array(np.float32([-1, 2, 3]))))
nn.compile(y)()
print(y.d)
"""


def test_eight_processes_share_an_empty_cache_and_a_truncated_entry_is_rebuilt(extension, tmp_path):
    def run(count):
        folder = str(tmp_path / "cache")
        jobs = [start("-c", ONE_STEP, extension, NNLAYERS_CACHE=folder) for _ in range(count)]
        assert [printed(job) for job in jobs] == ["5.0\n"] * count

    run(8)
    entries = list((tmp_path / "cache").iterdir())
    assert entries and all(map(cache.read, entries))
    for entry in entries:
        os.truncate(entry, entry.stat().st_size // 2)
    assert not any(map(cache.read, entries))
    run(1)
    assert all(map(cache.read, entries))
