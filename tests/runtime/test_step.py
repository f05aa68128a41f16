"""`nn.compile`'s arguments, and the ways to look inside a step."""

import inspect
import re

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.plan.pipeline import OPTIONAL_PASSES
from tests.support.case import assert_close
from tests.support.models import Net, assert_as_stepwise
from tests.support.plans import stages
from tests.support.variables import leaf


def test_forward_only_computes_every_output_and_no_gradient(context):
    x = leaf([1, 2])
    doubled = x * 2
    outputs = [doubled, F.sum(doubled)]
    step = nn.compile(outputs)
    for x.d in np.float32([[1, 2], [3, 4], [5, 6]]):
        step()
        assert (doubled.d.tolist(), outputs[1].d) == ((2 * x.d).tolist(), 2 * x.d.sum())
    assert not x.g.any()


def test_backward_overwrites_gradients_from_the_first_output_alone(context):
    x, unreached = leaf([1, 2]), leaf([3])
    x.g = unreached.g = 9
    loss, other = F.sum(x * x), x * unreached
    step = nn.compile([loss, other], backward=True)
    for _ in range(3):
        step()
        assert (x.g.tolist(), unreached.g, other.d.tolist()) == ([2, 4], 9, [3, 6])


def test_compiling_and_dumping_change_nothing(context):
    net = Net()
    before = net.observe()
    net.step.dump()
    np.testing.assert_equal(net.observe(), before)


def test_odd_outputs(context):
    x = leaf([1, 2], need_grad=False)
    y = x + 1
    flat = F.reshape(x, (2, 1))
    nn.compile([y, x, y, flat], backward=True)()
    assert (y.d.tolist(), x.d.tolist(), flat.d.tolist()) == ([2, 3], [1, 2], [[1], [2]])


def test_results_are_in_c_order_whatever_the_layout_inside(context):
    x = leaf(np.arange(6).reshape(2, 3))
    y = F.transpose(x, (1, 0)) * 2
    nn.compile(y, backward=True)()
    assert y.d.flags.c_contiguous and x.g.flags.c_contiguous
    np.testing.assert_array_equal(y.d, 2 * x.d.T)


def test_a_solver_moves_only_its_own_parameters_that_the_loss_reaches(context):
    own, foreign, unused = leaf([1]), leaf([2]), leaf([3])
    solver = S.Sgd(1)
    solver.set_parameters({"own": own, "unused": unused})
    nn.compile(F.sum(own * foreign), solver=solver, weight_decay=0.5)()
    assert (own.d, foreign.d, unused.d) == (1 - 2.5, 2, 3)


def test_accumulate_sums_and_updates_on_the_last_call(context):
    w, x = leaf([0]), leaf([0], need_grad=False)
    solver = S.Sgd(1)
    solver.set_parameters({"w": w})
    step, history = nn.compile(F.sum(w * x), solver=solver, accumulate=np.int64(3)), []
    for x.d in range(1, 7):
        step()
        history.append(w.d.item())
    assert history == [0, 0, -6, -6, -6, -21]


def test_clipping_comes_after_unscaling_and_before_decay(context):
    a, b = leaf([1]), leaf([1])
    solver = S.Sgd(1)
    solver.set_parameters({"a": a, "b": b})
    options = {"loss_scale": 64, "clip_norm": 1, "weight_decay": 0.5, "keep_grads": True}
    nn.compile(F.sum(3 * a + 4 * b), solver=solver, **options)()
    assert_close([a.g, b.g, a.d, b.d], [[1.1], [1.3], [-0.1], [-0.3]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": []}, "outputs must be a Variable"),
        ({"outputs": np.ones(2)}, "outputs must be a Variable"),
        ({"outputs": leaf(1)}, "must be a computed loss"),
        ({"solver": S.Sgd}, "solver must be a solver"),
        ({"solver": "adam"}, "solver must be a solver"),
        ({"solver": []}, "solver must be a solver"),
        ({"solver": None, "clip_norm": 1}, "need solver="),
        ({"solver": None, "accumulate": 2}, "need solver="),
        ({"solver": S.Sgd()}, "none of the solver's parameters"),
        ({"accumulate": 0}, "accumulate must be a positive integer"),
        ({"accumulate": 1.5}, "accumulate must be a positive integer"),
        ({"clip_norm": 0}, "clip_norm must be positive"),
        ({"clip_norm": "1"}, "clip_norm must be positive"),
        ({"weight_decay": np.nan}, "weight_decay must be a finite number"),
        ({"weight_decay": "1e-4"}, "weight_decay must be a finite number"),
        ({"loss_scale": "auto"}, "loss_scale must be positive or 'dynamic'"),
        ({"loss_scale": np.inf}, "loss_scale must be positive or 'dynamic'"),
        ({"communicator": 2}, "communicator must come from"),
        ({"skip": ["fusion"]}, "choose from.*fuse"),
    ],
)
def test_bad_arguments_are_named(options, message):
    net = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        nn.compile(**({"outputs": net.loss, "solver": net.solver} | options))()


def test_outputs_may_be_any_iterable():
    x = leaf([1])
    outputs = {"a": x * 2, "b": x * 3}
    nn.compile(y for y in outputs.values())()
    assert (outputs["a"].d, outputs["b"].d, len(nn.summary(outputs.values()))) == (2, 3, 2)


