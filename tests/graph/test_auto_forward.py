"""auto_forward puts calls off, and nobody can tell from values or errors that it does."""

import copy
import ctypes
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph import tape
from nnlayers.graph.composite import Composite
from nnlayers.graph.memory import HOST
from nnlayers.plan.trace import Trace
from nnlayers.runtime import binding
from tests.support.case import assert_close
from tests.support.variables import leaf

#: Enough for a job to be planned as a whole, and then to get a template.
REPEATS = 6


@pytest.fixture(autouse=True)
def eager(fresh_state):
    nn.set_auto_forward(True)
    yield
    tape.THREAD.tape.flush()


@pytest.fixture
def runs(monkeypatch):
    """Every run of a plan."""
    parts, run = [], binding.Part._launch
    monkeypatch.setattr(binding.Part, "_launch", lambda *args: (parts.append(args[0]), run(*args)))
    return parts


def data(values):
    return leaf(values, need_grad=False)


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_calls_run_when_a_value_is_read_and_as_one_plan_once_they_repeat(runs):
    for _ in range(2):
        runs.clear()
        y = F.sum(F.tanh(data([1, 2, 3]) * 2) + 1)
        assert not runs
        assert_close(y.d, np.sum(np.tanh([2, 4, 6]) + 1))
    assert len(runs) == 1


@pytest.mark.parametrize("style", ["clears", "keeps", "reads first"])
def test_a_rebuilt_training_step_is_replayed(style, runs, monkeypatch, context):
    rng, solver = np.random.default_rng(0), S.Adam()
    for step in range(REPEATS + 3):
        if step == REPEATS + 1:
            monkeypatch.setattr(binding.Part, "_operands", lambda *_: pytest.fail("bound again"))
            monkeypatch.setattr(Trace, "__init__", lambda *_: pytest.fail("traced again"))
        runs.clear()
        x = data(rng.standard_normal((4, 3)))
        loss = F.mean(F.dropout(PF.batch_normalization(PF.affine(x, 2)), 0.1) ** 2)
        if not step:
            solver.set_parameters(nn.get_parameters())
        if style == "reads first":
            loss.item()
        solver.zero_grad()
        loss.backward(clear_buffer=style == "clears")
        solver.update()
        assert np.isfinite(loss.d)
    assert len(runs) == 2 + (style == "reads first")


def through_its_address(x):
    address = x.data.data_ptr(np.float32)
    return lambda: ctypes.memset(address, 0, 8)


def through_a_part(x):
    part = x.data.narrow(0, 0, 1)
    return lambda: part.fill(7)


def through_a_view(x):
    view = x.d
    return lambda: view.fill(7)


def through_dlpack(x):
    other = np.from_dlpack(x)
    return lambda: other.fill(7)


def by_a_solver(x):
    solver = S.Sgd(1)
    solver.set_parameters({"x": x})
    x.g = 1
    return solver.update


def by_a_static_graph(x):
    with nn.auto_forward(False):
        return F.assign(x, x + 1).forward


CHANGES = [
    through_its_address,
    through_a_part,
    through_a_view,
    through_dlpack,
    by_a_solver,
    by_a_static_graph,
    lambda x: lambda: x.apply(d=7),
    lambda x: lambda: x.d.fill(7),
    lambda x: x.data.zero,
    lambda x: x.data.clear,
    lambda x: lambda: x.data.get_data("w").fill(7),
    lambda x: lambda: x.data.cast(np.int8),
    lambda x: lambda: x.data.__iadd__(1),
    lambda x: lambda: x.apply(data=nn.NdArray((2,))),
    lambda x: lambda: x.reset_shape((3,), force=True),
    lambda x: lambda: x.rewire_on(data([7, 7]) + 0),
    lambda x: lambda: x.__setitem__(0, 7),
    lambda x: lambda: F.assign(x, x + 1),
    lambda x: lambda: in_thread(x.data.zero),
]


@pytest.mark.parametrize("has_graph", [True, False])
@pytest.mark.parametrize("prepare_change", CHANGES)
def test_values_are_those_at_the_call(prepare_change, has_graph):
    for _ in range(REPEATS):
        x = data([1.5, 2.5])
        change = prepare_change(x)
        with nn.no_grad(not has_graph):
            y = F.exp(x) * x
        change()
        assert_close(y.d, np.exp([1.5, 2.5]) * [1.5, 2.5])


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.d,
        np.asarray,
        np.from_dlpack,
        lambda y: copy.deepcopy(y.data).data,
        lambda y: (y.data + 0).data,
        lambda y: y.data.narrow(0, 0, 2).data,
        lambda y: nn.NdArray((2,)).copy_from(y.data).data,
        lambda y: y.get_unlinked_variable().d,
        lambda y: (y.clear_all_graph_links(), y.d)[1],
        lambda y: in_thread(lambda: y.d),
    ],
)
def test_every_way_to_read_sees_the_result(read):
    for i in range(REPEATS):
        assert read((data([1, 2]) + data([i, i])) * 2).tolist() == [2 + 2 * i, 4 + 2 * i]


