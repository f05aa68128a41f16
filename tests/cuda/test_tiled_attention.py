"""Attention's own kernels, on a GPU and on the emulator."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from tests.attention.programs import Program
from tests.attention.test_fusion import compiled, near_misses, scores, windowed
from tests.attention.test_random_programs import seeds
from tests.cpu.compare import draw
from tests.support import plans
from tests.support.compare import TOLERANCES

TYPES = ("bfloat16", "float", "half", "tf32")


def prepare(build, inputs, type_config, order=1):
    """The program and its arrays, whose reals `type_config` holds exactly."""
    dtype = nn.get_current_context().replace(type_config=type_config).dtype
    arrays = [a.astype(dtype).astype("f") if a.dtype.kind == "f" else a for a in draw(*inputs)]
    return build if order == 1 else second_order(build), arrays


def run(context, program, **options):
    """The step, and its result and gradients."""
    nn.seed(3)
    with nn.context_scope(context):
        step, y, xs = compiled(*program, **options)
        step()
    return step, [np.float64(x) for x in (y.d, *(x.g for x in xs if x.need_grad))]


def check(build, inputs, type_config, order=1, slack=1):
    """It fuses, and gives what the unfused program gives in float64, with NaN in its places."""
    program = prepare(build, inputs, type_config, order)
    step, actual = run(nn.get_current_context().replace(type_config=type_config), program)
    names = plans.function_names(plans.stages(step))
    assert "AttentionGradient" in names and not near_misses(step)
    assert order > 1 or "MatMul" not in names
    reference = get_extension_context("numpy", type_config="double")
    _, expected = run(reference, program, skip="simplify")
    for position, (have, want) in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_array_equal(np.isnan(have), np.isnan(want), f"result {position}")
        have, want = np.nan_to_num(have), np.nan_to_num(want)
        error = np.linalg.norm(have - want) / max(np.linalg.norm(want), 1)
        assert error < slack * TOLERANCES[type_config], f"result {position} is off by {error:.2g}"


def second_order(build):
    def penalised(*inputs):
        y = build(*inputs)
        return y + F.mean(nn.grad(F.sum(y * y), [inputs[0]])[0] ** 2)

    return penalised


def attention(**options):
    return lambda *inputs: F.scaled_dot_product_attention(*inputs, **options)


def heads(queries, keys, depth=16, width=16, count=2, key_heads=None, batch=1):
    own = (batch, key_heads or count, keys)
    return [(batch, count, queries, depth), (*own, depth), (*own, width)]


def packed(x):
    parts = F.split(F.reshape(x, (*x.shape[:2], 3, 2, -1)), axis=2)
    y = F.scaled_dot_product_attention(*(F.transpose(x, (0, 2, 1, 3)) for x in parts), causal=True)
    return F.reshape(F.transpose(y, (0, 2, 1, 3)), (*x.shape[:2], -1))


def hiding(hidden):
    @nn.elementwise
    def hide(x, visible):
        return F.where(visible, x / 4, hidden)

    return lambda q, k, v, visible: F.softmax(hide(scores(q, k), visible)) @ v


def documents(q, k, v, number):
    return F.scaled_dot_product_attention(q, k, v, number[:, None] == number[None], causal=True)


def scaled_twice(q, k, v, a, b):
    return (F.softmax(scores(q, k) * F.tanh(a) / 4) * b) @ v


# The divisor is 0 just past the last of 20 keys.
by_distance_to_the_end = nn.loop_nest("""
    score[b, h, t, s] += q[b, h, t, d] * k[b, h, s, d]
    top[b, h, t] max= score[b, h, t, s]
    e[b, h, t, s] = exp(score[b, h, t, s] - top[b, h, t])
    total[b, h, t] += e[b, h, t, s]
    p[b, h, t, s] = e[b, h, t, s] / total[b, h, t] / (20 - s)
    y[b, h, t, d] += p[b, h, t, s] * v[b, h, s, d]
