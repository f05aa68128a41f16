"""16-bit steps, loss scaling, and repeatable bits."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.solvers import gradients
from tests.support.case import assert_close
from tests.support.models import Net
from tests.support.variables import leaf


@pytest.fixture
def half(context):
    nn.set_default_context(context.replace(type_config="half"))


def sloped(slope, **options):
    """A weight whose gradient, `slope`, is stored in 16 bits on its way. The loss is float32."""
    w, factor = leaf([0, 0]), leaf(slope, need_grad=False)
    total = F.sum(w * leaf([1, 1], need_grad=False))
    with nn.context_scope(nn.get_current_context().replace(type_config="float")):
        loss = total * factor
    solver = S.Sgd(1)
    solver.set_parameters({"w": w})
    return w, factor, solver, nn.compile(loss, solver=solver, skip=["fuse"], **options)


@pytest.mark.parametrize(
    ("options", "moved"), [({}, 1), ({"loss_scale": 2**15}, 1), ({"loss_scale": 1}, 0)]
)
def test_scaling_saves_a_gradient_too_small_for_half_and_is_the_default(options, moved, half):
    w, _, _, step = sloped(2.0**-28, **options)
    step()
    assert w.d.tolist() == [-moved * 2.0**-28] * 2


def test_overflows_are_skipped_until_the_scale_fits(half):
    w, _, solver, step = sloped(8)
    history = []
    for _ in range(5):
        step()
        history.append(w.d[0])
    # 8 times 2 ** 15, 2 ** 14 and 2 ** 13 are all above 65,504.
    assert history == [0, 0, 0, -8, -16]
    assert solver.get_states()["w"].t == 2


def test_the_scale_doubles_after_a_long_streak(half):
    w, factor, solver, step = sloped(2.0**-40)
    solver._streak.d = gradients._STEPS_BEFORE_DOUBLING - 2
    history = []
    for _ in range(3):
        step()
        history.append(w.d[0])
    assert history == [0, 0, -(2.0**-40)]  # Half's smallest number is 2 ** -24.
    factor.d = 1
    step()
    assert solver._scale.d == 2**15


def test_one_overflow_skips_all_of_an_accumulated_update(half):
    w, factor, _, step = sloped(1, accumulate=2)
    for factor.d in (8, 1, 1, 0.5):
        step()
    assert w.d.tolist() == [-1.5, -1.5]


def test_a_dynamic_scale_never_waits_for_the_host(cuda, monkeypatch):
    nn.set_default_context(cuda.replace(type_config="half"))
    net = Net().train(1)
    with monkeypatch.context() as patch:
        for name in ("download", "synchronize"):
            patch.setattr(cuda.memory, name, lambda *_: pytest.fail("waited"))
        net.train()
    assert net.solver.get_states()["first/affine/W"].t > 0


@pytest.mark.parametrize(("type_config", "tolerance"), [("half", 5e-3), ("bfloat16", 3e-2)])
def test_16_bit_training_follows_float32(type_config, tolerance, context):
    expected = Net().train(6).observe()
    nn.set_default_context(context.replace(type_config=type_config))
    actual = Net().train(6).observe()
    for have, want in zip(actual, expected, strict=True):
        assert have.dtype == np.float32
        assert_close(have, want, tolerance)


def test_16_bit_copies_follow_a_write_to_the_weights(half):
    w = leaf(np.eye(2))
    y = F.affine(leaf(np.eye(2), need_grad=False), w)
    step = nn.compile(y)
    for w.d[0, 1] in (1, 2, 3):
        step()
        assert (y.dtype, y.d[0, 1]) == (np.float16, w.d[0, 1])


def test_reductions_and_losses_stay_float32(context):
    nn.set_default_context(context.replace(type_config="half"))
    x, labels = nn.Variable((2, 3)), nn.Variable((2, 1))
    wide = [
        F.sum(x),
        F.mean(x),
        F.softmax_cross_entropy(x, labels),
        F.categorical_cross_entropy(x, labels),
    ]
    assert [y.dtype for y in wide] == [np.float32] * len(wide)


def bits_after_training(seed, size):
    """Embedding, attention, convolution and dropout: the layers whose sums might be unordered."""
    nn.clear_parameters()
    nn.seed(seed)
    tokens = nn.Variable((size, size))
    tokens.d = np.random.default_rng(0).integers(0, 7, tokens.shape)
    h = F.reshape(F.dropout(PF.embed(tokens, 7, 2 * size), 0.1), (size, 2, size, size))
    h = F.scaled_dot_product_attention(h, h, h, causal=True)
    h = F.max_pooling(PF.convolution(h, size // 4, (3, 3), pad=(1, 1)), (3, 3), (2, 2))
    loss = F.mean(F.softmax_cross_entropy(PF.affine(h, 7), tokens[:, :1]))
    solver = S.Adam()
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver, clip_norm=1)
    for _ in range(3):
        step()
    return [w.d.tobytes() for w in nn.get_parameters().values()]


def check_bits(context, size, **options):
    nn.set_default_context(context.replace(deterministic=True, **options))
    first, again, other = (bits_after_training(seed, size) for seed in (1, 1, 2))
    assert first == again
    assert first != other


def test_the_same_seed_gives_the_same_bits(context):
    check_bits(context, 8)


@pytest.mark.parametrize("type_config", ["float", "bfloat16"])
@pytest.mark.parametrize("extension", ["gpu", "cudnn"])
def test_the_same_bits_where_threads_race(extension, type_config, request):
    check_bits(request.getfixturevalue(extension), 64, type_config=type_config)
