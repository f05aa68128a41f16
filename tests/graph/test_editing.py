"""Looking into a graph, rewiring it, and hooking into its runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from tests.support.variables import computed, leaf, run


def test_introspection():
    x = leaf([[1, 2]])
    hidden = PF.affine(x, 3).apply(name="hidden")
    y = F.relu(hidden)
    node = y.parent.inputs[0].parent
    assert (node.name, node.info.type_name, node.rank, y.rank) == ("Affine", "Affine", 0, 2)
    assert node.inputs == [x, *nn.get_parameters().values()]
    assert node.outputs[0].name == "hidden"
    assert x.parent is None
    assert hidden.function_references == [y.parent]
    names = []
    y.visit(lambda f: names.append(f.name))
    assert names == ["Affine", "ReLU"]
    assert y.visit_check(lambda f: f.name == "Affine")
    assert not hidden.visit_check(lambda f: f.name == "ReLU")


def test_a_node_keeps_outputs_that_were_dropped():
    second = F.split(leaf([1, 2]))[1]
    second.forward()
    assert [y.d for y in second.parent.outputs] == [1, 2]


@pytest.mark.parametrize("hook", [None, lambda node: None])
def test_rewire_on(hook):
    old, new = leaf([1, 2]), leaf([5, 6])
    joint = old * old
    y = joint + 1
    y.forward()
    source = F.dropout(new, 0.5) * 0 + new * 3
    joint.rewire_on(source)
    y.forward(function_pre_hook=hook)
    y.backward(function_pre_hook=hook)
    assert_array_equal(y.d, [16, 19])
    assert_array_equal(source.d, [15, 18])
    assert_array_equal([old.g, new.g], [[0, 0], [3, 3]])
    with pytest.raises(ValueError, match="computed from"):
        joint.rewire_on(y)


def test_clear_all_graph_links():
    x = leaf([1, 2])
    hidden = x * 2
    y = hidden + 1
    y.forward()
    y.clear_all_graph_links()
    x.d = 0
    assert y.parent is hidden.parent is None
    assert x.function_references == []
    assert_array_equal(computed(y * 1), [3, 5])


def test_no_grad_gives_a_frozen_copy():
    x = leaf([[1, 2]], need_grad=False)
    y = F.tanh(PF.affine(x, 2))
    frozen = y.no_grad()
    x.d = 0.5
    assert y.need_grad
    assert not frozen.need_grad
    assert len(nn.get_parameters()) == 2
    assert_array_equal(computed(frozen), computed(y))


def test_global_hooks_surround_those_of_a_call():
    log = []

    def hook(label):
        return lambda node: log.append(f"{label} {node.name}")

    y = F.sin(leaf([1]) * 2) + F.exp(leaf([1], need_grad=False))
    nn.set_function_pre_hook("log", hook("first"))
    nn.set_function_post_hook("log", hook("last"))
    try:
        y.forward(function_pre_hook=hook("pre"), function_post_hook=hook("post"))
        assert log[:4] == [f"{label} MulScalar" for label in ("first", "pre", "post", "last")]
        assert len(log) == 16
        log.clear()
        y.backward()
    finally:
        nn.unset_function_pre_hook("log")
        nn.unset_function_post_hook("log")
    run(y)
    assert log == [f"{a} {b}" for b in ("Add2", "Sin", "MulScalar") for a in ("first", "last")]


def test_a_forward_hook_can_change_a_result():
    def overwrite(node):
        if node.name == "Exp":
            node.outputs[0].d = 4

    y = F.exp(leaf([1])) * 2
    y.forward(function_post_hook=overwrite)
    assert y.d == 8


def test_backward_hooks_run_between_the_nodes():
    x = leaf([2])
    y = F.exp(x * 0) * 5 + x * 3
    seen = []

    def before(node):
        seen.append((node.name, node.outputs[0].g.item(), x.g.item()))
        if node.arguments.get("val") == 3:
            node.outputs[0].g *= 10

    run(y, 2, function_pre_hook=before)
    assert seen[:2] == [("Add2", 2, 0), ("MulScalar", 2, 0)]
    assert seen[3] == ("Exp", 10, 60)
    assert (x.g, y.g) == (60, 0)


@pytest.mark.parametrize("clear", [False, True])
def test_hooks_do_not_change_the_gradients(clear, context):
    x = leaf(np.random.default_rng(0).normal(size=(4, 3)))
    hidden = F.dropout(PF.batch_normalization(PF.affine(x, 4)).reshape((4, 2, 2)))
    a, _ = F.split(hidden * hidden, axis=1)
    y = F.softmax_cross_entropy(a, nn.Variable.from_numpy_array(np.array([[0], [1], [1], [0]])))
    leaves, results = [x, *nn.get_parameters().values()], []
    for hook in (None, None, lambda node: None):
        nn.seed(1)
        for variable in leaves:
            variable.g = 1
        y.forward(clear_no_need_grad=clear)
        y.backward(clear_buffer=clear, function_post_hook=hook)
        results.append(np.concatenate([variable.g.ravel() for variable in leaves]))
    assert_allclose(results[2], results[0], atol=1e-4)


def test_solver_hooks_run_once_for_each_touched_parameter():
    touched, log = leaf([1]), []
    solver = S.Sgd(1)
    solver.set_parameters({"touched": touched, "untouched": leaf([1])})
    touched.g = 1
    nn.set_solver_pre_hook("log", lambda: log.append(("before", touched.d.item())))
    nn.set_solver_post_hook("log", lambda: log.append(("after", touched.d.item())))
    try:
        solver.update()
    finally:
        nn.unset_solver_pre_hook("log")
        nn.unset_solver_post_hook("log")
    solver.update()
    assert log == [("before", 1), ("after", 0)]


def test_info_has_nnablas_names_and_defaults():
    x = nn.Variable((2, 3, 4, 4))
    assert F.sum(x).parent.info.args == {"axes": [0, 1, 2, 3], "keep_dims": False}
    assert F.softmax(x).parent.info.args == {"axis": 3}
    assert (x - 1).parent.info.args == {"val": -1.0, "inplace": False}
    assert F.max_pooling(x, (2, 2)).parent.info.args["stride"] == [2, 2]
    assert PF.convolution(x, 2, (3, 3)).parent.info.args == {
        "base_axis": 1,
        "pad": [0, 0],
        "stride": [1, 1],
        "dilation": [1, 1],
        "group": 1,
        "channel_last": False,
    }


def test_every_node_of_a_gradient_has_its_info():
    x = nn.Variable((2, 3, 4, 4), need_grad=True)
    y = F.softmax(F.max_pooling(PF.convolution(x, 2, (3, 3)) * x[:, :1, :2, :2], (2, 2)))
    (gradient,) = nn.grad(y + F.sum(x), x)
    assert not gradient.visit_check(lambda f: f.info.type_name != f.name)
