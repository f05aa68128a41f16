"""What fuses, what does not, and that either way the results are those of the program."""

import re
import tracemalloc

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from nnlayers.attention import blocks
from nnlayers.ext_utils import get_extension_context
from tests.cpu.compare import draw
from tests.support import plans
from tests.support.case import assert_close

HEADS = [(2, 2, 20, 4)] * 3
BOTH = ["numpy", pytest.param("cpu", marks=pytest.mark.slow)]
WINDOWED = """
    product[b, h, t, s] += q[b, h, t, d] * k[b, h, s, d]
    score[b, h, t, s] = where((s <= t) & (t - s < 6), product[b, h, t, s] - 0.1 * (t - s), -inf)
    top[b, h, t] max= score[b, h, t, s]
    e[b, h, t, s] = exp(score[b, h, t, s] - top[b, h, t])
    total[b, h, t] += e[b, h, t, s]
    p[b, h, t, s] = e[b, h, t, s] / total[b, h, t]
    y[b, h, t, d] += p[b, h, t, s] * v[b, h, s, d]
"""
windowed = nn.loop_nest(WINDOWED)


def leaves(inputs):
    return [nn.Variable.from_numpy_array(a, need_grad=a.dtype.kind == "f") for a in draw(*inputs)]


def compiled(build, inputs, **options):
    """The step, the output and the inputs."""
    xs = leaves(inputs)
    y = build(*xs)
    loss = F.sum(y * np.random.default_rng(1).uniform(-1, 1, y.shape).astype(np.float32))
    return nn.compile([loss, y], backward=True, **options), y, xs


def near_misses(step):
    return re.findall(r"not fused as attention: (.*?)]", step.dump())


def assert_fuses_faithfully(build, inputs, extension="numpy", tolerance=2e-5, **options):
    """It gives what the unfused program gives on NumPy, with NaN and inf in the same places."""
    results = []
    for name, skip in ((extension, ()), ("numpy", "simplify")):
        nn.seed(3)
        with nn.context_scope(get_extension_context(name, **options)):
            step, y, xs = compiled(build, inputs, skip=skip)
            step()
        assert ("Attention" in plans.function_names(plans.stages(step))) == (not skip)
        assert skip or not near_misses(step)
        results.append([y.d, *(x.g for x in xs if x.need_grad)])
    for have, want in zip(*results, strict=True):
        np.testing.assert_allclose(np.float64(have), np.float64(want), tolerance, tolerance)
    return results[0]


def scores(q, k):
    return F.batch_matmul(q, k, transpose_b=True)


def is_past(length):
    steps = F.arange(0, length)
    return steps[None] <= steps[:, None]


@pytest.mark.parametrize("extension", ["numpy", "cpu"])
def test_all_options_at_once_draw_the_same_dropout(extension, small_blocks):
    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, True, dropout=0.3, window=19)

    bias = np.float32(np.where(np.arange(45) % 7 == 0, -np.inf, draw((4, 50, 45))[0]))
    shapes = (2, 4, 50, 5), (2, 2, 45, 5), (2, 2, 45, 3)
    y, *_ = assert_fuses_faithfully(attend, (*shapes, bias), extension)
    assert not y[:, :, 0].any()  # Its only key is hidden.


@pytest.mark.parametrize("extension", BOTH)
@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
def test_rows_with_every_key_hidden(hidden, extension, small_blocks):
    """Under a plain softmax they are NaN, or the mean of all values."""

    @nn.elementwise
    def hide(x, visible):
        return F.where(visible, x, hidden)

    visible = np.tri(20, dtype=bool) & (np.arange(20) % 9 != 1)[:, None]
    y, *_ = assert_fuses_faithfully(
        lambda q, k, v, mask: F.softmax(hide(scores(q, k), mask)) @ v, (*HEADS, visible), extension
    )
    assert np.isnan(y[:, :, 1]).all() == (hidden == -np.inf)


