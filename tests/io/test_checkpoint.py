import json
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nnlayers as nn
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from tests.io.training import Run, main, weights

FILES = Path(__file__).with_name("files")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_a_new_run_goes_on_with_the_same_bits(context, path):
    run = Run().train(3)
    nn.save_checkpoint(path, **run.parts)
    run.train(3)
    straight = weights()

    nn.seed(99)
    run = Run(S.Adam(0.5, beta1=0.1))
    nn.load_checkpoint(path, **run.parts)
    assert run.solver.info["alpha"] == 0.01 and run.solver.info["beta1"] == 0.9
    run.train(3)
    assert weights() == straight


def test_a_compiled_run_goes_back_to_its_own_checkpoint(context, path):
    run = Run().train(1)
    nn.save_checkpoint(path, **run.parts)
    run.train(6)
    first = weights()
    nn.load_checkpoint(path, **run.parts)
    assert weights() != first
    run.train(6)
    assert weights() == first


def test_the_dynamic_loss_scale_is_kept(path):
    nn.set_default_context(get_extension_context("numpy", type_config="half"))
    run = Run().train(4)
    nn.save_checkpoint(path, **run.parts)
    saved = float(run.solver._scale.d), float(run.solver._streak.d)
    run = Run()
    assert (run.solver._scale.d, run.solver._streak.d) != saved
    nn.load_checkpoint(path, **run.parts)
    assert (run.solver._scale.d, run.solver._streak.d) == saved


def test_the_global_generators_are_kept(path):
    def draws():
        return nn.random.prng.randn(), np.random.randn(), random.gauss(0, 1)

    draws()
    nn.save_checkpoint(path)
    expected = draws()
    assert nn.load_checkpoint(path) == {}
    assert draws() == expected


def test_extra_comes_back(path):
    extra = {"step": 2**70, "best": np.float32(0.5), "name": "é", "seen": [np.arange(6)[::2]]}
    nn.save_checkpoint(path, extra=extra)
    np.testing.assert_equal(nn.load_checkpoint(path), extra)


@pytest.mark.parametrize("extra", [{"f": print}, {"a": [{1: 2}]}, {"a": np.array(["text"])}])
def test_extra_that_would_not_come_back_is_refused(path, extra):
    with pytest.raises(TypeError):
        nn.save_checkpoint(path, extra=extra)
    assert not list(path.parent.iterdir())


def test_parameters_outside_the_scope_are_kept(path):
    trained, fixed = (nn.Variable.from_numpy_array(np.ones(2, np.float32)) for _ in range(2))
    solver = S.Sgd()
    solver.set_parameters({"w": trained})
    nn.save_checkpoint(path, solvers=[solver], params={"@bn/mean": fixed})
    trained.d = fixed.d = 0
    nn.load_checkpoint(path, solvers=[solver], params={"@bn/mean": fixed})
    assert trained.d.tolist() == fixed.d.tolist() == [1, 1]
    assert not nn.get_parameters(grad_only=False)
    with pytest.raises(ValueError, match="only one of them has '@bn/mean'"):
        nn.load_checkpoint(path, params={})


def test_load_parameters_reads_a_checkpoint(path):
    nn.save_checkpoint(path, **Run().train(1).parts)
    saved = weights()
    nn.clear_parameters()
    nn.load_parameters(path)
    assert weights() == saved


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: {"solvers": [S.Momentum()]}, "solver Adam, but Momentum"),
        (lambda run: {"solvers": [S.Adam()]}, "set_parameters first"),
        (lambda run: {"iterators": [run.rows]}, "2 iterators, but 1"),
        (
            lambda run: {"iterators": [run.rows, nn.data.ArrayIterator([np.ones(11)], 1)]},
            "does not fit ArrayIterator",
        ),
        (
            lambda run: {"iterators": [run.rows, nn.data.data_iterator_simple(print, 3, 1)]},
            "had 11 samples, not 3",
        ),
    ],
)
def test_a_failed_load_changes_nothing(path, change, message):
    run = Run().train(1)
    nn.save_checkpoint(path, **run.parts)
    run.train(1)
    before = weights()
    with pytest.raises(ValueError, match=f"run.safetensors.*{message}"):
        nn.load_checkpoint(path, **run.parts | change(run))
    assert weights() == before
    assert run.rows.position == run.targets.position == 8
    assert {state.t for state in run.solver.get_states().values()} == {2}


def test_a_parameter_of_another_shape_is_named(path):
    nn.parameter.set_parameter("w", nn.Variable((2,)))
    nn.save_checkpoint(path)
    nn.parameter.set_parameter("w", nn.Variable((3,)))
    with pytest.raises(ValueError, match=r"'w' has shape \(2,\) there, but \(3,\)"):
        nn.load_checkpoint(path)


def test_other_files_are_named(path):
    nn.save_checkpoint(path, **Run().parts)
    whole, tensors = path.read_bytes(), load_file(path)
    with safe_open(path, "numpy") as reader:
        metadata = reader.metadata()
    for changes, message in [
        ({"nnlayers.checkpoint_version": "2"}, "version 2"),
        ({"nnlayers.run": json.dumps({"solvers": 3})}, "damaged"),
    ]:
        save_file(tensors, path, metadata | changes)
        with pytest.raises(nn.FileFormatError, match=message):
            nn.load_checkpoint(path)
    for end, message in [(-1, "cut off"), (0, "is empty")]:
        path.write_bytes(whole[:end])
        with pytest.raises(nn.FileFormatError, match=message):
            nn.load_checkpoint(path)
    nn.save_parameters(path)
    with pytest.raises(nn.FileFormatError, match="not a checkpoint"):
        nn.load_checkpoint(path)


def test_version_1_still_resumes(path):
    """The kept file is from `python -m tests.io.training PATH 4`."""
    main(path, 7)
    straight = {name: w.d.copy() for name, w in nn.get_parameters(grad_only=False).items()}
    nn.seed(99)
    run = Run()
    assert nn.load_checkpoint(FILES / "checkpoint-1.safetensors", **run.parts) == {"done": 4}
    run.train(3)
    for name in ("first/affine/W", "bn/var", "second/affine/W"):
        np.testing.assert_allclose(nn.parameter.get_parameter(name).d, straight[name], atol=1e-5)


@pytest.mark.parametrize("kills", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_ends_with_the_same_bits(tmp_path, path, kills):
    moments, interrupted_saves = random.Random(0), 0
    for _ in range(kills):
        command = [sys.executable, "-m", "tests.io.training", path, str(10**9)]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline().strip() == b"running"
                time.sleep(moments.uniform(0, 0.05))
                assert process.poll() is None
            finally:
                process.kill()
        interrupted_saves += any(tmp_path.glob(".partial-*"))
    steps = (nn.load_checkpoint(path)["done"] if path.exists() else 0) + 2
    main(path, steps)
    resumed = weights()
    main(tmp_path / "alone.safetensors", steps)
    assert weights() == resumed
    if kills > 10:  # A few kills may all fall between saves.
        assert interrupted_saves >= kills // 10
    assert not any(tmp_path.glob(".partial-*")) or sys.platform == "win32"
