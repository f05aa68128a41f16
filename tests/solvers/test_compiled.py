"""`nn.compile`'s solver options against the loop that each stands for."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from tests.support.case import assert_close
from tests.support.variables import leaf

BATCHES = np.random.default_rng(0).normal(size=(6, 4, 3)).astype(np.float32)


def network(solver):
    nn.clear_parameters()
    nn.seed(0)
    x = nn.Variable((4, 3))
    loss = F.sum((PF.affine(x, 2) - 1) ** 2)
    solver.set_parameters(nn.get_parameters())
    return x, loss, list(nn.get_parameters().values())


def by_hand(solver, weight_decay=None, clip_norm=0, accumulate=1, loss_scale=None):
    x, loss, parameters = network(solver)
    for i, x.d in enumerate(BATCHES):
        solver.set_learning_rate(0.05 / (i + 1))
        if i % accumulate == 0:
            solver.zero_grad()
        loss.forward()
        loss.backward()
        if (i + 1) % accumulate == 0:
            solver.clip_grad_by_global_norm(clip_norm)
            if weight_decay is not None:
                solver.weight_decay(weight_decay)
            solver.update()
    return parameters


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (S.Adam, {}),
        (S.Momentum, {"weight_decay": 0.3}),
        (S.Momentum, {"clip_norm": 0.5}),
        (S.Momentum, {"loss_scale": 128}),
        (S.Momentum, {"accumulate": 3}),
        (
            S.Momentum,
            {"weight_decay": 0.3, "clip_norm": 9, "loss_scale": "dynamic", "accumulate": 2},
        ),
        (lambda: S.AdamW(0.05, wd=0.1), {}),
        (lambda: S.AdamW(0.05, wd=0.1), {"weight_decay": 0}),
        (S.Lamb, {"weight_decay": 0.3}),
    ],
)
def test_options_match_the_manual_loop(context, make, options):
    expected, solver = by_hand(make(), **options), make()
    x, loss, parameters = network(solver)
    step = nn.compile(loss, solver=solver, keep_grads=True, **options)
    for i, x.d in enumerate(BATCHES):
        solver.set_learning_rate(0.05 / (i + 1))
        step()
    for have, want in zip(parameters, expected, strict=True):
        assert_close(have.d, want.d)
        assert_close(have.g, want.g)


def test_gradients_are_gone_without_keep_grads(context):
    solver = S.Momentum()
    x, loss, (w, _) = network(solver)
    x.d = BATCHES[0]
    nn.compile(loss, solver=solver)()
    with pytest.raises(RuntimeError, match="keep_grads"):
        _ = w.g


def test_dynamic_scale_skips_an_overflow_and_halves(context):
    solver = S.Momentum(0.1)
    x, loss, (w, _) = network(solver)
    step, before = nn.compile(loss, solver=solver, loss_scale="dynamic"), w.d.copy()
    x.d = BATCHES[0] * np.float32(1e18)
    with np.errstate(all="ignore"):
        step()
    state = solver.get_states()["affine/W"]
    np.testing.assert_array_equal(w.d, before)
    assert (state.t, solver._scale.d, state.pstate["m"].d.any()) == (0, 2**14, False)
    x.d = BATCHES[0]
    step()
    assert state.t == 1
    assert_close(w.d, before - 0.1 * BATCHES[0].T @ (2 * (BATCHES[0] @ before - 1)))


def given(solver, **parameters):
    solver.set_parameters(parameters)
    return solver


def test_decay_set_before_a_step_holds_for_its_update_alone(context):
    w = leaf([1])
    solver = given(S.SgdW(0.1, momentum=0, wd=0.25), w=w)
    step = nn.compile(F.sum(w * 0), solver=solver)
    for rate, factor in [(None, 0.75), (0.5, 0.5), (0, 1), (None, 0.75)]:
        w.d = 1
        if rate is not None:
            solver.weight_decay(rate)
        step()
        assert_close(w.d, [factor])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("update", {}),
        ("zero_grad", {}),
        ("weight_decay", {"weight_decay": 0.1}),
        ("clip_grad_by_global_norm", {"clip_norm": 1}),
        ("scale_grad", {"loss_scale": 2}),
        ("check_inf_or_nan_grad", {"loss_scale": "dynamic"}),
    ],
)
def test_a_method_that_a_step_would_skip_is_refused(method, options, monkeypatch):
    w, message = leaf([0]), f"has a {method} of its own"
    own = given(type("Own", (S.Sgd,), {method: lambda *_: None})(1), w=w)
    with pytest.raises(TypeError, match=message):
        nn.compile(F.sum(w), solver=own, **options)
    if options:
        nn.compile(F.sum(w), solver=own)()
        assert w.d == -1
    solver = given(S.Sgd(1), w=w)
    step = nn.compile(F.sum(w), solver=solver, **options)
    step()
    for target in (solver, S.Sgd, S.Solver):
        with monkeypatch.context() as patch:
            patch.setattr(target, method, lambda *_: None)
            with pytest.raises(TypeError, match=message):
                step()


def test_several_solvers_share_one_clipping(context):
    a, b = leaf([1]), leaf([1])
    solvers = [given(S.Sgd(1), w=a), given(S.SgdW(0.5, momentum=0), w=b)]
    options = {"loss_scale": 64, "clip_norm": 1, "weight_decay": 0.25}
    nn.compile(F.sum(3 * a + 4 * b), solver=iter(solvers), **options)()
    assert_close([a.d, b.d], [[1 - 0.6 - 0.25], [1 - 0.4 - 0.25]])


def test_an_overflow_for_one_solver_skips_them_all(context):
    a, b, x = leaf([0]), leaf([0]), leaf([1e38], need_grad=False)
    solvers = [given(S.Sgd(1), a=a), given(S.Sgd(1), b=b)]
    step = nn.compile(F.sum(a + b * x), solver=solvers, loss_scale="dynamic")
    with np.errstate(all="ignore"):
        step()
    x.d = 2
    step()
    assert (a.d, b.d, solvers[0]._scale.d) == (-1, -2, 2**14)


def test_a_parameter_of_two_solvers_is_refused():
    a, b = leaf([0]), leaf([0])
    first, second = given(S.Sgd(1), a=a), given(S.Adam(), b=b)
    message = r"'twin' is given to both solver 0 \(Sgd\) and solver 1 \(Adam\)"
    step = nn.compile(F.sum(a + b), solver=[first, second])
    second.set_parameters({"twin": a.get_unlinked_variable()}, reset=False)
    for call in (step, lambda: nn.compile(F.sum(a), solver=[first, second])):
        with pytest.raises(ValueError, match=message):
            call()
    assert a.d == 0


def test_an_empty_solver_among_others_says_so():
    w = leaf([0])
    with pytest.warns(UserWarning, match="Adam has no parameters"):
        nn.compile(F.sum(w), solver=[given(S.Sgd(1), w=w), S.Adam()])()
    assert w.d == -1
