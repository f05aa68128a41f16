"""What the optimising passes leave of a graph, as `dump` shows it."""

import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from tests.support.emulator import CollectingGpu, standing_in
from tests.support.plans import arena_bytes, is_generated, node_names, stages


@pytest.fixture(autouse=True)
def planning_for_a_gpu(fresh_state):
    """Nothing here runs, so no kernel is compiled."""
    with standing_in(CollectingGpu()):
        nn.set_default_context(get_extension_context("cuda", fallback=False))
        yield


def variable(*shape):
    return nn.Variable(shape, need_grad=True)


def test_work_that_nothing_reads_is_dropped():
    x, w = nn.Variable((8, 8)), variable(8, 8)
    step = nn.compile(F.sum(F.affine(F.sin(x), w)), backward=True)
    assert "Sin" not in node_names(stages(step, "backward"))


def test_constants_fold_into_the_kernel_that_reads_them():
    step = nn.compile(variable(8, 8) * F.exp(F.constant(2, (8, 8))))
    assert len(stages(step)) == 1
    assert arena_bytes(step) == 0


def test_a_repeated_call_is_computed_once_but_two_dropouts_are_two():
    x, w = variable(8, 8), variable(8, 8)

    def products(y, **options):
        return node_names(stages(nn.compile(y, **options))).count("Affine")

    twice = F.affine(x, w) * F.affine(x, w)
    assert (products(twice), products(twice, skip=["simplify"])) == (1, 2)
    assert products(F.affine(F.dropout(x), w) * F.affine(F.dropout(x), w)) == 2


def test_reshapes_slices_and_transposes_copy_nothing():
    view = F.transpose(F.reshape(variable(4, 6), (2, 2, 6)), (2, 0, 1))[::2, ::-1]
    (stage,) = stages(nn.compile(F.sin(view), skip=["fuse"]))
    assert is_generated(stage) and node_names([stage]) == ["Sin"]


def test_a_chain_of_formulas_with_broadcasting_is_one_kernel():
    y = F.tanh(variable(8, 16) * variable(1, 16) + variable(8, 1)) / 2
    assert len(stages(nn.compile(y))) == 1
    assert len(stages(nn.compile(y, skip=["fuse"]))) == 4


@pytest.mark.parametrize(
    "build",
    [
        lambda x: F.sum(F.exp(x) * x, 0),
        lambda x: F.mean((x - 1) ** 2),
        lambda x: F.softmax(x * 2),
        lambda x: F.layer_normalization(F.relu(x), None, None),
    ],
)
def test_formulas_join_the_reductions_they_feed(build):
    assert len(stages(nn.compile(build(variable(64, 32))))) == 1


@pytest.mark.parametrize(
    "layer", [lambda x: PF.affine(x, 16), lambda x: PF.convolution(x, 16, (3, 3))]
)
def test_bias_and_activation_join_the_layer(layer):
    y = F.max(F.max_pooling(F.relu(layer(variable(8, 4, 6, 6))), (2, 2)))
    for skip, on_its_own in (((), False), (["epilogue"], True)):
        (stage,) = (s for s in stages(nn.compile(y, skip=skip)) if "ReLU" in node_names([s]))
        assert is_generated(stage) == on_its_own


def trained(depth, solver, **options):
    nn.clear_parameters()
    h = nn.Variable((8, 16))
    for layer in range(depth):
        h = F.tanh(PF.affine(h, 16 + layer, name=str(layer)))
    solver.set_parameters(nn.get_parameters())
    return nn.compile(F.mean(h), solver=solver, **options)


@pytest.mark.parametrize("solver", [S.Sgd, S.Momentum, S.Adam, S.AdamW, S.RMSprop])
def test_decay_and_the_updates_of_all_parameters_take_at_most_two_launches(solver):
    assert 1 <= len(stages(trained(10, solver(), weight_decay=0.1), "update")) <= 2
    assert len(stages(trained(10, solver(), skip=["bundle"]), "update")) >= 20


@pytest.mark.parametrize("options", [{"clip_norm": 1}, {"loss_scale": "dynamic"}])
def test_a_look_at_all_gradients_adds_at_most_two_launches(options):
    few, many = (stages(trained(depth, S.Adam(), **options), "update") for depth in (2, 10))
    assert len(few) == len(many) <= 3


def test_adding_up_gradients_takes_no_launch_of_its_own():
    step = trained(3, S.Sgd(), accumulate=3)
    overwriting = stages(step)
    step()
    assert len(stages(step)) == len(overwriting)


class CountingSgd(S.Solver):
    expansions = 0

    @staticmethod
    def rule(w, g, t, lr):
        CountingSgd.expansions += 1
        return w - lr * g


def test_equal_updates_are_expanded_once_and_each_keeps_its_own_arrays():
    def plan(count):
        parameters = {str(i): variable(4) for i in range(count)}
        solver = CountingSgd(lr=1)
        solver.set_parameters(parameters)
        loss = F.sum(F.stack(*parameters.values()) ** 2)
        CountingSgd.expansions = 0
        update = stages(nn.compile(loss, solver=solver), "update")
        written = {ref.buffer.slot for stage in update for ref in stage.outputs}
        return CountingSgd.expansions, len(written)

    plan(1)  # The first also traces the rule for its shapes.
    assert (plan(2), plan(9)) == ((1, 4), (1, 18))


def arena_stores(step):
    """The size of each large window that a stage writes in the arena."""
    refs = (ref for stage in stages(step) for ref in stage.outputs)
    return [ref.size for ref in refs if ref.buffer.slot is None and ref.size > 1 << 16]


def test_padding_fills_only_its_margins():
    x, w = nn.Variable((64, 500, 64)), nn.Variable((64, 64))
    step = nn.compile(F.affine(F.pad(x, (3, 1, 0, 0)), w, base_axis=2))
    assert arena_stores(step) == [x.size]


def test_upsampling_keeps_channels_last_in_one_copy():
    x, w = nn.Variable((8, 32, 32, 16)), nn.Variable((16, 3, 3, 16))
    h = F.interpolate(F.transpose(x, (0, 3, 1, 2)), (2, 2), mode="nearest")
    y = F.convolution(F.transpose(h, (0, 2, 3, 1)), w, channel_last=True)
    assert arena_stores(nn.compile(y)).count(h.size) == 1
    assert node_names(stages(nn.compile(y))).count("Interpolate") == 1


def test_a_gated_pair_stores_only_its_result():
    x, w, v = nn.Variable((4096, 32)), variable(32, 128), variable(64, 8)
    h = F.affine(x, w)
    step = nn.compile(F.sum(F.affine(F.tanh(h[:, :64]) * F.sigmoid(h[:, 64:]), v)), backward=True)
    (gate,) = (stage for stage in stages(step, "forward") if "Tanh" in node_names([stage]))
    assert len(gate.outputs) == 1


def test_a_sum_with_a_transpose_is_normalised_in_the_same_kernel():
    a, b = nn.Variable((8, 96, 64)), nn.Variable((8, 64, 96))
    y = F.layer_normalization(a + F.transpose(b, (0, 2, 1)), None, None, batch_axis=(0, 1))
    assert len(stages(nn.compile(y))) == 1
