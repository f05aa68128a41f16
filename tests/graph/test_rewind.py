"""Backward differentiates the forward that ran, whatever is written in between."""

import gc
import weakref

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.graph.snapshot import Snapshot
from nnlayers.runtime import binding
from tests.support.case import assert_close
from tests.support.models import Net
from tests.support.variables import leaf

X, W = np.float32([1, 2]), np.float32([0.5, -0.25])
#: Of sum(sin(x * w) * w), with respect to w.
GRADIENT = np.cos(X * W) * X * W + np.sin(X * W)


def assign(v, held):
    v.d = 7


def through_a_new_view(v, held):
    v.d[0] += 1


def through_an_old_view(v, held):
    held[...] = 7


def zero(v, held):
    v.data.zero()


def another_type(v, held):
    v.d = np.int64([3, 4])


def another_array(v, held):
    v.data = nn.NdArray.from_numpy_array(np.float32([3, 4]))


def by_a_function(v, held):
    F.assign(v, v + 1).forward()


WRITES = [
    assign,
    through_a_new_view,
    through_an_old_view,
    zero,
    another_type,
    another_array,
    by_a_function,
]


def check_write(write, target, style):
    x, w = leaf(X, need_grad=False), leaf(W)

    def build():
        return F.sum(F.sin(x * w) * w)

    loss, written = build(), {"input": x, "weight": w}[target]
    for _ in range(4):
        x.d, w.d = X, W
        held = written.d if write is through_an_old_view else None
        if style == "eager":
            with nn.auto_forward():
                loss = build()
        else:
            hook = id if style == "hooked" else None
            loss.forward(clear_no_need_grad=style == "loop", function_pre_hook=hook)
        write(written, held)
        after = written.data.get_data("r").copy()
        w.grad.zero()
        loss.backward(
            clear_buffer=style == "loop", function_pre_hook=id if style == "hooked" else None
        )
        assert_close(w.g, GRADIENT)
        np.testing.assert_array_equal(written.d, after)


