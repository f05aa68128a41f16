"""`nn.compile(function)`: one step for every shape."""

import copy
import dataclasses
import os
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from tests.solvers.test_accumulation import MPIEXEC
from tests.support.plans import stages
from tests.support.variables import leaf


def batch(rows, seed=0):
    rng = np.random.default_rng([seed, rows])
    return rng.standard_normal((rows, 4), np.float32), rng.integers(0, 3, (rows, 1))


def loss_of(x, t):
    hidden = F.tanh(PF.affine(x, 5, name="hidden"))
    return F.mean(F.softmax_cross_entropy(PF.affine(hidden, 3, name="scores"), t))


def weights():
    return np.concatenate([w.d.ravel() for w in nn.get_parameters().values()])


def trained_by_graphs(sizes, **options):
    """The losses and the weights that a new graph and step for each batch give."""
    nn.seed(0)
    solver, losses = S.Adam(0.1), []
    with nn.parameter_scope("", {}):
        for rows in sizes:
            loss = loss_of(*map(nn.Variable.from_numpy_array, batch(rows)))
            solver.set_parameters(nn.get_parameters(), retain_state=True)
            nn.compile(loss, solver=solver, **options)()
            losses.append(float(loss))
        return losses, weights()


def check_training(sizes, **options):
    step = nn.compile(loss_of, solver=S.Adam(0.1), **options)
    losses = [step(*batch(rows)) for rows in sizes]
    expected, expected_weights = trained_by_graphs(sizes, **options)
    np.testing.assert_allclose([loss.d for loss in losses], expected, rtol=1e-4)
    np.testing.assert_allclose(weights(), expected_weights, atol=1e-4)


def test_it_trains_on_shapes_that_grow_and_come_back(context):
    check_training([2, 2, 90, 2, 90, 2])


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 3}, {"clip_norm": 0.1, "weight_decay": 0.1}, {"loss_scale": "dynamic"}],
)
def test_options_act_across_shapes(options):
    check_training([3, 1, 7, 3, 3, 7, 1], **options)


def test_results_keep_their_nesting_and_their_values():
    w = leaf([1, 2])

    @nn.compile
    def step(pair, *, scale):
        x, more = pair
        return {"sum": x * scale + more["y"], "rest": (x, F.reshape(x, (-1, 1)), w, "text")}

    arguments = [np.arange(n, dtype=np.float32) + n for n in (2, 300, 2, 0)]
    results = [step([x, {"y": x}], scale=2) for x in arguments]
    w.d = 0
    for x, result in zip(arguments, results, strict=True):
        same, column, old, text = result["rest"]
        assert result["sum"].d.tolist() == (3 * x).tolist()
        assert same.d.tolist() == column.d[:, 0].tolist() == x.tolist()
        assert (old.d.tolist(), text) == ([1, 2], "text")


def test_it_takes_every_kind_of_array(context):
    double = nn.compile(lambda x: x + x)
    x = np.float32([[1, 2], [3, 4]])
    not_run = nn.Variable.from_numpy_array(x / 2) * 2
    for given in x, np.asfortranarray(x), nn.NdArray.from_numpy_array(x), not_run, double(x / 2):
        assert double(given).d.tolist() == (2 * x).tolist()
    with nn.auto_forward():
        recorded = nn.Variable.from_numpy_array(x) * 2
        assert (double(recorded) + 1).d.tolist() == (4 * x + 1).tolist()
    assert double(np.array(2**40 + 1)).d == 2**41 + 2


def test_it_follows_python_values_and_traces_once_for_each():
    @dataclasses.dataclass
    class Options:
        shift: float

    class Scale:
        factor = 1

    traced = []

    @nn.compile
    def step(x, options, scale):
        traced.append(options.shift)
        return 1 / (x * options.shift) * scale.factor

    options, scale, x = Options(2), Scale(), np.ones(1, np.float32)
    for options.shift, expected in (2, 0.5), (0.0, np.inf), (-0.0, -np.inf), (2, 0.5):
        assert step(x, options, scale).d == expected
    assert len(traced) == 3
    scale.factor = 4
    assert step(x, options, scale).d == 2
    with pytest.raises(TypeError, match="when a bytearray changes"):
        step(x, bytearray(), scale)


