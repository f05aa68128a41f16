"""`nn.compile`'s solver options against the loop that each stands for."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from tests.support.case import assert_close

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