@pytest.mark.parametrize("style", ["plain", "loop", "eager", "hooked"])
@pytest.mark.parametrize("target", ["input", "weight"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_before_backward_does_not_reach_it(write, target, style):
    check_write(write, target, style)


@pytest.mark.parametrize("write", WRITES)
def test_nor_on_any_extension(write, backend):
    check_write(write, "weight", "loop")


def test_nor_when_another_library_writes(context):
    values, w = X.copy(), leaf(W)
    loss = F.sum(F.sin(nn.Variable.from_dlpack(values) * w) * w)
    for _ in range(3):
        values[...] = X
        loss.forward(clear_no_need_grad=True)
        values[...] = 7
        w.grad.zero()
        loss.backward(clear_buffer=True)
        assert_close(w.g, GRADIENT)
        assert (values == 7).all()


def test_nor_through_a_part_of_the_array():
    whole, w = nn.NdArray.from_numpy_array(np.float32([0, *X])), leaf(W)
    x = nn.Variable((2,)).apply(data=whole.narrow(0, 1, 2))
    loss = F.sum(F.sin(x * w) * w)
    loss.forward()
    whole.fill(7)
    loss.backward()
    assert_close(w.g, GRADIENT)


@pytest.mark.parametrize("write", [assign, through_a_new_view])
def test_nor_does_a_write_to_a_result(write):
    w = leaf(W)
    hidden = (leaf(X, need_grad=False) * w).apply(persistent=True)
    loss = F.sum(F.sin(hidden) * w)
    for _ in range(3):
        loss.forward(clear_no_need_grad=True)
        write(hidden, None)
        w.grad.zero()
        loss.backward(clear_buffer=True)
        assert_close(w.g, GRADIENT)


def by_a_solver(v, held):
    solver = S.Sgd(1)
    solver.set_parameters({"v": v.get_unlinked_variable()})
    v.g = 1
    solver.update()


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("write", [by_a_function, by_a_solver])
def test_nor_does_a_plan_that_overwrites_a_result(write, eager):
    w = leaf(W)
    for _ in range(4):
        with nn.auto_forward(eager):
            hidden = leaf(X, need_grad=False) * w
            loss = F.sum(F.sin(hidden) * w)
        if not eager:
            loss.forward()
        write(hidden, None)
        w.grad.zero()
        loss.backward()
        assert_close(w.g, GRADIENT)
        assert (hidden.d != X * W).all()


@pytest.mark.parametrize("style", ["loop", "together", "eager"])
def test_a_gan_may_update_its_critic_before_the_generators_backward(style):
    g, d = leaf([2.0]), leaf([3.0])
    solver = S.Sgd(0.01)
    solver.set_parameters({"d": d})

    def build():
        score = F.sin(g * g * d)
        return F.sum(score * score), F.sum(score * d)

    critic, generator = build()
    for _ in range(4):
        before = d.d.copy()
        if style == "eager":
            with nn.auto_forward():
                critic, generator = build()
        elif style == "together":
            nn.forward_all([critic, generator])
        else:
            generator.forward(clear_no_need_grad=True)
            critic.forward(clear_no_need_grad=True)
        solver.zero_grad()
        critic.backward(clear_buffer=style == "loop")
        solver.update()
        g.grad.zero()
        generator.backward(clear_buffer=True)
        assert d.d != before
        assert_close(g.g, np.cos(4 * before) * 4 * before**2)


@pytest.mark.parametrize("reads_first", [False, True])
def test_an_update_does_not_reach_a_weight_that_was_reshaped(reads_first):
    w, solver = leaf(W), S.Sgd(0.5)
    solver.set_parameters({"w": w})
    with nn.auto_forward():
        row = w.reshape((2, 1)).reshape((1, 2))
        loss = F.sum(F.sin(leaf(X[None], need_grad=False) * row) * row)
    if reads_first:
        loss.item()
    w.g = 1
    solver.update()
    w.grad.zero()
    loss.backward()
    assert_close(w.g, GRADIENT)


def test_a_forward_does_not_reach_what_an_eager_graph_has_read_unlinked():
    x, w = leaf(X, need_grad=False), leaf(W)
    with nn.auto_forward():
        features = x + 0
        earlier = F.sin(features * w)
        earlier.data.get_data("r")
        loss = F.sum(F.sin(features.get_unlinked_variable() * w) * w)
    x.d = 7
    features.forward()
    loss.backward()
    assert_close(w.g, GRADIENT)


def test_another_forward_through_shared_layers_leaves_backward_its_mask_and_input():
    x, w = leaf(np.ones(64), need_grad=False), leaf(np.ones(64))
    trunk = F.dropout(x * w, 0.5)
    y, other = trunk * trunk / 2, F.sum(trunk)
    for _ in range(3):
        x.d = 1
        y.forward(clear_no_need_grad=True)
        x.d = 5
        other.forward()
        w.grad.zero()
        y.backward(clear_buffer=True)
        assert_close(w.g, 2 * y.d)


def test_what_a_hook_assigns_during_backward_stays():
    w = leaf(W)
    y = w * w
    y.forward()
    w.d = 7
    y.backward(function_post_hook=lambda node: setattr(w, "d", 9))
    assert_close(w.g, 2 * W)
    assert w.d.tolist() == [9, 9]


def test_the_seeds_of_a_sink_may_be_set_after_forward():
    w = leaf(W)
    y = w * w
    sink = F.sink(y, one_input_grad=False)
    for seed in (1, 2, 3):
        sink.forward(clear_no_need_grad=True)
        y.g = seed
        w.grad.zero()
        sink.backward(clear_buffer=True)
        assert_close(w.g, 2 * W * seed)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("target", ["input", "weight", "result"])
@pytest.mark.parametrize("write", [through_a_new_view, through_an_old_view])
def test_a_write_through_a_view_does_not_reach_a_repeated_backward(write, target, eager):
    x, w = leaf(X, need_grad=False), leaf(W)
    with nn.auto_forward(eager):
        h = x * w
        written = {"input": x, "weight": w, "result": h}[target]
        held = written.d if write is through_an_old_view else None
        loss = F.sum(F.sin(h) * w)
    if not eager:
        loss.forward()
    for _ in range(3):
        w.grad.zero()
        loss.backward()
        assert_close(w.g, GRADIENT)
        write(written, held)


def test_eager_graphs_that_outlive_their_backward_do_not_pile_up_on_a_weight():
    w, losses, counts = leaf(W), [], []
    for _ in range(12):
        with nn.auto_forward():
            losses.append(F.sum(w * w))
        losses[-1].backward()
        w.d[...] += 1
        counts.append(len(w.data._storage.snapshots))
    assert counts[-1] == counts[6]


@pytest.mark.parametrize("earlier", ["backward", "clear_buffer"])
def test_values_that_were_not_kept_raise_once_they_are_overwritten(earlier):
    x, w = leaf(X, need_grad=False), leaf(W)
    y = x * w
    y.forward(clear_buffer=earlier == "clear_buffer")
    if earlier == "backward":
        y.backward()
    x.d = 7
    with pytest.raises(RuntimeError, match="call forward again"):
        y.backward()
    assert (x.d == 7).all()


@pytest.mark.parametrize("write", [assign, through_a_new_view, another_array])
def test_an_eager_graph_that_read_two_values_from_one_variable_raises(write):
    x, w = leaf(X, need_grad=False), leaf(W)
    with nn.auto_forward():
        first = x * w
        write(x, None)
        with pytest.raises(RuntimeError, match="in another Variable"):
            (first + x * w).backward()


def test_an_eager_graph_may_look_at_its_weights_between_uses():
    w = leaf([1.0])
    with nn.auto_forward():
        y = w
        for _ in range(10):
            assert w.d == 1
            y = y * w
    w.d = 2
    y.backward()
    assert w.g == 11


@pytest.mark.parametrize("how", ["loop", "stepwise", "compiled"])
def test_an_ordinary_loop_copies_nothing(how, monkeypatch):
    monkeypatch.setattr(Snapshot, "save", lambda *_: pytest.fail("copied"))
    assert np.isfinite(Net(how).train().loss.d)


def test_a_loop_that_writes_before_backward_is_still_replayed(monkeypatch):
    net = Net("loop")
    for i in range(8):
        if i == 5:
            monkeypatch.setattr(binding.Part, "_operands", lambda *_: pytest.fail("again"))
        net.forward()
        net.feed()
        net.finish()
    assert np.isfinite(net.loss.d)


def test_old_values_go_with_their_graph_and_do_not_pile_up():
    w = leaf(W)
    with nn.auto_forward():
        outputs = []
        for value in range(20):
            outputs.append(w * w)
            w.d = value
    copies = [weakref.ref(old) for s in w.data._storage.snapshots for _, old in s().copies.values()]
    assert len(copies) == 4
    gc.disable()
    try:
        outputs.clear()
        assert not any(copy() for copy in copies)
    finally:
        gc.enable()


def spectral_norm(w, state):
    return F.spectral_norm(w, F.reshape(state, (3,), inplace=False), dim=1, itr=2)


def batch_norm(w, state):
    one = leaf(np.ones((1, 3)), need_grad=False)
    return F.batch_normalization(w * state, one, one, state, F.identity(one), batch_stat=True)


def mean_subtraction(w, state):
    return F.mean_subtraction(w * state, state.reshape((3,)), F.identity(leaf([0], False))) ** 2


def assignment(w, state):
    return w * state + F.assign(state, state * 3) * w


@pytest.mark.parametrize("how", ["plain", "cleared", "hooked", "loop", "compiled", "eager"])
@pytest.mark.parametrize("layer", [spectral_norm, batch_norm, mean_subtraction, assignment])
def test_state_may_come_from_a_function(layer, how):
    rng = np.random.default_rng(0)
    weights, source, scale = (rng.normal(size=s) for s in [(4, 3), (1, 3), (4, 3)])

    def build(state):
        w = leaf(weights)
        return w, F.sum(layer(w, state) * scale)

    u = leaf(source)
    w, loss = build(F.exp(u))
    for _ in range(3):
        state = leaf(np.exp(source))
        reference, expected = build(state)
        expected.forward()
        expected.backward()
        w.grad.zero()
        u.grad.zero()
        if how == "compiled":
            nn.compile(loss, backward=True)()
        elif how == "eager":
            with nn.auto_forward():
                w, loss = build(F.exp(u))
            loss.backward()
        else:
            loss.forward(clear_buffer=how == "cleared", clear_no_need_grad=how == "loop")
            loss.backward(
                clear_buffer=how == "loop", function_pre_hook=id if how == "hooked" else None
            )
        assert_close(w.g, reference.g)
        assert_close(u.g, state.g * np.exp(source))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("layer", [spectral_norm, batch_norm, mean_subtraction, assignment])
def test_grad_also_sees_state_as_it_was(layer, eager):
    rng = np.random.default_rng(0)
    weights, source, scale = (rng.normal(size=s) for s in [(4, 3), (1, 3), (4, 3)])
    w, u = leaf(weights), leaf(source)
    with nn.auto_forward(eager):
        loss = F.sum(layer(w, F.exp(u)) * scale)
        gradients = nn.grad(loss, [w, u])
    if not eager:
        nn.forward_all([loss, *gradients])
    values = [gradient.d.copy() for gradient in gradients]
    loss.forward()
    loss.backward()
    for have, x in zip(values, (w, u), strict=True):
        assert_close(np.broadcast_to(have, x.shape), x.g)


def test_an_eager_grad_uses_the_values_of_forward():
    x, w = leaf(X, need_grad=False), leaf(W)
    with nn.auto_forward():
        loss = F.sum(F.sin(x * w) * w)
        x.d = w.d = 7
        assert_close(nn.grad(loss, w)[0].d, GRADIENT)


@pytest.mark.parametrize("write", WRITES)
def test_so_does_the_backward_of_an_eager_grad(write):
    w, v = leaf(W), leaf(X)
    held = w.d if write is through_an_old_view else None
    with nn.auto_forward():
        y = F.sin(w)
        write(w, held)
        new = w.data.get_data("r").copy()
        later = F.sum(w * v)
        (slope,) = nn.grad([y], [w])
    w.grad.zero()
    slope.backward()
    assert_close(w.g, -np.sin(W))
    later.backward()
    assert_close(v.g, new)
