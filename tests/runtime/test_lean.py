"""Under auto_forward, large intermediates are computed on demand, and backward may run ahead."""

import gc
import json
import threading
import weakref

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.graph.storage import ClearedError
from nnlayers.plan import lower
from nnlayers.runtime import binding, habits, lean, on_demand, repeats
from nnlayers.runtime.history import PlanState
from tests.support.case import assert_close
from tests.support.variables import leaf

#: Enough for backward to be expected, and then for its job to get a template.
STEPS = 7


@pytest.fixture(autouse=True)
def eager(fresh_state, monkeypatch):
    nn.set_auto_forward(True)
    monkeypatch.setattr(habits, "_habits", {})
    monkeypatch.setattr(lean, "_BYTES_PER_NODE", 0)


def counted(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), method(*args))[1])
    return calls


class Model:
    def __init__(self):
        nn.seed(0)
        self.rng = np.random.default_rng(0)
        self.w, self.x = leaf(self.rng.normal(size=(2, 32))), nn.Variable((16, 2))
        self.solver = S.Sgd(0.5)
        self.solver.set_parameters({"w": self.w})

    def build(self):
        self.x.d = self.rng.normal(size=self.x.shape)
        hidden = F.dropout(F.tanh(self.x @ self.w), 0.25)
        return hidden, F.mean(F.sin(hidden.reshape(-1)))

    def step(self, reads_first=False, between=lambda hidden, loss: None, **options):
        hidden, loss = self.build()
        if reads_first:
            loss.item()
        self.solver.zero_grad()
        between(hidden, loss)
        loss.backward(**options)
        self.solver.update()
        return hidden, loss

    def warm(self, **options):
        for _ in range(STEPS):
            self.step(**options)
        return self


