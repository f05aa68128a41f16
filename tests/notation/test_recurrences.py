"""Statements that read their own result."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.cases.recurrences import GATED, SELECTIVE_SCAN, steps
from tests.support.case import assert_close
from tests.support.plans import arena_bytes, uncompiled_stages

RNG = np.random.default_rng(0)


def computed(y):
    nn.compile(y)()
    return y.d


def scan_step(length, width=256):
    shapes = [(1, length, width), (width, 16), (1, length, 16), (1, length, width), (1, length, 16)]
    y = SELECTIVE_SCAN(*(nn.Variable(shape, need_grad=True) for shape in shapes))
    return nn.compile(F.sum(y), backward=True)


def test_a_state_that_only_feeds_a_sum_is_never_stored_whole(backend):
    short, long = scan_step(512), scan_step(5120)
    assert len(uncompiled_stages(short)) == len(uncompiled_stages(long))
    assert arena_bytes(long) < 5120 * 256 * 16 * 4 / 2


def test_a_state_that_is_also_returned_has_both_gradients():
    text = "h[t, d] = sin(h[t - 1, d]) + x[t, d]\ny[t] += h[t, d]"
    layer = nn.loop_nest(text, padding=0, outputs=["h", "y"])
    assert nn.check_gradients(layer, [RNG.uniform(-1, 1, (4, 3))], order=2).checked


def test_an_earlier_statement_may_give_the_start():
    layer = nn.loop_nest(
        "h[0, d] = first[d]\nh[t + 1, d] += h[t, d] * a[t, d]",
        shapes={"h": ("a.shape[0] + 1", "a.shape[1]")},
    )
    first, a = RNG.uniform(1, 2, 3), RNG.uniform(1, 2, (5, 3))
    assert_close(computed(layer(first, a)), np.vstack([first, a]).cumprod(0))
    assert_close(computed(layer(first, a[:0])), first[None])


def test_integers_stay_exact(context):
    layer = nn.loop_nest("f[t] = f[t - 1] + f[t - 2] + x[t]", padding=0)
    assert computed(layer(np.eye(1, 90, dtype=int)[0]))[-1] == 2880067194370816120


def test_a_16_bit_context_carries_the_state_in_32_bits(context):
    with nn.context_scope(context.replace(type_config="bfloat16")):
        y = GATED(*np.ones((2, 1, 1024, 2), np.float32))
    assert y.dtype.name == "bfloat16" and computed(y)[0, -1, 0] == 1024


def test_a_reset_drops_nan_and_a_gain_may_overflow_beside_zero(context):
    layer = nn.loop_nest("h[t] = where(reset[t], 0, a[t] * h[t - 1]) + x[t]", padding=0)
    reset, a, x = np.arange(200) == 70, np.full(200, 1e30, np.float32), np.zeros(200, np.float32)
    x[3] = np.nan
    expected = np.where((np.arange(200) >= 3) & (np.arange(200) < 70), np.nan, 0)
    np.testing.assert_array_equal(computed(layer(reset, a, x)), expected)


def test_on_a_tie_the_earlier_statement_has_the_gradient(context):
    layer = nn.loop_nest("m[t] max= x[t]\nm[t] max= m[t - 1]", padding=-np.inf)
    x = nn.Variable.from_numpy_array(np.float32([1, 3, 3, 2, 4]), need_grad=True)
    nn.compile(F.sum(layer(x)), backward=True)()
    assert x.g.tolist() == [1, 1, 2, 0, 1]


def test_a_maximum_that_a_recurrence_adds_up_keeps_its_gradient():
    text = "top[d] max= x[t, d]\nh[t, d] = h[t - 1, d] - top[d]\ny[t, d] = h[t, d] + top[d]"
    layer = nn.loop_nest(text, padding={"h": 0})
    assert nn.check_gradients(layer, [RNG.uniform(-1, 1, (4, 2))]).checked


def test_the_printed_loops_run_in_the_order_of_time():
    layer = nn.loop_nest("h[d, t] = x[d, t] + h[1 - d, t + 1]", padding=0)
    lines = [line.strip() for line in str(layer).splitlines() if "for" in line]
    assert lines == ["for t in reversed(range(x.shape[1])):", "for d in range(x.shape[0]):"]


def test_the_builder_makes_recurrences():
    nest = nn.NestBuilder(padding=0)
    (x, h), (b, t) = nest.domains("x", "h"), nest.variables("b", "t")
    nest.push(h[b, t], x[b, t] + h[b, t - 1] / 2)
    values = RNG.uniform(-1, 1, (2, 6))
    assert_close(computed(nest.returns(h)(values)), steps(lambda h, x: x + h / 2, 0, values))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("h[t] = h[t] + x[t]", {}, r"h\[t\] may read the step in which h\[t\] is written"),
        ("h[t] = h[t - 1] + h[t + 1] + x[t]", {}, r"h\[t - 1\] and h\[t \+ 1\] read in both"),
        ("h[t] += h[t - k + 1] * x[k] + x[t]", {}, r"h\[t - k \+ 1\] may read .* both sides"),
        ("h[i, j] = h[i - 1, j] + h[i, j - 1] + x[i] * x[j]", {}, "along different indices"),
        ("h[t] = h[t - 1] + x[t]", {"padding": {"x": 0}}, r"h\[t - 1\] has no start value"),
        ("h[t + 1] = h[t] + x[t]", {}, r"h\[t\] has no start value, .* position 0"),
        ("h[t] = x[t]\nh[t] += h[t - 1]", {"padding": None}, r"h\[t - 1\] reads position -1"),
        ("h[0] = x[0]\nh[t] = h[t - 1] + x[t]", {}, r"h\[t\] = starts h afresh.* write \+="),
        ("c[t] = h[t - 1] + x[t]\nh[t] = c[t]", {}, "cannot feed each other"),
        ("h[t] = h[x[t]]", {}, r"h\[x\[t\]\] may read the step"),
        ("h[t] = x[h[t - 1]] + x[t]", {}, r"subscript h\[t - 1\].* where\(j == "),
    ],
)
def test_an_error_points_at_the_subscript(text, options, message):
    with pytest.raises(nn.FormulaError, match=message):
        nn.loop_nest(text, **{"padding": 0, **options})(np.ones(4))


@pytest.mark.parametrize(("op", "sign"), [("max", -1), ("min", 1)])
def test_a_start_row_leaves_the_other_rows_open(op, sign):
    text = f"v[0, j] = e[0, j]\nv[t + 1, j] {op}= v[t, j] + e[t + 1, j]"
    layer = nn.loop_nest(text, shapes={"v": ("e.shape[0]", "e.shape[1]")})
    for length in (1, 3):
        e = np.full((length, 2), float(sign))
        assert_close(computed(layer(e)), e.cumsum(0))


@pytest.mark.parametrize(("costs", "far"), [(np.ones(2), np.inf), (np.ones(2, int), 2**62)])
def test_what_an_integer_start_leaves_out_stays_far_away(costs, far):
    layer = nn.loop_nest("d[0, 0] = 0\nd[t + 1, j] min= d[t, j] + w[t]", shapes={"d": (3, 2)})
    assert computed(layer(costs)).tolist() == [[0, far], [1, far], [2, far]]


def test_a_decay_in_a_statement_of_its_own_is_not_rounded(context):
    layer = nn.loop_nest("g[t] = exp(-x[t] / 1000)\nh[t] = g[t] * h[t - 1] + x[t]", padding=0)
    with nn.context_scope(context.replace(type_config="bfloat16")):
        assert computed(layer(np.ones(600, np.float32)))[-1] == 452


def test_gains_whose_product_leaves_the_range_of_float32(context):
    a, x = np.ones((3, 48, 1), np.float32), np.zeros((3, 48, 1), np.float32)
    a[0], x[0, 3] = 1e-3, np.inf
    a[1, 16:31], a[1, 31], x[1, 31:] = 1e3, 0, 1
    a[2, 16:32], x[2, 0] = 300, 1e-30
    expected = steps(lambda h, a, x: a * h + x, 0, a, x)
    np.testing.assert_allclose(computed(GATED(a, x)), expected, 1e-5)


@pytest.mark.parametrize("width", [1, 40])
def test_long_lines_whose_gains_leave_the_range_of_float64(width, cuda):
    a, x = np.ones((4, 5000, width), np.float32), np.zeros((4, 5000, width), np.float32)
    a[0], x[0, 3] = 1e-3, np.inf
    a[1, :4000], a[1, 4000], x[1, 4000:] = 1e3, 0, 1
    a[2], x[2] = 0.999, RNG.uniform(0, 1, x[2].shape)
    x[3, 0] = 1
    expected = steps(lambda h, a, x: a * h + x, 0, a, x)
    np.testing.assert_allclose(computed(GATED(a, x)), expected, 1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "S[t, i, j] = k[t, i] * k[t, j]\nS[t, i, j] += S[t - 1, i, j] / 2\ny[t, j] += S[t, i, j]",
        "S[t, i, j] = k[t, i] * k[t, j] + S[t - 1, i, j] / 2\ny[t, j] += k[t, i] * S[t - 1, i, j]",
    ],
)
def test_other_spellings_store_no_state_either(text, backend):
    y = nn.loop_nest(text, padding=0)(nn.Variable((256, 32)))
    assert arena_bytes(nn.compile(y)) < 256 * 32 * 32 * 4 / 4


def test_a_recurrence_that_needs_a_short_array_can_be_printed():
    layer = nn.loop_nest("h[t] += a[k] * h[t - 2 + k] + x[t]", padding={"h": 0})
    assert "for t in range(x.shape[0]):" in str(layer)