class Scaled(nn.Module):
    traces, gain = 0, 2

    def call(self, x):
        type(self).traces += 1
        self.kept = [x]
        return x * self.gain if self.training else -x


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_it_follows_a_modules_mode_and_attributes(wrap, monkeypatch):
    monkeypatch.setattr(Scaled, "traces", 0)
    inner = Scaled()
    model = nn.Sequential(inner)
    step, x = nn.compile(wrap(model)), np.ones(1, np.float32)
    for mode in True, False, True, False, True:
        model.train(mode)
        assert step(x).d == (2 if mode else -1)
    assert Scaled.traces == 2
    for inner.gain in 5, 6:
        assert step(x).d == inner.gain


def test_a_compiled_method_makes_its_own_modules_parameters():
    class Layer(nn.Module):
        @nn.compile
        def predict(self, x):
            return PF.affine(x, 2)

    first, second, x = Layer(), Layer(), batch(3)[0]
    for layer in first, second, copy.deepcopy(first):
        y = layer.predict(x)
        np.testing.assert_allclose(y.d, x @ layer.get_parameters()["affine/W"].d, rtol=1e-5)
    assert not nn.get_parameters()


def test_it_follows_the_scope_and_parameters_that_are_replaced():
    step, x = nn.compile(lambda x: PF.affine(x, 2)), batch(3)[0]

    def check():
        y = step(x)
        np.testing.assert_allclose(y.d, x @ nn.get_parameters()["affine/W"].d, rtol=1e-5)

    check()
    nn.clear_parameters()
    check()
    nn.parameter.set_parameter("affine/W", leaf(np.ones((4, 2))))
    check()
    with nn.parameter_scope("other"):
        check()


def test_an_empty_solver_takes_the_parameters_of_every_branch_and_module():
    first, second = (nn.Sequential(("fc", lambda x: PF.affine(x, 1))) for _ in range(2))
    free, solver = leaf([1]), S.Sgd(1)

    @nn.compile(solver=solver)
    def step(x, both):
        return F.sum(first(x) * free + (second(x) if both else 0))

    for both in False, True, False:
        step(batch(2)[0], both)
    assert len(solver.get_parameters()) == 5
    assert second.get_parameters()["fc/affine/b"].d == -2


def test_trace_creates_the_parameters_for_several_solvers():
    solvers = [S.Sgd(1), S.Sgd(0)]
    step = nn.compile(loss_of, solver=solvers)
    with pytest.raises(ValueError, match=r"step\.trace"):
        step(*batch(2))
    nn.clear_parameters()
    traced = step.trace(*batch(2))
    for solver, name in zip(solvers, ("hidden", "scores"), strict=True):
        solver.set_parameters({k: w for k, w in nn.get_parameters().items() if name in k})
    before = weights()
    assert stages(traced, "update")
    step(*batch(3))
    assert (weights() != before).tolist() == [True] * 25 + [False] * 18


def test_a_new_parameter_that_nothing_trains_is_reported():
    solver = S.Sgd(1)
    PF.affine(nn.Variable((1, 4)), 5, name="hidden")
    solver.set_parameters(nn.get_parameters())
    with pytest.warns(UserWarning, match="created the parameter 'scores/affine/W'"):
        nn.compile(loss_of, solver=solver)(*batch(2))


def test_backward_reaches_an_argument_that_needs_a_gradient():
    step = nn.compile(lambda x, factor: F.sum(x * x * factor), backward=True)
    for x in leaf([1, 2]), leaf([3, 4]):
        step(x, np.array(2, np.float32))
        assert x.g.tolist() == (4 * x.d).tolist()