def assert_as_if_stored(program, monkeypatch):
    have = program()
    monkeypatch.setattr(lean, "is_worthwhile", lambda tape: False)
    for actual, expected in zip(have, program(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_step_is_one_plan_that_stores_no_intermediate(reads_first, monkeypatch):
    model = Model().warm(reads_first=reads_first)
    launches = counted(monkeypatch, binding.Part, "_launch")
    model.step(reads_first)
    (step, *_), _update = launches
    assert max(storage.size for storage in step._targets) == model.w.size


@pytest.mark.parametrize("reads_first", [False, True])
def test_what_was_not_stored_is_read_after_later_steps(reads_first, monkeypatch):
    def program():
        model = Model().warm(reads_first=reads_first)
        hidden, loss = model.step(reads_first)
        array, gradient = hidden.data, loss.parent.inputs[0].grad
        model.warm(reads_first=reads_first)
        found = [hidden.g]
        del hidden, loss
        return [*found, array.data, gradient.data, model.w.d]

    reruns = counted(monkeypatch, on_demand.Recipe, "run")
    assert_as_if_stored(program, monkeypatch)
    assert len(reruns) == 2  # One for all values, and one for all gradients.


@pytest.mark.parametrize("attribute", ["d", "g"])
def test_what_a_loop_reads_is_stored_from_then_on(attribute, monkeypatch):
    model, reruns = Model(), counted(monkeypatch, on_demand.Recipe, "run")
    for _ in range(STEPS):
        assert getattr(model.step()[0], attribute).any()
    assert len(reruns) == 1


def another_step(model, hidden, loss):
    _, other = model.build()
    other.item()
    other.backward()


CHANGES = {
    "no gradient": lambda model, hidden, loss: hidden.apply(need_grad=False),
    "a kept value": lambda model, hidden, loss: hidden.apply(persistent=True),
    "a held gradient": lambda model, hidden, loss: model.w.grad.fill(1),
    "a new gradient": lambda model, hidden, loss: model.w.apply(grad=nn.NdArray((2, 32))),
    "a new batch": lambda model, hidden, loss: model.x.data.fill(1),
    "new weights": lambda model, hidden, loss: model.w.data.fill(1),
    "a view": lambda model, hidden, loss: setattr(model, "view", hidden.g),
    "another forward": lambda model, hidden, loss: loss.forward(),
    "another backward": lambda model, hidden, loss: loss.backward(),
    "another step": another_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_backward_has_run_ahead(change, monkeypatch):
    def program():
        model = Model().warm(reads_first=True)
        hidden, _ = model.step(True, lambda *graph: CHANGES[change](model, *graph))
        return [model.w.d, model.w.g, hidden.d, getattr(model, "view", hidden.g)]

    assert_as_if_stored(program, monkeypatch)


def test_a_weight_behind_an_earlier_read_may_be_thawed(monkeypatch):
    def program():
        model = Model()
        for step in range(STEPS):
            frozen = leaf([[0.5, 2]], need_grad=False)
            features = F.tanh(leaf(np.ones((16, 2)), need_grad=False) * frozen)
            features.data.get_data("r")
            loss = F.mean(F.sin(F.tanh(F.tanh(features @ model.w))))
            loss.item()
            frozen.need_grad = step == STEPS - 1
            loss.backward()
        assert frozen.g.all()
        return [frozen.g, model.w.g]

    runs = counted(monkeypatch, lean.LeanRun, "run_ahead")
    assert_as_if_stored(program, monkeypatch)
    assert runs


def test_an_input_that_was_freed_raises_though_backward_has_run_ahead():
    model = Model().warm(reads_first=True)
    with pytest.raises(ClearedError, match="has freed"):
        model.step(True, lambda *_: model.x.data.clear())


def test_an_error_of_backward_waits_for_its_call(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no gradient at this shape")

    def program():
        model = Model().warm(reads_first=True)
        model.x = nn.Variable((16, 1, 2))
        with monkeypatch.context() as patch:
            patch.setattr(lower, "pull_back", refuse)
            hidden, loss = model.build()
            found = [loss.d, hidden.d]
            with pytest.raises(NotImplementedError, match="at this shape"):
                loss.backward()
        return [*found, model.build()[1].d]

    assert_as_if_stored(program, monkeypatch)


def test_gradients_may_be_zeroed_while_another_thread_reads_the_loss(monkeypatch):
    model, run = Model().warm(reads_first=True), repeats.run
    started, zeroed = threading.Event(), threading.Event()

    def paused(outline):
        started.set()
        zeroed.wait(30)
        run(outline)

    _, loss = model.build()
    assert model.w.g.any()
    monkeypatch.setattr(repeats, "run", paused)
    reader = threading.Thread(target=loss.item)
    reader.start()
    started.wait(30)
    model.solver.zero_grad()
    zeroed.set()
    reader.join()
    assert loss._history.ahead and not model.w.g.any()


def test_a_backward_that_ran_ahead_shows_only_when_it_is_called(monkeypatch):
    model = Model().warm(reads_first=True, clear_buffer=True)
    runs = counted(monkeypatch, lean.LeanRun, "run_ahead")
    model.w.grad.fill(3)
    hidden, loss = model.build()
    loss.item()
    assert runs and (model.w.g == 3).all()
    loss.backward(clear_buffer=True)
    assert (model.w.g != 3).any()
    for array in hidden.data, hidden.grad:
        with pytest.raises(RuntimeError, match="persistent = True"):
            array.get_data()


def test_evaluation_stops_the_backward_after_one_miss(monkeypatch):
    model = Model().warm(reads_first=True)
    runs = counted(monkeypatch, lean.LeanRun, "run_ahead")
    for _ in range(STEPS):
        model.build()[1].item()
    assert len(runs) == 1


def test_large_inputs_are_not_copied(monkeypatch):
    recipes = counted(monkeypatch, on_demand.Recipe, "__init__")
    F.sum(F.tanh(leaf(np.ones((1, 64))) @ leaf(np.ones((64, 64))))).backward()
    assert not recipes


def test_a_graph_is_freed_without_the_collector():
    model = Model().warm(reads_first=True)
    gc.disable()
    try:
        hidden, loss = model.build()
        loss.item()
        recipe = weakref.ref(loss._history.ahead._recipe)
        del hidden, loss
        assert recipe() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("attribute", ["data", "grad"])
def test_small_arrays_that_outlive_their_graphs_hold_no_weights(attribute, monkeypatch):
    def program():
        model, arrays = Model(), []
        for _ in range(3 * STEPS):
            mean = model.build()[1]
            F.sin(mean).backward()
            model.solver.update()
            arrays.append(getattr(mean, attribute))
        assert sum(type(a._storage.awaited) is on_demand.OnDemand for a in arrays) < STEPS
        return [array.data for array in arrays]

    assert_as_if_stored(program, monkeypatch)


def test_a_checkpoint_keeps_the_habits(monkeypatch):
    model = Model().warm(reads_first=True)
    state = json.loads(json.dumps(PlanState().get_state()))
    habits.set_record({})
    PlanState().set_state(state)
    runs = counted(monkeypatch, lean.LeanRun, "run_ahead")
    model.step(reads_first=True)
    assert runs


def test_a_result_from_before_a_checkpoint_changes_no_habit_when_it_is_read():
    model = Model().warm()
    hidden, _ = model.step()
    saved = PlanState().get_state()["habits"]
    assert hidden.d.any()
    assert PlanState().get_state()["habits"] == saved
    assert model.step()[0].d.any()
    assert PlanState().get_state()["habits"] != saved


@pytest.mark.parametrize("start", [1, STEPS - 2])
def test_calls_that_wait_when_a_checkpoint_is_loaded_change_no_habit(start, tmp_path):
    def train(model, steps):
        for _ in range(steps):
            model.step(reads_first=True)
        return PlanState().get_state()

    def without_dropout():
        model = Model()
        model.build = lambda: (None, F.mean(F.sin(F.tanh(F.tanh(model.x @ model.w)))))
        return model

    model, path = without_dropout(), tmp_path / "run.safetensors"
    train(model, start)
    nn.save_checkpoint(path, [model.solver])
    expected = train(model, 2)
    model = without_dropout()
    model.build()  # As a script does to make its parameters.
    nn.load_checkpoint(path, [model.solver])
    assert train(model, 2)["habits"] == expected["habits"]


@pytest.mark.parametrize(
    "damaged",
    [[], {"a": 3}, {"a": {"other": 1}}]
    + [{"a": {name: value}} for name in ("reads", "root", "doubts") for value in (-9, "1", None)]
    + [{"a": {"reads": [[1]]}}, {"a": {"is_waiting": "no"}}],
)
def test_a_damaged_record_of_habits_is_refused(damaged, tmp_path, monkeypatch):
    model, path = Model(), tmp_path / "run.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(habits, "get_record", lambda: damaged)
        nn.save_checkpoint(path, [model.solver])
    model.step()
    weights, record = model.w.d.copy(), habits.get_record()
    with pytest.raises(ValueError, match=r"run\.safetensors: .*habits.* damaged"):
        nn.load_checkpoint(path, [model.solver])
    assert (model.w.d == weights).all() and habits.get_record() == record