@pytest.mark.parametrize("extension", BOTH)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("position", range(4))
def test_nan_and_inf_spread_from_hidden_places(position, value, extension, small_blocks):
    arrays = draw(*HEADS, HEADS[0])
    arrays[position][0, 1, 17, 2] = value
    results = assert_fuses_faithfully(lambda *x: windowed(*x[:3]) * x[3], arrays, extension)
    assert not all(np.isfinite(x).all() for x in results)
    assert all(np.isfinite(x[1]).all() for x in results)


@pytest.mark.parametrize("extension", BOTH)
def test_a_factor_that_is_zero_has_a_gradient(extension, small_blocks):
    factor = np.tri(20, dtype=np.float32)
    *_, gradient = assert_fuses_faithfully(
        lambda q, k, v, factor: (F.tanh(scores(q, k)) * factor) @ v, (*HEADS, factor), extension
    )
    assert gradient[0, -1] != 0


@pytest.mark.parametrize("extension", BOTH)
def test_a_closed_gate_has_its_straight_through_gradient(extension, small_blocks):
    logits = np.tri(20, dtype=np.float32) - 0.5
    *_, gradient = assert_fuses_faithfully(
        lambda q, k, v, x: (scores(q, k) * F.binary_sigmoid(x)) @ v, (*HEADS, logits), extension
    )
    assert gradient[0, -1] != 0


def test_a_maximum_of_the_visible_scores_is_not_taken_over_all(small_blocks):
    """ALiBi gives the hidden keys scores beside which the visible ones would underflow."""
    attend = nn.loop_nest("""
        product[b, h, t, s] += q[b, h, t, d] * k[b, h, s, d]
        score[b, h, t, s] = product[b, h, t, s] - 8 * (t - s)
        top[b, h, t] max= where(s <= t, score[b, h, t, s], -inf)
        e[b, h, t, s] = where(s <= t, exp(score[b, h, t, s] - top[b, h, t]), 0)
        total[b, h, t] += e[b, h, t, s]
        y[b, h, t, d] += e[b, h, t, s] / total[b, h, t] * v[b, h, s, d]
    """)
    q, k, v = leaves(HEADS)
    y = attend(q, k, v)
    nn.compile(y)()
    assert_close(y.d[:, :, 0], v.d[:, :, 0])


@pytest.mark.parametrize("extension", BOTH)
@pytest.mark.parametrize("shape", [(), (3, 1, 1), (70, 1), (2, 1, 1, 70), (70, 70), (3, 70, 70)])
def test_operands_of_any_shape_get_their_gradients(shape, extension, small_blocks):
    def attend(q, k, v, a, b):
        return (F.softmax(scores(q, k) * F.tanh(a)) * b) @ v

    assert_fuses_faithfully(attend, [(2, 3, 70, 3)] * 3 + [shape] * 2, extension, tolerance=1e-4)


def test_an_array_of_integers_can_be_trained(small_blocks):
    gradients = []
    for skip in ((), "simplify"):
        q, k, v = leaves(HEADS)
        bias = nn.Variable.from_numpy_array(np.tri(20, dtype=int), need_grad=True)
        loss = F.sum((F.softmax(scores(q, k) + (bias + bias.T)) @ v) ** 2)
        step = nn.compile(loss, backward=True, skip=skip)
        step()
        assert ("MatMul" in plans.function_names(plans.stages(step))) == bool(skip)
        gradients.append(bias.g)
    assert gradients[0].any()
    assert_close(*gradients)


def test_stated_and_stopped_gradients_hold(small_blocks):
    def attend(q, k, v, bias):
        return F.softmax(F.round(scores(q, k)) + bias * bias.get_unlinked_variable(False)) @ v

    assert_fuses_faithfully(attend, (*HEADS, (20, 20)))


