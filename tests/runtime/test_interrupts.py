"""Ctrl-C leaves all parameters updated, or none."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.graph.extension import Extension
from nnlayers.runtime.interrupts import deferral


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def training(compiled, **options):
    weights = [nn.Variable.from_numpy_array(np.ones(n, np.float32), need_grad=True) for n in (2, 3)]
    loss = F.sum(weights[0] ** 2) + F.sum(weights[1] ** 2)
    solver = S.Momentum(0.25)
    solver.set_parameters(dict(zip("ab", weights, strict=True)))

    def by_hand():
        loss.forward()
        solver.zero_grad()
        loss.backward()
        solver.update()

    step = nn.compile(loss, solver=solver, skip=["bundle"], **options)
    return weights, step if compiled else by_hand


@pytest.mark.parametrize("compiled", [False, True])
def test_after_any_stage(compiled, monkeypatch):
    run, outcomes = Extension.run, []

    def interrupting(self, tasks, context):
        for task in tasks:
            run(self, [task], context)
            if next(countdown) == 0:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Extension, "run", interrupting)
    for stages in itertools.count():
        countdown = itertools.count(stages, -1)
        weights, step = training(compiled)
        try:
            step()
        except KeyboardInterrupt:
            outcomes.append({float(value) for w in weights for value in w.d})
        else:
            assert next(countdown) >= 0, "the interrupt was lost"
            break
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [{1}, {0.5}]


def test_a_finished_call_counts_towards_accumulate(monkeypatch):
    weights, step = training(compiled=True, accumulate=2)
    step()
    begin = deferral.begin
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(deferral, "begin", lambda: (begin(), signal.raise_signal(signal.SIGINT)))
        step()
    updated = weights[0].d.copy()
    step()
    assert (updated < 1).all() and (weights[0].d == updated).all()


def test_another_thread_updates_too():
    weights, step = training(compiled=True)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(step).result()
    assert (weights[0].d == 0.5).all()
