"""A compiled function follows what it captures, and keeps or refuses the state around it."""

import copy
import functools
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from tests.support.variables import leaf

ONE = np.ones(1, np.float32)
TEMPERATURE = 1.0


def cooled(x):
    return x / TEMPERATURE


class Slotted:
    __slots__ = ("_gain",)

    @property
    def gain(self):
        return self._gain


class Stack(nn.Module):
    shift = 0

    def __init__(self):
        self.layers, self.history = [cooled], []

    def call(self, x):
        for layer in self.layers:
            x = layer(x)
        return x + self.shift


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: cooled,
        lambda: lambda x: next(cooled(y) for y in [x]),
        lambda: functools.partial(lambda f, x: f(x), cooled),
        lambda: nn.Sequential(F.relu, Stack()),
        lambda: nn.compile(cooled),
    ],
)
def test_it_follows_a_global(wrap, monkeypatch):
    step = nn.compile(wrap())
    for temperature in 1.0, 4.0, 1.0:
        monkeypatch.setitem(globals(), "TEMPERATURE", temperature)
        assert step(ONE).d == 1 / temperature


def test_it_follows_the_contents_of_what_it_captures():
    scale, terms, weights, traces = 1, [1], np.ones(1, np.float32), []
    config, slotted = types.SimpleNamespace(loss={"gain": 1}, epoch=0), Slotted()
    slotted._gain = 1

    def function(x):
        traces.append(x.shape)
        return x * scale * sum(terms) * weights * config.loss["gain"] * slotted.gain

    step, results = nn.compile(function), []
    for change in (
        lambda: None,
        lambda: terms.append(1),
        lambda: weights.fill(2),
        lambda: config.loss.update(gain=2),
        lambda: setattr(slotted, "_gain", 2),
        lambda: setattr(config, "epoch", 1),
    ):
        change()
        results.append(step(ONE).d.item())
    assert (results, len(traces)) == ([1, 2, 4, 8, 16, 16], 5)
    scale = 2
    assert step(ONE).d == 32


def test_it_follows_what_a_module_or_an_argument_holds(monkeypatch):
    model = Stack()
    step = nn.compile(lambda x, model: model(x))
    first = step.trace(ONE, model)
    model.history.append(0.5)
    assert step.trace(ONE, model) is first
    model.layers.append(lambda x: x * 3)
    assert step(ONE, model).d == 3
    monkeypatch.setattr(Stack, "shift", 1)
    assert step(ONE, model).d == 4


def test_a_value_that_keeps_changing_is_named():
    rate = 0
    step = nn.compile(lambda x: x * rate)
    with pytest.warns(UserWarning, match="whenever 'rate' changes"):
        for rate in range(17):
            assert step(ONE).d == rate


def test_state_that_a_replay_would_lose_is_refused():
    total = nn.Variable.from_numpy_array(ONE)
    states = [total]

    def carried(x):
        states[0] = states[0] + x
        return states[0]

    def assigned(x):
        return x + 1, F.assign(total, total + x)

    for function, message in (
        (lambda x: assigned(x)[0], "would never run"),
        (lambda x: x * total.d, "reads .d of 'total'"),
        (lambda x: (x * 2).get_unlinked_variable() + 1, "use .detach"),
        (carried, "reads 'states' and then puts a result"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            nn.compile(function)(ONE)
    step = nn.compile(assigned)
    assert [step(ONE)[1].d for _ in range(2)] == [2, 3]


def test_a_persistent_attribute_is_that_of_the_last_call():
    class Keeper(nn.Module):
        def call(self, x):
            self.hidden = (x * 2).apply(persistent=True)
            return F.sum(self.hidden)

    model = Keeper()
    step = nn.compile(model)
    for x in [1.0], [2.0, 3.0], [4.0]:
        step(np.array(x))
        assert model.hidden.d.tolist() == [2 * value for value in x]


def test_an_argument_that_was_never_run_is_computed_at_each_call():
    x, step = leaf(ONE), nn.compile(F.identity)
    y = x * 2
    for x.d in 1, 2:
        assert step(y).d == 2 * x.d


def test_each_thread_draws_from_its_own_generator():
    step, x = nn.compile(F.dropout), np.ones(64, np.float32)

    def seeded():
        nn.seed(3)
        return step(x).d.tolist()

    with ThreadPoolExecutor(1) as pool:
        elsewhere = pool.submit(seeded).result()
    assert seeded() == elsewhere


def test_a_copy_of_a_module_runs_its_own_compiled_function():
    model = Stack()
    model.fast = nn.compile(model.call)
    model.fast(ONE)
    twin = copy.deepcopy(model)
    twin.shift = 1
    assert (model.fast(ONE).d, twin.fast(ONE).d) == (1, 2)


class TwoLayers(nn.Module):
    def call(self, x):
        return two_layers(x)


def two_layers(x):
    return F.sum(PF.affine(PF.affine(x, 2, name="body"), 1, name="head"))


def moves(w, step, rows):
    before = w.d.copy()
    step(np.ones((rows, 2), np.float32))
    return bool((w.d != before).any())


@pytest.mark.parametrize("make", [lambda: two_layers, TwoLayers])
def test_freezing_holds_for_new_shapes_and_known_ones(make):
    model, solver = make(), S.Sgd(0.01)
    step = nn.compile(model, solver=solver)
    step.trace(np.ones((1, 2), np.float32))
    w = (nn if model is two_layers else model).get_parameters()["body/affine/W"]
    for w.need_grad, rows in (False, 1), (False, 2), (True, 1), (False, 3), (True, 4):
        wanted = w.need_grad
        assert (moves(w, step, rows), w.need_grad) == (wanted, wanted)
    solver.remove_parameters(["body/affine/W"])
    assert not moves(w, step, 5)


def test_new_parameters_take_the_place_of_cleared_ones():
    solver = S.Adam()
    step = nn.compile(two_layers, solver=solver)
    for _ in range(2):
        nn.clear_parameters()
        step(np.ones((1, 2), np.float32))
        held = {key: id(w) for key, w in solver.get_parameters().items()}
        assert held == {key: id(w) for key, w in nn.get_parameters().items()}


def test_large_arrays_and_lists_are_followed_too():
    weights, factors = np.zeros(100_000, np.float32), [1.0] * 5000
    step = nn.compile(lambda x: F.sum(x * weights) * factors[-1])
    x = np.ones(100_000, np.float32)
    assert step(x).d == 0
    weights[-1] = 2
    assert step(x).d == 2
    factors[-1] = 3.0
    assert step(x).d == 6
