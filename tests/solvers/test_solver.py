import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from tests.support.case import assert_close


def attach(solver, **gradients):
    """Parameters of ones, with these gradients."""
    parameters = {
        name: nn.Variable.from_numpy_array(np.ones(len(g), np.float32), np.float32(g), True)
        for name, g in gradients.items()
    }
    solver.set_parameters(parameters)
    return list(parameters.values())


def test_clipping_is_per_parameter_and_survives_overflowing_squares(context):
    solver = S.Sgd()
    huge, zero, small, empty = attach(solver, a=[3e20, 4e20], b=[0, 0], c=[0.3, 0.4], d=[])
    solver.clip_grad_by_norm(1)
    assert_close([huge.g, zero.g, small.g], [[0.6, 0.8], [0, 0], [0.3, 0.4]])
    assert empty.g.size == 0


def test_global_clipping_scales_all_alike(context):
    solver = S.Sgd()
    a, b = attach(solver, a=[3, 0], b=[0, 4])
    solver.clip_grad_by_global_norm(10)
    assert_close([a.g, b.g], [[3, 0], [0, 4]])
    solver.clip_grad_by_global_norm(1)
    assert_close([a.g, b.g], [[0.6, 0], [0, 0.8]])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("gradient", "clipped"), [([3e20, 4e20], [0.6, 0.8]), ([0, 0], [0, 0])])
def test_global_clipping_survives_overflow_and_zero(gradient, clipped, compiled, context):
    solver = S.Sgd(1)
    (w,) = attach(solver, w=gradient)
    if compiled:
        nn.compile(F.sum(w * np.float32(gradient)), solver=solver, clip_norm=1)()
    else:
        solver.clip_grad_by_global_norm(1)
        solver.update()
    assert_close(1 - w.d, clipped)


def test_global_clipping_adds_squares_that_overflow_to_those_that_do_not(context):
    solver = S.Sgd()
    a, b = attach(solver, a=[2.4e19], b=[1e19])
    solver.clip_grad_by_global_norm(13)
    assert_close([a.g, b.g], [[12], [5]])


@pytest.mark.parametrize(
    ("value", "found"), [(3e38, (0, 0, 0)), (-np.inf, (1, 0, 1)), (np.nan, (0, 1, 1))]
)
def test_checks_tell_inf_from_nan(context, value, found):
    solver = S.Sgd()
    attach(solver, a=[1, 2], b=[0, value], c=[])
    checks = (solver.check_inf_grad, solver.check_nan_grad, solver.check_inf_or_nan_grad)
    assert tuple(check() for check in checks) == found
    solver.zero_grad()
    assert solver.check_inf_or_nan_grad() is False


def test_changing_rates_build_one_graph_each(context):
    solver = S.Sgd()
    (w,) = attach(solver, w=[1, 2])
    expected, programs = np.array([1.0, 2.0]), set()
    run = solver._programs.get
    solver._programs.get = lambda key, make: (programs.add(key), run(key, make))[1]
    for rate in (0.5, 0.25, 2.0):
        solver.weight_decay(rate)
        solver.scale_grad(rate)
        solver.clip_grad_by_norm(100 * rate)
        expected = (expected + rate) * rate
    assert_close(w.g, expected)
    assert len(programs) == 3


def test_fused_decay_holds_for_one_update_and_leaves_gradients():
    solver = S.SgdW(lr=0.1, momentum=0, wd=0.01)
    (w,) = attach(solver, w=[0])
    for rate, factor in [(None, 0.99), (0.5, 0.5), (None, 0.99), (0, 1)]:
        w.d, w.g = 1, 0
        if rate is not None:
            solver.weight_decay(rate)
        solver.update()
        assert_close([w.d, w.g], [[factor], [0]])


def test_untouched_gradients_are_skipped_and_hooks_count_the_rest():
    solver, calls = S.AdamW(), []
    a, b = attach(solver, a=[1], b=[1])
    solver.zero_grad()
    a.g = 1
    solver.update(lambda: calls.append("pre"), lambda: calls.append("post"))
    assert [state.t for state in solver.get_states().values()] == [1, 0]
    assert a.d < 1 and b.d == 1 and calls == ["pre", "post"]


def test_one_parameter_under_two_names_is_refused():
    w = nn.Variable((1,), need_grad=True)
    with pytest.raises(ValueError, match="'a' and 'b' are one parameter"):
        S.Sgd().set_parameters({"a": w, "b": w.get_unlinked_variable()})


def test_set_parameters_keeps_state_only_when_asked():
    solver = S.Adam()
    (w,) = attach(solver, w=[1])
    solver.update()
    solver.set_parameters({"other": nn.Variable((2,))}, reset=False)
    solver.remove_parameters(["other"])
    solver.set_parameters({"w": w}, retain_state=True)
    assert {key: state.t for key, state in solver.get_states().items()} == {"w": 1}
    solver.setup({"w": w})
    assert solver.get_states()["w"].t == 0