@pytest.mark.parametrize("kind", ["function_pre", "function_post", "solver_pre", "solver_post"])
def test_a_hook_that_a_step_would_skip_is_refused(kind):
    net = Net().train(1)
    getattr(nn, f"set_{kind}_hook")("test", print)
    try:
        with pytest.raises(RuntimeError, match=f"cannot call the {kind.split('_')[0]} hooks"):
            net.step()
    finally:
        getattr(nn, f"unset_{kind}_hook")("test")
    net.step()
    assert {state.t for state in net.solver.get_states().values()} == {2}


def test_every_optional_pass_is_documented():
    assert all(f'"{name}"' in nn.compile.__doc__ for name in OPTIONAL_PASSES)


def test_dump_shows_stages_extensions_layouts_operands_and_the_arena(backend):
    x = leaf(np.ones((2, 3)))
    text = nn.compile(F.exp(F.sin(F.transpose(x, (1, 0))))).dump()
    assert re.search(rf"0 forward +{backend.extension} +Generated\(Sin, Exp\)", text)
    assert re.search(r"slot0:float32\[3,2\]@10 -> slot\d:float32\[3,2\]", text)
    assert "1 stages; arena: empty" in text
    assert re.search(rf"arena: [\d,]+ bytes on {backend.memory.name}", Net().step.dump())


def test_graphviz_has_each_stage_and_what_it_waits_for():
    x = leaf([1])
    step = nn.compile(F.sin(x) + F.cos(x))
    lines = [line.strip() for line in step.dump("dot").splitlines()]
    assert (lines[0], lines[-1]) == ("digraph step {", "}")
    labels = dict(re.findall(r'(s\d) \[label="\w+\((\w+)\)\\nnumpy"\];', "\n".join(lines)))
    edges = {tuple(map(labels.get, line[:-1].split(" -> "))) for line in lines if "->" in line}
    assert edges == {("Sin", "Add2"), ("Cos", "Add2")}


def test_each_pass_can_be_printed(uncompiled_cpu):
    step = Net().step
    with pytest.raises(ValueError, match="one of differentiate") as error:
        step.dump(after="parse")
    names = re.search("one of (.*), got", str(error.value))[1].split(", ")
    assert {"simplify", "layout", "transfer", "fuse"} <= set(names)
    assert all("Tanh" in step.dump(after=name) for name in names)
    with pytest.raises(ValueError, match="'text' or 'dot'"):
        step.dump("svg")


def test_profile_counts_time_bytes_and_flops(context):
    step = nn.compile(F.affine(leaf(np.ones((4, 3))), leaf(np.ones((3, 5)))))
    (row,) = profile = step.profile()
    assert (row.bytes, row.flops) == (4 * (12 + 15 + 20), 2 * 4 * 3 * 5)
    assert row.seconds > 0
    assert row.name == f"{stages(step)[0].function.name}(Affine)" and row.name in str(profile)


def test_a_profiled_call_is_one_step(context):
    def script(net):
        net.train()
        (net.step.profile if net.how == "compiled" else net.run)()
        net.train()

    assert_as_stepwise(script, "compiled")


def next_line():
    return f"{re.escape(__file__)}:{inspect.currentframe().f_back.f_lineno + 1},"


@pytest.mark.parametrize("how", ["compiled", "forward"])
def test_debug_nans_names_the_first_function_and_its_line(how, context):
    x = leaf([1, 2])
    line = next_line()
    root = F.log(x * 2)
    y = F.sum(F.tanh(root))
    run = nn.compile(y) if how == "compiled" else y.forward
    run()
    x.d[0] = -1
    with nn.debug_nans(), pytest.raises(FloatingPointError, match=f"^Log, built at {line}"):
        run()
    run()
    assert np.isnan(y.d)


@pytest.mark.parametrize("how", ["compiled", "loop"])
def test_debug_nans_names_a_gradient_and_stops_before_the_update(how, context):
    net = Net(how)
    line = next_line()
    steep = (net.w * 0) ** 0.5
    net.loss = F.sum(F.exp(steep) * 0)
    net.step, before = nn.compile(net.loss, solver=net.solver), net.w.d.copy()
    message = f"^the gradient of PowScalar, built at {line}"
    with nn.debug_nans(), pytest.raises(FloatingPointError, match=message):
        net.run()
    np.testing.assert_array_equal(net.w.d, before)


@pytest.mark.parametrize(
    "build",
    [
        F.norm,
        F.norm_normalization,
        F.prod,
        F.softmax,
        lambda x: x**0,
        lambda x: F.elu(x + 200),
        lambda x: F.layer_normalization(x, None, None),
        lambda x: F.clip_by_norm(x, 1),
        lambda x: F.softmax_cross_entropy(x, leaf([[-1], [0]], need_grad=False)),
        lambda x: F.scaled_dot_product_attention(
            *[F.reshape(x, (1, 1, 2, 3))] * 3, mask=F.constant(-np.inf, (2, 2))
        ),
    ],
)
def test_debug_nans_lets_edge_values_pass(build, uncompiled_cpu):
    x = leaf(np.zeros((2, 3)))
    with nn.debug_nans():
        nn.compile(build(x), backward=True)()
    assert np.isfinite(x.g).all()


def test_backward_from_a_leaf_warns():
    x = leaf([1, 2])
    with pytest.warns(UserWarning, match="first output is a leaf"):
        nn.compile([x, x * 2], backward=True)
