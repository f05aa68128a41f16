import contextlib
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
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from tests.io.training import Run, main, weights
from tests.support.variables import leaf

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
        ({"nnlayers.checkpoint_version": "3"}, "version 3"),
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


class Block(nn.Module):
    def call(self, x):
        return PF.batch_normalization(PF.affine(x, 2))


def module_run(part=lambda model: model, **options):
    """The Module, whose `part` the solver trains; all of its parameters; the solver; the step."""
    model, solver = nn.Sequential(body=Block(), head=Block()), S.Adam(0.1)
    loss = F.mean((model(leaf(np.cos(np.arange(24)).reshape(8, 3) + 5, False)) - 1) ** 3)
    solver.set_parameters(dict(part(model).get_parameters(grad_only=True)))
    return model, model.get_parameters(), solver, nn.compile(loss, solver=solver, **options)


def values(parameters):
    return {name: w.d.tolist() for name, w in parameters.items()}


def test_version_2_still_resumes():
    """The kept file is of this run after 3 calls: the third is still in the partial sums."""
    nn.seed(0)
    _, straight, _, step = module_run(accumulate=2)
    for _ in range(4):
        step()
    _, resumed, solver, step = module_run(accumulate=2)
    nn.load_checkpoint(FILES / "checkpoint-2.safetensors", [solver])
    step()
    for name in ("@body/affine/W", "@body/bn/var", "@head/bn/gamma"):
        np.testing.assert_allclose(resumed[name].d, straight[name].d, atol=1e-4)


def test_version_1_starts_a_new_sum():
    run = Run(accumulate=2).train(1)
    nn.load_checkpoint(FILES / "checkpoint-1.safetensors", **run.parts)
    assert run.solver.accumulated == 0


@pytest.mark.parametrize("module_lives", [True, False])
@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.head])
def test_a_solver_brings_all_of_its_module(path, part, module_lives):
    first = slice(not module_lives, None)
    *_, saved, solver, step = module_run(part)[first]
    step()
    nn.save_checkpoint(path, [solver])
    *_, loaded, solver, _step = module_run(part)[first]
    nn.load_checkpoint(path, [solver])
    assert values(loaded) == values(saved) and loaded["@body/bn/mean"].d.all()
    assert not nn.get_parameters(grad_only=False)


def test_a_module_reads_its_parameters_from_a_checkpoint(path):
    (first, saved, a, _), (second, _, b, _) = module_run(), module_run()
    for solvers, params in [([a], None), ([a, b], first.get_parameters())]:
        nn.save_checkpoint(path, solvers, params=params)
        (fresh := nn.Sequential(body=Block(), head=Block())).load_parameters(path)
        assert values(fresh.get_parameters()) == values(saved)
    nn.save_checkpoint(path, [a, b])
    with pytest.raises(ValueError, match="not exactly one Sequential"):
        second.load_parameters(path)


def test_params_choose_among_a_modules_parameters(path):
    model, _, solver, _ = module_run(lambda model: model.head)
    nn.save_checkpoint(path, [solver], params=model.head.get_parameters())
    assert not any(values.shape == (3, 2) for values in load_file(path).values())


def test_what_a_module_has_not_made_yet_is_made_or_refused(path):
    model, _, solver, _ = module_run()
    model.late = Block()
    model.late(nn.Variable((4, 5)))
    nn.save_checkpoint(path, [solver])
    other, before, solver, _ = module_run()
    untouched = values(before)
    with pytest.raises(ValueError, match="'@late/affine/W', for which Sequential has no place"):
        nn.load_checkpoint(path, [solver])
    assert values(before) == untouched
    other.late = Block()
    nn.load_checkpoint(path, [solver])
    assert values(other.get_parameters()) == values(model.get_parameters())


@pytest.fixture
def averaged():
    """A weight of 10 whose average is 1."""
    w = nn.parameter.get_parameter_or_create("w", (1,))
    average = S.ParameterAverage({"w": w}, decay=0.9)
    w.d = 10
    average.update()
    return w, average


@pytest.mark.parametrize("saves_inside", [True, False])
@pytest.mark.parametrize("loads_inside", [True, False])
@pytest.mark.parametrize("whole", [True, False], ids=["checkpoint", "states"])
def test_files_do_not_swap_weights_and_averages(
    averaged, tmp_path, saves_inside, loads_inside, whole
):
    (w, average), path = averaged, tmp_path / "run.h5"
    with average.applied() if saves_inside else contextlib.nullcontext():
        nn.save_checkpoint(path, [average]) if whole else average.save_states(path)
        assert (w.d, average.averages["w"].d) == (1 if saves_inside else 10, 1)
    w.d, average.averages["w"].d = 7, 8
    with average.applied() if loads_inside else contextlib.nullcontext():
        nn.load_checkpoint(path, [average]) if whole else average.load_states(path)
        assert not loads_inside or w.d == 1
    assert (w.d, average.averages["w"].d) == (10 if whole else 7, 1)


def test_a_checkpoint_that_would_take_averages_for_weights_is_refused(averaged, path):
    (w, average), solver = averaged, S.Sgd()
    solver.set_parameters({"w": w})
    nn.save_checkpoint(path, [solver])
    with average.applied():
        for function in (nn.save_checkpoint, nn.load_checkpoint):
            with pytest.raises(RuntimeError, match="list the ParameterAverage"):
                function(path, [solver])
        with pytest.raises(RuntimeError, match="inside applied"):
            average.clear_parameters()
    assert (w.d, average.averages["w"].d) == (10, 1)


def test_solvers_and_iterators_may_be_any_iterable_but_a_lone_iterator(path):
    run = Run().train(1)
    nn.save_checkpoint(path, {"main": run.solver}.values(), iter(run.parts["iterators"]))
    run.train(1)
    nn.load_checkpoint(path, iter([run.solver]), iter(run.parts["iterators"]))
    assert run.rows.position == 4
    with pytest.raises(TypeError, match="iterators must be a list"):
        nn.save_checkpoint(path, iterators=run.targets)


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