""")
PADDING = np.arange(200) < np.reshape([130, 0], (2, 1, 1, 1))
SOME_ROWS_HIDDEN = np.tri(140, dtype=bool) & (np.arange(140) != 9)[:, None]
BIAS = np.float32(np.where(np.arange(150) >= 64, draw((2, 70, 150))[0], -np.inf))
CASES = {
    "plain": (attention(), heads(128, 128, 64, 64)),
    "causal": (attention(causal=True), heads(200, 200, 64, 64, count=1)),
    "window": (windowed, heads(260, 260, 8, 8, count=1)),
    "padding and dropout": (attention(dropout=0.2), [*heads(70, 200, batch=2), PADDING]),
    "dropout drawn again": (attention(dropout=0.2), heads(20, 300, 3, 5)),
    "a rare dropout": (attention(dropout=0.005), heads(70, 131, 64, 64)),
    "-1e9 added": (attention(), [*heads(70, 200, batch=2), np.float32(-1e9 * ~PADDING[:1])]),
    "grouped": (attention(causal=True, window=70), heads(150, 150, count=4, key_heads=2)),
    "a bias for many heads": (attention(), [*heads(20, 20, count=7, key_heads=1), (20, 20)]),
    "packed": (packed, [(2, 70, 96)]),
    "short": (attention(), heads(3, 5, 7, 9)),
    "one query": (attention(), heads(1, 700)),
    "one query of a group": (
        attention(dropout=0.1),
        [*heads(1, 200, key_heads=1, batch=2), PADDING],
    ),
    "few keys": (attention(), heads(600, 10, count=1)),
    "heads of 128": (attention(causal=True), heads(130, 130, 128, 128, count=1)),
    "wide heads": (attention(), heads(40, 70, 136, 72, count=1)),
    "learned bias": (attention(), [*heads(70, 150, batch=2), BIAS]),
    "documents": (documents, [*heads(200, 200, count=1), np.arange(200) // 130]),
    "rows of -inf": (hiding(-np.inf), [*heads(140, 140, count=1), SOME_ROWS_HIDDEN]),
    "rows of -1e9": (hiding(-1e9), [*heads(140, 140, count=1), SOME_ROWS_HIDDEN]),
    "by query and by key": (scaled_twice, [*heads(70, 90), (70, 1), (2, 1, 90)]),
    "by head and by place": (scaled_twice, [*heads(70, 90), (2, 1, 1), (70, 90)]),
    "squared weights": (lambda q, k, v: F.softmax(scores(q, k) / 4) ** 2 @ v, heads(70, 90)),
    "a pole past the last key": (by_distance_to_the_end, heads(20, 20, 4, 4)),
    "no softmax": (lambda q, k, v: F.sigmoid(scores(q, k)) @ v, heads(70, 600)),
}


def forms():
    """Each runs in bfloat16 and one other type, and under --slow in all."""
    for position, name in enumerate(CASES):
        for type_config in TYPES:
            is_quick = type_config in (TYPES[0], TYPES[1 + position % 3])
            yield pytest.param(name, type_config, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "type_config"), list(forms()))
def test_forms(name, type_config, cuda):
    check(*CASES[name], type_config)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["padding and dropout", "grouped", "one query", "learned bias"])
def test_on_the_emulator(name, emulator):
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    check(*CASES[name], "bfloat16")


def test_large_weights_stay_in_halfs_range(cuda):
    """Later keys score a little higher than the first tile's, and no weight is above 40."""
    q, k, v = np.ones((1, 1, 32, 8), "f"), np.zeros((1, 1, 200, 8), "f"), (1, 1, 200, 8)
    k[:, :, 64:] = 0.36
    check(lambda q, k, v: (F.softmax(scores(q, k)) * 4096) @ v, [q, k, v], "half", slack=3)


def random_case(seed, order):
    program = Program(seed + 2000, length=(19, 70, 150)[seed // 6])
    build = program.as_calls if seed % 5 == 3 and order == 1 else program.as_nest
    type_config = "float" if order == 2 or seed % 5 % 2 else "bfloat16"
    return build, list(program.arrays.values()), type_config, order


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("seed", seeds(range(6, 12), 18))
def test_random_programs(seed, order, cuda):
    check(*random_case(seed, order), slack=3)


def test_long_sums_keep_float32s_accuracy(gpu):
    """Every term has one sign, so any bias in the rounding adds up."""
    q, k, v = draw(*heads(64, 30_000, 64, 64, count=1))
    _, (y, *_) = run(gpu, (attention(), [np.tile(q, (1, 600, 1, 1)), k, np.ones_like(v) / 3]))
    np.testing.assert_allclose(y, 1 / 3, rtol=3e-5)


@pytest.mark.parametrize("name", ["grouped", "learned bias", "by head and by place"])
def test_bits_repeat(name, gpu):
    program = prepare(*CASES[name], "bfloat16")
    first, second = (run(gpu.replace(type_config="bfloat16"), program)[1] for _ in range(2))
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_lengths_share_one_step(dropout, cuda):
    build = attention(causal=True, dropout=dropout)
    step = nn.compile(build)
    for length in (37, 70, 45, 128, 131, 64, 90):
        arrays = draw(*heads(length, length))
        nn.seed(length)
        with nn.context_scope(get_extension_context("numpy")):
            expected = build(*map(nn.NdArray.from_numpy_array, arrays)).data
        nn.seed(length)
        np.testing.assert_allclose(step(*arrays).d, expected, atol=1e-5)


def planned(length, queries=None, **options):
    with nn.context_scope(get_extension_context("cuda", type_config="bfloat16", **options)):
        q, k, v = (
            nn.Variable(x, need_grad=True) for x in heads(queries or length, length, 64, 64, 200)
        )
        visible = nn.Variable((1, 1, 1, length)) > 0
        y = F.scaled_dot_product_attention(q, k, v, visible, dropout=0.1)
        return nn.compile(F.sum(y), backward=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_arena_is_linear_in_the_length(deterministic, card):
    for queries in (None, 1):
        short, long = (planned(n, queries, deterministic=deterministic) for n in (2048, 20_480))
        assert plans.arena_bytes(long) < 11 * plans.arena_bytes(short)


def test_the_gradient_reads_what_forward_left(card):
    names = plans.function_names(plans.stages(planned(512)))
    assert names.count("Attention") == 1 and names.count("AttentionGradient") == 2


def test_before_ampere_it_runs_as_written(card):
    card.capability, card.has_libraries = 75, False
    assert near_misses(planned(128)) == ["no cuda kernel takes these shapes, types and formulas"]