def test_results_and_their_views_keep_their_values_through_later_steps(context):
    w, results, views = leaf([2.0]), [], []
    for i in range(2 * REPEATS):
        h = data([i]) * w
        results.append(h)
        loss = F.sum(h * h)
        loss.backward()
        views.append(loss.data.get_data("r" if i % 2 else "rw"))
    assert [(h.item(), h.grad.item()) for h in results] == [(2 * i, 4 * i) for i in range(12)]
    assert views == [4 * i * i for i in range(12)]


def test_networks_of_one_structure_keep_their_own_weights_and_gradients():
    weights = [leaf([2.0]), leaf([3.0])]
    turns = [0] * 5 + [1] * 12 + [0, 1] * 3
    for turn in turns:
        F.sum(F.exp(data([0]) + 0) * weights[turn] * weights[turn]).backward(clear_buffer=True)
    assert [w.g.item() for w in weights] == [4 * turns.count(0), 6 * turns.count(1)]


def test_a_result_may_feed_the_next_step():
    h = data([1.0])
    with nn.no_grad():
        for i in range(2 * REPEATS):
            h = F.abs(h) * 2 if i != REPEATS else h * 2
            F.sum(h).item()
    assert h.item() == 2 ** (2 * REPEATS)


def test_state_that_is_overwritten_later_keeps_its_value_for_backward():
    for _ in range(REPEATS):
        state, w = data([2.0]), leaf([1.0])
        y = F.sum(state * w)
        F.assign(state, state + 1)
        y.backward()
        assert (w.g.item(), state.item()) == (2, 3)


def test_a_second_backward_never_takes_newer_values():
    for _ in range(REPEATS):
        x, w = data([1, 2]), leaf([1, 1])
        y = x * w
        y.backward(clear_buffer=True)
        x.d = 7
        with pytest.raises(RuntimeError, match="call forward again"):
            y.backward()


def test_a_weight_that_is_frozen_for_a_while_keeps_its_value_for_backward():
    w = leaf([3.0])
    y = w * w
    w.need_grad = False
    y.item()
    w.apply(need_grad=True, d=7)
    y.backward()
    assert w.g == 6


@pytest.mark.parametrize("is_viewed", [False, True])
def test_grad_uses_the_old_values_of_an_input_that_needs_no_gradient(is_viewed):
    for _ in range(REPEATS):
        x = data([3.0])
        view = x.d if is_viewed else None
        y = x * x
        (x.d if view is None else view).fill(7)
        assert nn.grad(y, x)[0].item() == 6


def test_a_gradient_penalty_is_one_plan(runs):
    w = leaf([2.0])
    for i in range(REPEATS):
        runs.clear()
        w.grad.zero()
        x = leaf([i])
        (slope,) = nn.grad(F.sum(F.relu(x * w) ** 2), x)
        F.sum(slope**2).backward(clear_buffer=True)
        assert (w.g.item(), len(runs)) == (128 * i * i, 1)


def test_empty_results_are_computed_too():
    w = leaf(np.ones((3, 2)))
    for _ in range(REPEATS):
        y = F.relu(F.affine(data(np.ones((0, 3))), w))
        total = F.sum(y)
        total.backward()
        assert (y.d.shape, y.g.shape, total.item(), w.g.any()) == ((0, 2), (0, 2), 0, False)


def test_a_call_keeps_the_context_and_modes_of_its_line():
    x = data([-1.0])
    with nn.context_scope(get_extension_context("numpy", type_config="double")):
        y = F.log(x)
    with nn.debug_nans():
        assert np.isnan(y.d)
        with pytest.raises(FloatingPointError):
            F.log(x)
    assert y.dtype == np.float64


def test_state_has_its_new_dtype_at_once():
    counter = nn.Variable.from_numpy_array(np.int64([1]))
    F.assign(counter, data([2.5]))
    dtype = counter.dtype
    assert counter.d.dtype == dtype


