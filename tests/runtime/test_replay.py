"""What changes between replays takes effect or raises, compiled and in the unchanged loop."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.runtime import runner
from tests.support.case import assert_close
from tests.support.models import Net, assert_as_stepwise
from tests.support.variables import leaf

both_ways = pytest.mark.parametrize("how", ["compiled", "loop"])


def new_learning_rate(net):
    net.solver.set_learning_rate(0.3)


def assigned_weights(net):
    net.w.d = np.full(net.w.shape, 0.25, np.float32)


def weights_written_through_a_view(net):
    net.w.d[0] += 1


def input_written_through_a_view(net):
    net.x.d[1:] *= -2


def filled_input(net):
    net.x.data.fill(0.5)


def write_after_zero(net):
    net.w.data.zero()
    net.w.d[1] = 0.5


def write_after_fill(net):
    net.x.data.fill(3)
    net.x.d[0] = -1


def replaced_input_array(net):
    net.x.data = nn.NdArray.from_numpy_array(np.eye(4, 3, dtype=np.float32))


def replaced_parameter_array(net):
    net.w.data = nn.NdArray.from_numpy_array(np.eye(3, 5, dtype=np.float32))


def replaced_gradient_array(net):
    net.w.grad = nn.NdArray(net.w.shape)


def rewired_parameter(net):
    net.w.rewire_on(leaf(np.eye(3, 5)))


def reset_solver_state(net):
    net.solver.set_parameters(net.parameters)


def written_solver_state(net):
    net.solver.get_states()["first/affine/W"].pstate["m"].d[...] = 1


def integer_input(net):
    net.x.d = np.arange(12, dtype=np.uint8).reshape(4, 3)


def float64_weights(net):
    net.w.d = np.eye(3, 5)


def frozen_parameter(net):
    net.w.need_grad = False


def frozen_intermediate(net):
    net.hidden.need_grad = False


def removed_parameter(net):
    net.solver.remove_parameters(["first/affine/W"])


def inserted_function(net):
    net.hidden.rewire_on(F.sin(net.hidden.parent.inputs[0]))


#: These leave the kernels as they are.
NEW_VALUES = [
    new_learning_rate,
    assigned_weights,
    weights_written_through_a_view,
    input_written_through_a_view,
    filled_input,
    write_after_zero,
    write_after_fill,
    replaced_input_array,
    replaced_parameter_array,
    replaced_gradient_array,
    rewired_parameter,
    reset_solver_state,
    written_solver_state,
]
NEW_PLANS = [
    integer_input,
    float64_weights,
    frozen_parameter,
    frozen_intermediate,
    removed_parameter,
    inserted_function,
]


def check_change(change, how):
    def script(net):
        net.train()
        change(net)
        net.run()
        net.train()

    assert_as_stepwise(script, how)


@both_ways
@pytest.mark.parametrize("change", [*NEW_VALUES, frozen_parameter])
def test_a_change_takes_effect(change, how, context):
    check_change(change, how)


@both_ways
@pytest.mark.parametrize("change", NEW_PLANS)
def test_a_change_makes_a_new_plan(change, how, uncompiled_cpu):
    check_change(change, how)


@both_ways
@pytest.mark.parametrize("change", NEW_PLANS)
def test_a_change_is_captured_again(change, how, cuda):
    check_change(change, how)


@both_ways
def test_a_parameter_thaws(how, uncompiled_cpu):
    def script(net):
        for net.w.need_grad in (False, True, False, True):
            net.train()

    assert_as_stepwise(script, how)


@both_ways
def test_adam_counts_replayed_steps(how, context):
    def script(net):
        for rate in (0.1, 0.01):
            net.solver.set_learning_rate(rate)
            net.train()
        assert {state.t for state in net.solver.get_states().values()} == {8}

    assert_as_stepwise(script, how, solver=S.Adam)


@both_ways
def test_a_changed_shape_raises_until_it_is_changed_back(how, context):
    def script(net):
        net.train()
        net.x.reset_shape((8, 3), force=True)
        with pytest.raises(ValueError, match="build the graph again"):
            net.train(1)
        net.x.reset_shape((4, 3), force=True)
        net.train()

    assert_as_stepwise(script, how)


def test_a_changed_shape_that_leaves_the_results_shapes_takes_effect(context):
    x = leaf([1, 2])
    total = F.sum(x)
    step = nn.compile(total, backward=True)
    step()
    x.reset_shape((3,), force=True)
    x.d = 2
    step()
    assert (total.d, x.g.tolist()) == (6, [1, 1, 1])


@both_ways
def test_values_and_rates_plan_nothing_anew(how, context, monkeypatch):
    net = Net(how).train(6)
    monkeypatch.setattr(runner, "plan_for", lambda *_: pytest.fail("planned again"))
    before = net.w.d.copy()
    for change in NEW_VALUES[:7]:
        change(net)
        net.train(1)
        assert np.isfinite(net.loss.d)
    assert (net.w.d != before).all()


@both_ways
def test_dropout_draws_a_new_mask_on_each_replay(how, context):
    x = leaf(np.ones(256))
    y = F.dropout(x, 0.5)
    step, masks = nn.compile(y, backward=True), set()
    for _ in range(6):
        if how == "compiled":
            step()
        else:
            x.grad.zero()
            y.forward(clear_no_need_grad=True)
            y.backward(clear_buffer=True)
        np.testing.assert_array_equal(x.g, y.d)
        masks.add(y.d.tobytes())
    assert len(masks) == 6


@both_ways
def test_a_value_that_was_fused_away_says_how_to_keep_it(how, context):
    net = Net(how).train()
    for read in (lambda: net.hidden.d, lambda: net.hidden.g):
        with pytest.raises(RuntimeError, match=r"\.persistent = True"):
            read()


@both_ways
def test_persistent_set_between_replays_keeps_the_value_and_gradient(how, uncompiled_cpu):
    net = Net(how).train()
    net.y.persistent = True
    for _ in range(4):
        net.train(1)
        assert_close(net.loss.d, ((net.y.d - 1) ** 2).mean())
        assert_close(net.y.g, (net.y.d - 1) / 4)


def test_an_older_value_is_not_left_behind_by_a_step(context):
    net = Net()
    net.loss.forward()
    assert net.hidden.d.any()
    net.train(1)
    with pytest.raises(RuntimeError, match="not kept"):
        _ = net.hidden.d


@pytest.mark.parametrize("period", [1, 3])
def test_a_loop_that_reads_a_value_before_backward_goes_on_getting_it(period, uncompiled_cpu):
    net = Net("loop")
    for i in range(7):
        net.feed()
        net.forward()
        if i % period == 0:
            assert_close(net.loss.d, ((net.y.d - 1) ** 2).mean())
        net.finish()


@pytest.mark.parametrize(
    "read", [lambda array: array.get_data("r"), lambda array: (array + 0).data]
)
def test_so_does_a_loop_that_reads_it_through_its_array(read):
    net = Net("loop")
    for _ in range(3):
        net.forward()
        bias = net.parameters["first/affine/b"]
        assert_close(read(net.hidden.data), np.tanh(net.x.d @ net.w.d + bias.d))
        net.finish()


def test_a_loop_may_read_leaves_and_make_other_graphs_before_backward(uncompiled_cpu):
    def script(net):
        for _ in range(5):
            net.feed()
            net.forward()
            assert net.x.d.any() and net.w.d.any()
            S.Sgd().set_parameters({"other": leaf([1])})
            net.finish()

    assert_as_stepwise(script, "loop")


@both_ways
def test_validation_between_steps_sees_the_new_weights(how, context):
    net = Net(how)
    x = leaf(np.eye(3), need_grad=False)
    y = F.affine(x, net.w)
    validate = nn.compile(y)
    for _ in range(4):
        net.train(1)
        validate()
        assert_close(y.d, net.w.d)


def test_compiled_steps_and_the_loop_may_take_turns(context):
    def script(net):
        for how in ("compiled", "loop", "compiled", "loop"):
            net.how = how if net.how != "stepwise" else net.how
            net.train()

    assert_as_stepwise(script, "loop")


def test_a_parameter_that_thaws_amid_accumulation_starts_from_zero(uncompiled_cpu):
    a, b = leaf([1.0]), leaf([1.0])
    solver = S.Sgd(1)
    solver.set_parameters({"a": a, "b": b})
    step = nn.compile(F.sum(a + b), solver=solver, accumulate=2, keep_grads=True)
    for b.need_grad in (True, True, False, True):
        step()
    assert (a.d, b.d) == (1 - 4, 1 - 3)


def test_a_parameter_that_freezes_amid_accumulation_stays(uncompiled_cpu):
    a, b = leaf([1.0]), leaf([1.0])
    solver = S.Sgd(1)
    solver.set_parameters({"a": a, "b": b})
    step = nn.compile(F.sum(a + b), solver=solver, accumulate=2)
    for b.need_grad in (True, False, True, True):
        step()
    assert (a.d, b.d) == (1 - 4, 1 - 2)


@pytest.mark.parametrize("hook", [None, lambda node: None], ids=["planned", "stepwise"])
def test_backward_sees_state_as_it_was_before_an_assignment(hook):
    x, state = leaf([1]), leaf([2], need_grad=False)
    y = state * x + F.assign(state, leaf([30], need_grad=False)) * x
    y.forward()
    y.backward(function_pre_hook=hook)
    assert (x.g, state.d) == (32, 30)


@pytest.mark.parametrize("hook", [None, id])
def test_a_cleared_result_is_computed_again_from_the_earlier_state(hook):
    x, state = leaf([1]), leaf([2], need_grad=False)
    y = (state * x) ** 2 + F.assign(state, leaf([30], need_grad=False))
    y.forward(clear_buffer=True)
    y.backward(function_pre_hook=hook)
    assert (x.g, state.d) == (8, 30)


@both_ways
def test_loaded_parameters_take_effect(how, context, tmp_path):
    def script(net):
        nn.save_parameters(tmp_path / "start.safetensors")
        net.train()
        nn.load_parameters(tmp_path / "start.safetensors")
        net.train(1)

    assert_as_stepwise(script, how)


@both_ways
@pytest.mark.parametrize("mode", [nn.auto_forward, nn.no_grad, nn.recompute])
def test_a_building_mode_does_not_reach_into_a_step(mode, how, uncompiled_cpu):
    def script(net):
        with mode(net.how != "stepwise"):
            net.train()

    assert_as_stepwise(script, how)


def test_backward_after_a_compiled_call_is_right_or_raises(uncompiled_cpu):
    net = Net()
    net.loss.forward()
    net.loss.backward()
    expected = net.w.g.copy()
    net.solver.zero_grad()
    nn.compile(net.loss)()
    net.loss.backward()
    assert_close(net.w.g, expected)
    net.step()
    with pytest.raises(RuntimeError, match="call forward again"):
        net.loss.backward()


def test_a_step_goes_on_after_a_bad_label(context):
    w, label = leaf([[0, 0]]), leaf([[0]], need_grad=False)
    solver = S.Sgd(1)
    solver.set_parameters({"w": w})
    loss = F.mean(F.softmax_cross_entropy(w, label))
    step = nn.compile(loss, solver=solver)
    for _ in range(3):
        step()
    label.d = 2
    with pytest.raises((ValueError, IndexError), match="label"):
        step()
        _ = loss.d
    w.d, label.d = 0, 1
    step()
    assert_close(w.d, [[-0.5, 0.5]])


@pytest.mark.parametrize("shares_trunk", [False, True])
def test_a_loop_may_now_and_then_add_to_other_gradients(shares_trunk, context):
    def script(net):
        penalty = F.sum((net.hidden if shares_trunk else net.w) ** 2)
        for step in range(6):
            net.feed()
            net.forward()
            net.solver.zero_grad()
            if step % 3 == 2:
                penalty.forward()
                penalty.backward()
            assert net.x.d.any()
            net.loss.backward(clear_buffer=net.how == "loop")
            net.solver.update()

    assert_as_stepwise(script, "loop")


@pytest.mark.parametrize(
    "options", [{}, {"grad": 2, "clear_buffer": True}, {"function_pre_hook": id}], ids=str
)
@pytest.mark.parametrize("change", [0, 1])
def test_another_kind_of_backward_uses_the_inputs_of_forward(change, options):
    def script(net):
        net.train().forward()
        if net.how == "loop":
            net.x.d[0] += change
        net.loss.backward(**options)
        net.solver.update()

    assert_as_stepwise(script, "loop")