def test_keys_on_two_axes(small_blocks):
    nest = nn.loop_nest("""
        a[y, x, i, j] += q[y, x, d] * k[i, j, d]
        e[y, x, i, j] = where(abs(y - i) < 2, exp(a[y, x, i, j] + near[x, j] - j * 0.1), 0)
        total[y, x] += e[y, x, i, j]
        u[y, x, d] += e[y, x, i, j] * v[i, j, d]
        out[y, x, d] = u[y, x, d] / (total[y, x] + 0.5)
    """)
    assert_fuses_faithfully(nest, [(4, 6, 3), (4, 6, 3), (6, 6), (4, 6, 3)])


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_multi_head_attention(dropout, small_blocks):
    def attend(x, w, hidden):
        options = {"dropout": dropout, "key_padding_mask": hidden}
        return F.multi_head_attention(x, x, x, 2, w, w, w, w, **options)[0]

    w = draw((6, 6))[0] / 3
    assert_fuses_faithfully(attend, [(12, 2, 6), w, np.arange(24).reshape(2, 12) > 8])


@pytest.mark.parametrize(
    "build",
    [
        lambda q, k, v: nn.grad(F.sum(windowed(q, k, v) ** 2), [q])[0],
        lambda *xs: nn.vmap(windowed)(*(F.stack(x, -x) for x in xs)),
        lambda q, k, v: nn.vmap(lambda q: F.scaled_dot_product_attention(q, k, v))(F.stack(q, -q)),
    ],
)
def test_nested_gradients_and_vmap_store_no_scores(build, small_blocks):
    y = build(*leaves(HEADS))
    step = nn.compile(y)
    step()
    fused = y.d.copy()
    nn.compile(y, skip="simplify")()
    assert_close(fused, y.d)
    assert "MatMul" not in plans.function_names(plans.stages(step))


def test_the_unchanged_loop_gives_the_same_gradients_each_time(small_blocks):
    q, k, v = leaves(HEADS)
    loss = F.sum((F.softmax(F.where(is_past(20), scores(q, k), -np.inf)) @ windowed(q, k, v)) ** 2)
    gradients = []
    for _ in range(3):
        loss.forward(clear_no_need_grad=True)
        k.grad.zero()
        loss.backward(clear_buffer=True)
        gradients.append(k.g.copy())
    for gradient in gradients[1:]:
        assert_close(gradient, gradients[0])


def test_calls_fuse_without_a_backward_too(small_blocks):
    q, k, v = leaves(HEADS)
    y = F.softmax(F.where(is_past(20), q @ k.swapaxes(2, 3), -np.inf)) @ v
    step = nn.compile(y)
    step()
    assert "MatMul" not in plans.function_names(plans.stages(step))
    assert_close(y.d, F.scaled_dot_product_attention(q.data, k.data, v.data, None, True, 0, 1).data)


def test_each_of_several_equal_calls_says_why_it_did_not_fuse():
    q, k, v = leaves(HEADS)
    y = F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v), k, v)
    assert near_misses(nn.compile(y)) == ["its scores fit in one block"] * 2


def kept(x):
    x.persistent = True
    return x