def test_a_users_function_runs_at_its_call():
    calls = []

    class Noisy(nn.Function):
        def setup(self, inputs):
            return inputs

        def forward(self, inputs, outputs):
            calls.append(inputs[0].item())
            outputs[0][...] = inputs[0]

    class Wrapper(Composite):
        def expand(self, inputs):
            return (Noisy()(inputs[0] + 1),)

    Noisy()(data([1]) * 2)
    assert calls == [2]
    Wrapper()(data([2]))
    assert calls == [2, 3]


TABLE = data([0.0])


class AddsTable(Composite):
    def expand(self, inputs):
        return (inputs[0] + TABLE,)


def test_a_leaf_that_an_expansion_captures_is_read_at_the_call():
    TABLE.d = 1
    y = AddsTable()(data([1]))
    TABLE.d = 5
    assert y.item() == 2


def test_a_wrong_shape_raises_at_the_call():
    with pytest.raises(ValueError, match="do not broadcast"):
        F.exp(data([1, 2])) + data([1, 2, 3])


@pytest.mark.parametrize("trains", [False, True])
def test_a_wrong_index_names_its_line_and_spoils_only_what_follows_from_it(trains):
    table, counter = leaf(np.ones((3, 2))), data([0])

    def step(index):
        before = F.assign(counter, data([1]) + counter.item())
        line = next_line()
        rows = F.embed(nn.Variable.from_numpy_array(np.array([index])), table)
        return line, before, F.sum(rows), F.rand(shape=(2,))

    for i in range(REPEATS):
        nn.seed(i)
        expected = F.rand(shape=(2,)).d, F.rand(shape=(2,)).d
        step(0)[2].backward()
        table.grad.zero()
        nn.seed(i)
        line, before, loss, noise = step(3)
        with pytest.raises(ValueError, match="index 3 is out of range") as raised:
            loss.backward() if trains else loss.item()
        assert line in str(raised.value)
        assert before.item() == counter.item() == 2 * i + 2
        assert not table.g.any()
        np.testing.assert_array_equal([noise.d, F.rand(shape=(2,)).d], expected)
        with pytest.raises(RuntimeError, match="index 3 is out of range"):
            loss.item()


def test_a_gpu_names_the_line_of_a_wrong_index_at_the_next_read(cuda):
    table = leaf(np.ones((3, 2)))
    for _ in range(3):
        line = next_line()
        loss = F.sum(F.embed(nn.Variable.from_numpy_array(np.array([3])), table))
        with pytest.raises(ValueError, match="index 3 is out of range") as raised:
            loss.backward()
            loss.item()
        assert line in str(raised.value)


