"""A resumed run gets the plans that it would have had, and so the same bits."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.runtime import binding, runner
from nnlayers.runtime.history import PlanState

STEPS = 6


@pytest.fixture(autouse=True)
def cold(fresh_state, monkeypatch):
    nn.set_default_context(get_extension_context("cpu"))
    monkeypatch.setattr(runner, "_WARM_ELEMENTS", 0)
    forget()
    yield
    forget()


def forget():
    PlanState().set_state({"counts": {}, "loops": []})


class Run:
    def __init__(self, style):
        nn.clear_parameters()
        nn.seed(0)
        self.style = style
        self.x = nn.Variable.from_numpy_array(
            np.linspace(-1, 1, 64, dtype=np.float32).reshape(4, 16)
        )
        self.build()
        self.solver = S.Momentum(0.1)
        self.solver.set_parameters(nn.get_parameters())

    def build(self):
        self.hidden = F.tanh(PF.affine(self.x, 16, with_bias=False))
        self.loss = F.sum(self.hidden * self.x)

    def step(self, i):
        if self.style in ("eager", "rebuilt"):
            with nn.auto_forward(self.style == "eager"):
                self.build()
        if self.style != "eager":
            self.loss.forward(clear_no_need_grad=True)
        if self.style == "watched" and i % 4 == 0:
            assert self.hidden.d.any()
        seeds = {"scaled": 2, "seeded": nn.NdArray.from_numpy_array(np.float32(2))}
        self.seed = getattr(self, "seed", seeds.get(self.style, 1))
        self.solver.zero_grad()
        self.loss.backward(self.seed, clear_buffer=True)
        self.solver.update()

    def weights(self):
        return nn.get_parameters()["affine/W"].d.tobytes()


@contextlib.contextmanager
def logged_stages(monkeypatch):
    log, run = [], binding.Part.run

    def logged(part, *arguments):
        stages = (part.program.stages[i] for i in part.executable.span)
        log.extend((stage.extension, stage.function.name) for stage in stages)
        return run(part, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(binding.Part, "run", logged)
        yield log


@pytest.mark.parametrize("style", ["loop", "scaled", "seeded", "watched", "rebuilt", "eager"])
def test_a_run_resumes_from_any_iteration(style, tmp_path, monkeypatch):
    run, logs = Run(style), []
    for i in range(STEPS):
        nn.save_checkpoint(tmp_path / f"{i}.safetensors", [run.solver])
        with logged_stages(monkeypatch) as log:
            run.step(i)
        logs.append(log)
    expected = run.weights()
    assert {"numpy", "cpu"} <= {extension for log in logs for extension, _ in log}
    for start in [*range(STEPS), 0, 2]:
        if start % 2:  # The others go back in the run that has just ended.
            forget()
            run = Run(style)
        nn.load_checkpoint(tmp_path / f"{start}.safetensors", [run.solver])
        for i in range(start, STEPS):
            with logged_stages(monkeypatch) as log:
                run.step(i)
            assert log == logs[i]
        assert run.weights() == expected


def test_another_process_knows_the_work_by_the_same_names():
    script = (
        "from tests.runtime.test_resume import *\n"
        "runs = [Run(style) for style in ('loop', 'eager') if not Run(style).step(0)]\n"
        "runs[-1].style = 'loop'; runs[-1].step(0)\n"
        "print(PlanState().get_state())"
    )
    first, second = (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
        for _ in range(2)
    )
    assert first == second and b"OVERWRITE" in first