NEAR_MISSES = {
    "the result of Softmax is kept": lambda s, v: kept(F.softmax(s)) @ v,
    "Sum also reads the result of Softmax": lambda s, v: (p := F.softmax(s)) @ v + F.sum(p),
    "Softmax is neither a formula nor a normalizer over the keys": lambda s, v: F.softmax(s, 2) @ v,
    "a maximum over the keys does not cancel, as it would in a softmax": lambda s, v: (
        F.exp(s - F.max(s, 3, keepdims=True)) @ v
    ),
    "it has more than one softmax": lambda s, v: F.softmax(F.softmax(s)) @ v,
    "a formula after the softmax reads the scores again": lambda s, v: (F.softmax(s) * s) @ v,
    "the scores come from more than one product": lambda s, v: F.softmax(s + scores(v, v)) @ v,
    "it reads the scores in two different orders": lambda s, v: F.softmax(s + s.swapaxes(2, 3)) @ v,
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_dump_says_why_it_did_not_fuse(reason, small_blocks):
    step, _, _ = compiled(lambda q, k, v: NEAR_MISSES[reason](scores(q, k), v), HEADS)
    assert near_misses(step) == [reason]


@pytest.mark.parametrize("extension", BOTH)
@pytest.mark.parametrize("type_config", ["float", "bfloat16"])
def test_sums_of_more_than_two_factors(type_config, extension, small_blocks):
    nest = nn.loop_nest("""
        score[h, t, s] += q[h, t, d] / sqrt(q.shape[2]) * gain[h] * k[h, s, d]
        top[h, t] max= score[h, t, s]
        e[h, t, s] = exp(score[h, t, s] - top[h, t])
        total[h, t] += e[h, t, s]
        y[h, t, d] += e[h, t, s] / total[h, t] * v[h, s, d] * (s <= t)
    """)
    shapes, tolerance = [(2, 20, 4), (2,), (2, 20, 4), (2, 20, 3)], 2e-5
    if type_config == "bfloat16":
        tolerance = 8e-2
    assert_fuses_faithfully(nest, shapes, extension, tolerance, type_config=type_config)


@pytest.mark.parametrize("old", ["* k[b, h, s, d]", "* v[b, h, s, d]"])
def test_dump_names_a_sum_that_is_no_matrix_product(old, small_blocks):
    step, _, _ = compiled(nn.loop_nest(WINDOWED.replace(old, f"+{old[1:]}")), HEADS)
    assert set(near_misses(step)) == {"a nest's sum cannot be made a product of two whole arrays"}


def test_a_sum_that_only_the_weights_have_is_right_too(small_blocks):
    nest = nn.loop_nest(WINDOWED.replace("* v[b, h, s, d]", "* v[b, h, t, d] / 2"))
    step, y, (_, _, v) = compiled(nest, HEADS)
    step()
    assert_close(y.d, v.d / 2)


def test_scores_that_are_made_in_float32_are_not_narrowed(small_blocks):
    def attend(q, k, v):
        weights = F.softmax(scores(q, k))
        with nn.context_scope(get_extension_context("numpy", type_config="bfloat16")):
            return weights @ v

    assert near_misses(compiled(attend, HEADS)[0]) == ["its first product is made in another type"]


@pytest.mark.parametrize("extension", BOTH)
@pytest.mark.parametrize("type_config", ["half", "bfloat16", "double"])
def test_other_types(type_config, extension, small_blocks):
    def attend(q, k, v, bias):
        return windowed(q, k, v) + F.scaled_dot_product_attention(q, k, v, bias, dropout=0.2)

    tolerance = {"half": 1e-2, "bfloat16": 8e-2, "double": 1e-12}[type_config]
    assert_fuses_faithfully(attend, (*HEADS, (20,)), extension, tolerance, type_config=type_config)


def test_dense_layers_stay_products(small_blocks):
    def network(x):
        for layer in range(3):
            x = PF.affine(x, 64, name=f"layer{layer}")
            x = F.dropout(F.elu(F.rms_normalization(x, F.constant(1, (64,)))), 0.1)
        return x

    step, _, _ = compiled(network, [(256, 16)])
    assert "Attention" not in plans.function_names(plans.stages(step)) and not near_misses(step)


@pytest.mark.parametrize("extension", BOTH)
@pytest.mark.parametrize("type_config", ["float", "bfloat16"])
def test_the_arena_is_linear_in_the_length(extension, type_config):
    def arena(length, queries):
        q, k = (nn.Variable((1, h, n, 16), need_grad=True) for h, n in ((4, queries), (2, length)))
        visible = nn.Variable((1, 1, 1, length)) > 0
        y = F.scaled_dot_product_attention(q, k, k, visible, dropout=0.1, window=length // 2)
        return plans.arena_bytes(nn.compile(F.sum(y), backward=True))

    with nn.context_scope(get_extension_context(extension, type_config=type_config)):
        assert arena(20_480, 20_480) < 11 * arena(2048, 2048)
        assert arena(20_480, 1) < 11 * arena(2048, 1)


def test_a_one_off_run_works_in_blocks_and_skips_hidden_ones(monkeypatch):
    scored, normalized = [], blocks.Blocks._normalized
    monkeypatch.setattr(
        blocks.Blocks, "_normalized", lambda own, x: scored.append(x.size) or normalized(own, x)
    )
    xs = leaves([(1, 1, 3000, 4)] * 3)
    y = windowed(*xs)
    tracemalloc.start()
    y.forward()
    y.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2 and 0 < sum(scored) < 3000**2 / 10
