"""The partial sums of `accumulate=` belong to the solver."""

import copy
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from tests.communicators.test_ranks import MPIEXEC
from tests.support.case import assert_close
from tests.support.variables import leaf, run


def sgd(rate=1, **parameters):
    solver = S.Sgd(rate)
    solver.set_parameters(parameters)
    return solver


def test_a_generators_loss_stays_out_of_the_critic(context):
    d, g = leaf([1]), leaf([1])
    critic = nn.compile(F.sum(d * 3), solver=sgd(d=d), accumulate=2)
    generator = nn.compile(F.sum(d * g * 100), solver=sgd(0, g=g), accumulate=2)
    for step in (critic, generator, critic, generator):
        step()
    assert d.d == 1 - 6


def test_the_whole_sum_is_clipped_and_decayed_once_and_g_shows_it(context):
    a, b = leaf([1]), leaf([1])
    options = {"accumulate": 3, "clip_norm": 1, "weight_decay": 0.5, "keep_grads": True}
    solver = sgd(a=a, b=b)
    first = nn.compile(F.sum(a * 1.5), solver=solver, loss_scale=64, **options)
    first()
    first()
    assert (a.g, a.d, solver.accumulated) == (3, 1, 2)
    nn.compile(F.sum(b * 4), solver=solver, **options)()
    assert_close([a.g, b.g, a.d, b.d], [[1.1], [1.3], [-0.1], [-0.3]])


def test_an_overflow_is_caught_by_a_step_with_no_scale_after_a_checkpoint(context, tmp_path):
    w = leaf([0])
    with np.errstate(all="ignore"):
        solver = sgd(w=w)
        nn.compile(F.sum(w * 1e38), solver=solver, accumulate=2, loss_scale="dynamic")()
        nn.save_checkpoint(tmp_path / "run", [solver])
        nn.load_checkpoint(tmp_path / "run", [solver := sgd(w=w)])
        step = nn.compile(F.sum(w), solver=solver)
        step()
    assert (w.d, solver._scale.d) == (0, 2**14)
    step()
    assert w.d == -1


def test_a_sum_follows_its_parameter_through_set_parameters():
    a, b, c = leaf([0]), leaf([0]), leaf([0])
    solver = sgd(a=a, b=b)
    step = nn.compile(F.sum(a + 2 * b + 4 * c), solver=solver, accumulate=2)
    step()
    solver.set_parameters({"renamed": a, "b": c})
    step()
    assert (a.d, b.d, c.d) == (-2, 0, -4)


def test_update_does_not_pass_over_a_sum_in_silence():
    w = leaf([0])
    solver = sgd(w=w)
    step = nn.compile(F.sum(w), solver=solver, accumulate=2)
    step()
    with pytest.raises(RuntimeError, match="accumulate=1"):
        solver.update()
    solver.discard_accumulated()
    step()
    assert (w.d, solver.accumulated) == (0, 1)


def test_a_step_that_does_not_accumulate_keeps_no_sums():
    w = leaf([0])
    solver = sgd(w=w)
    nn.compile(F.sum(w), solver=solver)()
    assert w.d == -1 and not solver._sums._arrays


class Program:
    """Linear losses of small integers under Momentum(1, 1/2), so that every number is exact."""

    OWNERS = (0, 0, 1, 1, 2, None)

    def __init__(self, recipes):
        self.weights = [leaf([0, 0]) for _ in self.OWNERS]
        self.x = leaf(np.zeros((len(self.OWNERS), 2)), need_grad=False)
        self.solvers = [S.Momentum(1, 0.5) for _ in range(3)]
        for i, owner in enumerate(self.OWNERS[:-1]):
            self.solvers[owner].set_parameters({str(i): self.weights[i]}, reset=False)
        self.steps = [
            nn.compile(
                self.loss(r.reached), solver=[self.solvers[i] for i in r.solvers], **r.options
            )
            for r in recipes
        ]
        self.other_loss = self.loss(range(len(self.OWNERS)))

    def loss(self, reached):
        return F.sum(sum(self.weights[i] * self.x[i] for i in reached))


class Reference:
    def __init__(self):
        self.weights, self.momenta = np.zeros((2, len(Program.OWNERS), 2), np.float32)
        self.sums, self.calls = {}, np.zeros(3, int)

    def call(self, recipe, x):
        own = [i for i, owner in enumerate(Program.OWNERS) if owner in recipe.solvers]
        for i in set(own) & set(recipe.reached):
            self.sums[i] = self.sums.get(i, 0) + x[i]
        self.calls[recipe.solvers] += 1
        if self.calls[recipe.solvers].max() >= recipe.options["accumulate"]:
            self.calls[recipe.solvers] = 0
            for i in set(own) & set(self.sums):
                self.momenta[i] = self.momenta[i] / 2 + self.sums.pop(i)
                self.weights[i] -= self.momenta[i]


def draw_recipe(rng):
    solvers = rng.permutation(3)[: rng.choice([1, 1, 2])].tolist()
    reached = {Program.OWNERS.index(solvers[0]), *rng.choice(6, rng.integers(4)).tolist()}
    options = {
        "accumulate": int(rng.integers(1, 5)),
        "loss_scale": (None, 8, "dynamic")[rng.integers(3)],
        "keep_grads": bool(rng.integers(2)),
    }
    return SimpleNamespace(solvers=solvers, reached=sorted(reached), options=options)


def check_interleaved(seed, path):
    rng = np.random.default_rng(seed)
    recipes = [draw_recipe(rng) for _ in range(4)]
    program, reference, saved = Program(recipes), Reference(), None
    for _ in range(30):
        program.x.d = x = rng.integers(-8, 9, program.x.shape).astype(np.float32)
        action = rng.choice(
            ["step", "other", "save", "load", "restart"], p=[0.7, 0.1, 0.1, 0.05, 0.05]
        )
        if action == "step":
            number = rng.integers(len(recipes))
            program.steps[number]()
            reference.call(recipes[number], x)
        elif action == "other":
            program.solvers[rng.integers(3)].zero_grad()
            run(program.other_loss)
        elif action == "save":
            nn.save_checkpoint(path, program.solvers)
            saved = copy.deepcopy(reference)
        elif saved is not None:
            program = Program(recipes) if action == "restart" else program
            nn.load_checkpoint(path, program.solvers)
            reference = copy.deepcopy(saved)
        np.testing.assert_array_equal([w.d for w in program.weights], reference.weights)
        assert [solver.accumulated for solver in program.solvers] == reference.calls.tolist()


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))]
)
def test_random_interleaved_steps(seed, tmp_path):
    check_interleaved(seed, tmp_path / "run")


def test_random_interleaved_steps_on_each_extension(context, tmp_path):
    check_interleaved(100, tmp_path / "run")


@pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")
def test_each_rank_resumes_its_own_sums(tmp_path):
    command = [sys.executable, "-m", "tests.solvers.accumulating_ranks", tmp_path]
    job = subprocess.run(
        [MPIEXEC, "-n", "2", *command],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        env=os.environ | {"MPIEXEC_TIMEOUT": "120"},
    )
    assert (job.returncode, job.stdout.count("passed")) == (0, 2), job.stderr