def test_an_interrupted_run_leaves_no_wrong_value(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    y = F.exp(F.cos(data([1, 2, 3, 4, 5])))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(binding.Part, "_launch", interrupt)
        y.d  # noqa: B018
    with pytest.raises(RuntimeError):
        y.d  # noqa: B018


def test_threads_record_side_by_side():
    w, wrong = leaf(np.arange(4)), []

    def work(number):
        for i in range(40):
            y = F.sum(F.relu(data([number, i, 0, 1]) * w))
            wrong.extend([] if y.item() == i + 3 else [(number, i)])

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    y = in_thread(lambda: F.sum(w * w))
    y.backward()
    assert w.g.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("style", ["graph", "no_grad", "running sum"])
def test_a_loop_that_reads_nothing_keeps_few_of_its_inputs(style, monkeypatch):
    monkeypatch.setattr(tape, "_BYTES", 10_000)
    w, total, inputs = leaf(np.ones(250)), 0, []
    for _ in range(100):
        x = data(np.ones(250))
        inputs.append(weakref.ref(x.data._storage))
        with nn.no_grad(style != "graph"):
            y = F.reshape(F.sum(x * w), (1,))
            total = total + y if style == "running sum" else y
        assert sum(x() is not None for x in inputs) <= 12
    assert total.item() == (25_000 if style == "running sum" else 250)


def test_a_model_that_is_dropped_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        w = leaf(np.ones(5))
        for _ in range(REPEATS):
            F.sum(F.tan(data(np.ones(5)) * w)).backward()
        arrays = [weakref.ref(a._storage.copies[HOST]) for a in (w.data, w.grad)]
        del w
        assert not [array for array in arrays if array() is not None]
    finally:
        gc.enable()


def test_equal_numbers_of_other_types_or_signs_are_other_calls():
    x = nn.Variable.from_numpy_array(np.int64([3]))
    assert [(x * number).dtype.kind for number in (1, 1.0, 1)] == ["i", "f", "i"]
    assert [np.signbit((data([1]) * zero).item()) for zero in (0.0, -0.0)] == [False, True]


def test_keywords_may_give_the_inputs_in_any_order():
    a, b = data([5]), data([3])
    assert [F.sub2(x1=y, x0=x).item() for x, y in [(a, a), (a, b), (b, a)]] == [0, 2, -2]


def test_repr_shows_the_values():
    y = data([1, 2]) * 2
    assert repr(y) == "<Variable((2,), need_grad=False, from MulScalar) [2., 4.]>"
    assert repr(y.data) == "<NdArray((2,), float32) [2., 4.]>"
    assert len(repr(data(np.ones((100, 100))))) < 300
    assert repr(nn.Variable((2,))) == "<Variable((2,), need_grad=False)>"


@pytest.mark.parametrize("is_eager", [True, False])
def test_state_that_is_read_before_and_after_a_write_gives_each_reader_its_own(is_eager):
    for _ in range(REPEATS):
        state, w = data([2.0]), leaf([1.0])
        before = state * w
        with nn.auto_forward(is_eager):
            after = F.sink(F.assign(state, data([3.0])), state * w * w, one_input_grad=True)
        if not is_eager:
            after.forward()
        else:
            after.item()
        w.d = 7
        before.backward()
        after.backward()
        assert w.g.item() == 2 + 2 * 3


@pytest.mark.parametrize("reads_first", [False, True])
def test_clear_buffer_spares_what_is_also_outside_the_graph(reads_first):
    for _ in range(REPEATS):
        w = leaf([1, 2])
        a, b, row = w * 2, w * 3, data([[0, 0]])
        with nn.no_grad():
            column = a.reshape((2, 1))
        row[0] = b.data
        loss = F.sum(a * b * row)
        if reads_first:
            loss.item()
        loss.backward(clear_buffer=True)
        assert (column.d.tolist(), b.d.tolist()) == ([[2], [4]], [3, 6])


@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize("clears", [False, True])
def test_need_grad_false_cuts_a_recurrence_off_from_its_older_weights(reads_first, clears):
    h, w = data([1.0]), leaf([1.0])
    for step in range(1, 4):
        before = h.item()
        h = h * w * w
        loss = F.sum(h.apply(persistent=True))
        if reads_first:
            loss.item()
        w.grad.zero()
        loss.backward(clear_buffer=clears)
        assert w.g.item() == 2 * before * step
        w.d, h.need_grad = step + 1, False


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_update_that_makes_calls_run_counts_as_later_than_them(is_compiled):
    for _ in range(REPEATS):
        x, a, b, solver = leaf([1.0]), leaf([2.0]), leaf([3.0]), S.Sgd(1)
        solver.set_parameters({"a": a, "b": b})
        a.g = b.g = 1
        with nn.auto_forward(False):
            update = nn.compile(a + b, solver=solver) if is_compiled else solver.update
        y = x * a * b
        update()
        y.backward()
        assert x.g.item() == 6


def gradient_by_backward(y, w):
    y.backward()
    return w.g


def gradient_with_a_hook(y, w):
    y.backward(function_pre_hook=lambda node: None)
    return w.g


GRADIENTS = [gradient_by_backward, gradient_with_a_hook, lambda y, w: nn.grad(y, w)[0].d]


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("writes_first", [False, True])
def test_backward_follows_the_order_of_the_calls(writes_first, gradient):
    for _ in range(REPEATS):
        state, w = data([2.0]), leaf([1.0])
        if writes_first:
            written = F.assign(state, data([3.0]))
            y = state * w + written
        else:
            read = state * w
            y = F.assign(state, data([3.0])) + read
        y.item()
        assert gradient(y, w) == (3 if writes_first else 2)


def test_backward_follows_the_order_of_a_later_forward():
    state, w = data([2.0]), leaf([1.0])
    written = F.assign(state, data([3.0]))
    y = state * w + written
    state.d = 5
    y.forward()
    y.backward()
    assert (y.item(), w.g) == (8, 5)


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("is_released", [False, True])
def test_state_that_changed_outside_the_graph_is_not_taken_from_a_later_write(
    is_released, gradient
):
    state, w = data([2.0]), leaf([1.0])
    read = state * w
    if is_released:
        read.backward()
    state.d = 5
    y = read + F.assign(state, data([3.0]))
    with pytest.raises(RuntimeError, match="overwritten since forward"):
        gradient(y, w)