def test_a_seeded_call_has_one_generator_for_all_shapes():
    step = nn.compile(lambda x: x + F.rand(shape=(1,), seed=3))
    draws = [step(np.zeros(n, np.float32)).d[0] for n in (1, 2, 1, 3)]
    assert len(set(draws)) == 4


def test_a_checkpoint_resumes_with_the_same_bits(tmp_path):
    def start():
        nn.clear_parameters()
        solver = S.Adam(0.1)
        return solver, nn.compile(loss_of, solver=solver, accumulate=2)

    solver, step = start()
    for rows in 2, 3, 4, 5, 6:
        step(*batch(rows))
        if rows == 4:
            nn.save_checkpoint(tmp_path / "run", [solver])
    step(*batch(7))
    expected = weights()

    solver, step = start()
    step.trace(*batch(1))
    solver.set_parameters(nn.get_parameters())
    nn.load_checkpoint(tmp_path / "run", [solver])
    for rows in 5, 6, 7:
        step(*batch(rows))
    assert weights().tolist() == expected.tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * x.d.max(),
        lambda x, w: x * float(F.sum(x * w)),
        lambda x, w: x * (w * 2).d,
        lambda x, w: x * w.d,
        lambda x, w: F.nonzero(x + 1),
    ],
)
def test_reading_values_while_tracing_is_refused(function):
    w = PF.get_parameter_or_create("w", (2,), np.ones(2))
    with nn.auto_forward(), pytest.raises(RuntimeError, match="once for each shape"):
        nn.compile(function)(np.ones(2, np.float32), w)


def test_misuse_names_its_cause():
    x = np.ones(2, np.float32)
    with pytest.raises(TypeError, match="must return a Variable"):
        nn.compile(lambda x: 3)(x)
    with pytest.raises(ValueError, match="overwrites an argument"):
        nn.compile(lambda x: F.assign(x, x + 1))(x)
    inner = nn.compile(F.sum, backward=True)
    with pytest.raises(RuntimeError, match="backward of its own"):
        nn.compile(lambda x: inner(x))(x)


def test_a_shape_that_does_not_fit_raises_and_the_step_goes_on():
    total = nn.compile(F.sum)
    step = nn.compile(lambda x: total(F.reshape(x, (2, -1))))
    assert step(np.ones(4)).d == 4
    with pytest.raises(ValueError, match="eshape"):
        step(np.ones(5))
    assert step(np.ones(6)).d == 6


def test_all_shapes_share_their_memory():
    def peak(lengths):
        step = nn.compile(lambda x: F.tanh(F.exp(x) + F.sin(x)))
        tracemalloc.start()
        try:
            for n in lengths:
                step(np.zeros((n, 10_000), np.float32))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak([*range(80, 101), 90, 80]) < 1.2 * peak([100])


def test_graphs_are_kept_only_for_shapes_that_come_back():
    traced = []

    @nn.compile
    def step(x):
        traced.append(weakref.ref(y := -x))
        return y

    def run(lengths):
        before = len(traced)
        for n in lengths:
            step(np.zeros(n))
        return len(traced) - before

    assert run(range(100, 140)) == 40
    assert sum(y() is not None for y in traced) == 4
    assert run([150, 150, 150, 151, 151]) == 3
    assert [run(range(1, 41)) for _ in range(4)][-1] == 0
    # Too many to keep, so that keeping more of them would only take memory.
    run(np.random.default_rng(0).integers(200, 700, 400))
    assert sum(y() is not None for y in traced) < 32


@pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")
def test_ranks_may_meet_new_shapes_at_different_times():
    job = subprocess.run(
        [MPIEXEC, "-n", "2", sys.executable, "-m", "tests.runtime.uneven_ranks"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        env=os.environ | {"MPIEXEC_TIMEOUT": "120"},
    )
    assert (job.returncode, job.stdout.count("passed")) == (0, 2), job.stderr