def test_an_array_of_one_element_is_a_number():
    solver = S.Momentum(np.array(0.25), np.float32([0.5]))
    solver.set_learning_rate(np.array([0.125]))
    assert (solver.info, solver.learning_rate()) == ({"lr": 0.25, "momentum": 0.5}, 0.125)


def test_lars_survives_overflowing_squares():
    solver = S.Lars(1, coefficient=0.1)
    (w,) = attach(solver, w=[3e20, 4e20])
    w.d = np.float32([3, 4])
    solver.update()
    np.testing.assert_allclose(w.d, [2.7, 3.6], rtol=1e-6)


def test_set_states_continues_another_solver():
    first, second = S.Adam(0.1), S.Adam(0.1)
    (a,), (b,) = attach(first, w=[1, -2]), attach(second, w=[3, 1])
    first.update()
    second.set_states(first.get_states())
    b.d, a.g = a.d, b.g
    first.update()
    second.update()
    np.testing.assert_array_equal(a.d, b.d)


def test_states_that_do_not_fit_change_nothing():
    source, target = S.Adam(), S.Adam()
    attach(source, a=[1], b=[1, 2])
    attach(target, a=[1], b=[1])
    source.update()
    with pytest.raises(ValueError, match="'b' has states"):
        target.set_states(source.get_states())
    assert target.get_states()["a"].t == 0
    with pytest.raises(ValueError, match="no parameter 'a'"):
        S.Adam().set_states(source.get_states())


@pytest.mark.parametrize(
    ("base", "arguments"), [(S.Solver, ()), (S.AdamW, ()), (S.ParameterAverage, ({},))]
)
def test_init_calls_nothing_that_a_subclass_may_override(base, arguments):
    used = []
    public = [name for name in vars(S.Solver) if not name.startswith("_")]
    spies = {name: property(lambda _, name=name: used.append(name)) for name in public}
    type("Wrapper", (base,), spies)(*arguments)
    assert "set_learning_rate" in spies and used == []


def test_an_update_with_no_parameters_says_so():
    with pytest.warns(UserWarning, match="Adam has no parameters") as caught:
        S.Adam().update()
    assert caught[0].filename == __file__


def test_info_rebuilds_the_solver():
    solver = S.Lamb(eta=0.5, gamma_u=3)
    assert S.Lamb(**solver.info).info == solver.info
    assert (solver.name, solver.info["eta"], solver.info["gamma_u"]) == ("Lamb", 0.5, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: S.Adam(beta2=1), "beta2 must be at least 0 and below 1"),
        (lambda: S.Adam("1e-3"), "alpha must be a number"),
        (lambda: S.AdamW(alpha=0), "alpha must not be 0"),
        (lambda: S.Muon(momentum=1), "momentum must be at least 0 and below 1"),
        (lambda: S.Muon(steps=0.5), "steps must be a positive integer"),
        (lambda: attach(S.Muon(), b=[1]), "'b': Muon updates matrices"),
        (lambda: S.Sgd().set_learning_rate(np.nan), "learning_rate must be finite"),
        (lambda: S.Sgd().set_learning_rate("1e-3"), "learning_rate must be a number"),
        (lambda: S.Sgd().clip_grad_by_norm(-1), "must not be negative"),
        (lambda: S.Sgd().set_parameters([nn.Variable()]), "must map names to Variables"),
        (lambda: S.Sgd().set_parameters({"w": np.ones(2)}), "'w' must be a Variable"),
        (lambda: S.CosineScheduler(1, 0), "max_iter must be positive"),
        (lambda: S.ParameterAverage({}, decay=2), "decay must be between"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (S.CosineScheduler(2, 3), [2, 1.5, 0.5, 0]),
        (S.ExponentialScheduler(2, 0.5, 2), [2, 2, 1, 1, 0.5]),
        (S.PolynomialScheduler(2, 2, 0.5), [2, 2**0.5, 0, 0]),
        (S.StepScheduler(2, 0.5, [1, 3]), [2, 1, 1, 0.5]),
        (S.LinearWarmupScheduler(S.StepScheduler(3, 0.5, [1]), 3), [1, 1, 1.5, 1.5]),
    ],
)
def test_schedules(scheduler, rates):
    assert_close([scheduler.get_learning_rate(i) for i in range(len(rates))], rates)


@pytest.mark.parametrize(("warmup", "decays"), [(False, [0.15, 0.15]), (True, [0.1, 0.15])])
def test_parameter_average(context, warmup, decays):
    w = nn.Variable.from_numpy_array(np.float32([1, 2]))
    average, expected = S.ParameterAverage({"w": w}, 0.15, warmup), np.array([1.0, 2.0])
    for value, decay in zip((3, 5), decays, strict=True):
        w.d = value
        average.update()
        expected = decay * expected + (1 - decay) * value
    with average.applied():
        assert_close(w.d, expected)
        with pytest.raises(RuntimeError, match="inside applied"):
            average.update()
    assert_close([w.d, average.averages["w"].d], [[5, 5], expected])
