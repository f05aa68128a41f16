"""Truth values, integers and reals keep their kind, and what 16 bits must not round is not."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.functions as F

BIG = 2**53 + 1  # No float holds it.
NARROW = pytest.mark.parametrize("type_config", ["bfloat16", "half"])


def leaf(values, dtype=None, need_grad=False):
    return nn.Variable.from_numpy_array(np.array(values, dtype), need_grad=need_grad)


def reals(values, need_grad=False):
    return leaf(values, np.float32, need_grad)


def computed(*outputs):
    nn.compile(outputs)()
    return [y.d for y in outputs]


def under(type_config):
    return nn.context_scope(nn.get_current_context().replace(type_config=type_config))


A, B = np.array([[BIG, -7, 3], [5, BIG + 1, 0]]), np.array([2, -3, 0])
EXACT = [
    (lambda a, b: a + b - 1, A + B - 1),
    (lambda a, b: 3 - a * b, 3 - A * B),
    (lambda a, b: abs(-a), abs(A)),
    (lambda a, b: F.floor(a) + F.ceil(a) + F.round(a), 3 * A),
    (lambda a, b: F.sign(a) * a, abs(A)),
    (lambda a, b: a // 7 + 9 // (b + 5), A // 7 + 9 // (B + 5)),
    (lambda a, b: a % -7, A % -7),
    (lambda a, b: a // b + a % b, (A // (B + (B == 0)) + A % (B + (B == 0))) * (B != 0)),
    (lambda a, b: F.maximum2(a, b) + F.relu(b), np.maximum(A, B) + B.clip(0)),
    (lambda a, b: F.clip_by_value(a, 0, BIG), A.clip(0, BIG)),
    (lambda a, b: F.where(a > BIG, a, b), np.where(A > BIG, A, B)),
    (lambda a, b: F.sum(a, 1), A.sum(1)),
    (lambda a, b: F.prod(a, 0), A.prod(0)),
    (lambda a, b: F.max(a, 1) + F.min(a, 1), A.max(1) + A.min(1)),
    (lambda a, b: F.max(a, only_index=True), 4),
    (lambda a, b: F.cumsum(a, 1, exclusive=True), A.cumsum(1) - A),
    (lambda a, b: F.cumprod(a, 0), A.cumprod(0)),
    (lambda a, b: F.cumsum(a != 0, 1), (A != 0).cumsum(1)),
    (lambda a, b: F.add_n(a, b, a), A + B + A),
    (lambda a, b: F.pad(a, (1, 0), constant_value=-100), np.insert(A, 0, -100, 1)),
    (lambda a, b: F.concatenate(a[0], F.cast(b, np.int8)), [*A[0], *B]),
    (lambda a, b: F.scatter_add(b, leaf([2, 2, 0]), a[0]), [5, -3, BIG - 7]),
    (lambda a, b: F.trilu(a), np.triu(A)),
    (nn.elementwise(lambda a, b, *, k=2: a * k + b // k), A * 2 + B // 2),
    (nn.loop_nest("y[i] += a[i, j] * 2 + b[j]"), (A * 2 + B).sum(1)),
    (nn.loop_nest("y[i, r] += a[i, r + p] * b[p]", bounds={"p": 2}), A[:, :2] * 2 - 3 * A[:, 1:]),
]


@pytest.mark.parametrize("type_config", ["float", "bfloat16"])
def test_integers_stay_exact(context, type_config):
    with under(type_config):
        results = computed(*(build(leaf(A), leaf(B)) for build, _ in EXACT))
    for position, (have, (_, want)) in enumerate(zip(results, EXACT, strict=True)):
        assert (have.dtype, have.tolist()) == (np.int64, np.asarray(want).tolist()), position


def test_truth_values_stay_masks(context):
    a, b = leaf(A), leaf(B)
    m, n, M, N = a > 0, b != 0, A > 0, B != 0
    pairs = [
        (a == BIG, A == BIG),
        (m & n | ~m, M & N | ~M),
        (m ^ n, M ^ N),
        (m & True, M),
        (m * n, M & N),
        (F.maximum2(m, n), M | N),
        (F.trilu(m), np.triu(M)),
        (F.where(n, m, ~m), np.where(N, M, ~M)),
        (F.min(m, 0), M.all(0)),
        (F.pad(m, (0, 1)), np.pad(M, ((0, 0), (0, 1)))),
    ]
    for have, (_, want) in zip(computed(*(y for y, _ in pairs)), pairs, strict=True):
        assert_array_equal(have, want, strict=True)


def test_a_computed_mask_hides_keys():
    q, k, v = (reals(x) for x in np.random.default_rng(0).standard_normal((3, 1, 1, 4, 2)))
    masked = F.scaled_dot_product_attention(q, k, v, leaf([5, 9, 0, 0]) > 0)
    assert_allclose(*computed(masked, F.scaled_dot_product_attention(q, k[:, :, :2], v[:, :, :2])))


def test_beside_a_real_or_divided_they_count_as_reals():
    ids = leaf([49, 0], np.uint8)
    results = computed(ids / 49, ids * 0.5, F.mean(ids > 0), reals([3, 3]) * (ids != 0))
    assert [y.tolist() for y in results] == [[1, 0], [24.5, 0], 0.5, [3, 0]]
    assert {y.dtype for y in results} == {np.dtype(np.float32)}
    assert computed((ids - 128) * 4)[0].tolist() == [-316, -512]


def test_a_graph_follows_the_kind_that_its_leaves_are_given():
    x = leaf([1, 2], need_grad=True)
    y = x * x + 1
    (slope,) = nn.grad(y, x)
    x.d = np.float32([0.5, 1.5])
    assert [v.tolist() for v in computed(y, slope)] == [[1.25, 3.25], [1, 3]]
    x.d = np.array([2**30, 3])
    assert [v.tolist() for v in computed(y, slope)] == [[2**60 + 1, 10], [2**31, 6]]


def test_cast(context):
    x = reals([-1.7, 0, 257.5], need_grad=True)
    rounded = F.cast(x, "bfloat16")
    outputs = F.cast(x, int), F.cast(x, bool), F.cast(leaf([-1, 300]), np.uint8) + 0, rounded * 2
    nn.compile([F.sum(outputs[-1]), *outputs], backward=True)()
    assert [y.d.tolist() for y in outputs] == [
        [-1, 0, 257],
        [True, False, True],
        [255, 44],
        [-3.40625, 0, 516],
    ]
    assert x.g.tolist() == [2, 2, 2]


def test_cast_reads_all_of_a_float64(context):
    x = leaf([2**40 + 1, 1e-60], np.float64)
    whole, truth = computed(F.cast(x, int), F.cast(x, bool))
    assert (whole.tolist(), truth.tolist()) == ([2**40 + 1, 0], [True, True])


def test_a_float64_index_names_the_row_that_float32_cannot(context):
    table = np.zeros((2**24 + 2, 1), np.uint8)
    table[-1] = 1
    index, rows = leaf([2**24 + 1], np.float64), leaf(table)
    found = computed(F.embed(index, rows), F.gather(rows, index, 0), rows[index])
    assert [y.item() for y in found] == [1, 1, 1]


@pytest.mark.parametrize("dtype", [complex, "text", None, object])
def test_cast_refuses_other_types(dtype):
    with pytest.raises(TypeError, match="cast: dtype must be"):
        F.cast(reals([1]), dtype)


def test_bits_of_integers_are_not_mistaken_for_truth():
    with pytest.raises(TypeError, match="not the bits of integers"):
        leaf([2, 3]) & 1


def test_bits_that_leave_a_byte_stay_lost(context):
    by = leaf([2], np.uint8)
    y = F.bit_shift(F.bit_shift(leaf([200, 255], np.uint8), by), by, "RIGHT")
    assert computed(y)[0].tolist() == [8, 63]


@NARROW
@pytest.mark.parametrize("mode", ["static", "auto_forward", "no_grad", "arrays"])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_what_becomes_an_index_is_never_narrowed(type_config, mode, dtype):
    ids, table = np.array([2049, 4098, 301], dtype), np.arange(4200, dtype=np.float32)[:, None] % 8
    make = nn.NdArray.from_numpy_array if mode == "arrays" else leaf
    eager = mode in ("auto_forward", "no_grad")
    with under(type_config), nn.auto_forward(eager), nn.no_grad(mode == "no_grad"):
        index = F.concatenate(make(ids[:1]) + 1, F.minimum_scalar(make(ids[1:]) * 2, 4099) - 2)
        y = F.embed(index, leaf(table))
    if mode == "static":
        y.forward()
    assert np.asarray(y).astype(float).ravel().tolist() == [2050 % 8, 4097 % 8, 600 % 8]


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_shifted_labels_and_positions_under_bfloat16(context, dtype):
    x, where = reals(np.ones((1, 4))), leaf([1], dtype)
    with under("bfloat16"):
        logits = reals(np.zeros((2, 1000)), need_grad=True)
        loss = F.sum(F.softmax_cross_entropy(logits, leaf([302, 602], dtype) - 1))
        turned = F.rotary_embedding(x, where + 3000)
    nn.compile([loss, turned], backward=True)()
    assert logits.g.argmin(1).tolist() == [301, 601]
    (expected,) = computed(F.rotary_embedding(x, leaf([3001])))
    assert_allclose(turned.d.astype(float), expected, atol=0.01)


def test_float_labels_that_are_compared_with_integers_keep_their_digits(context):
    with under("bfloat16"):
        hits = F.equal(leaf([301, 601, 5]), leaf([302, 602, 7], np.float32) - 1)
    nn.compile(hits)()
    assert hits.d.tolist() == [True, True, False]


@pytest.mark.parametrize("constant", [True, False])
def test_a_value_equals_its_stored_copy(context, constant):
    with under("bfloat16"):
        h = F.constant(0.1, (4, 64)) if constant else reals(np.ones(64)) * reals([[0.1]] * 4)
        same = F.equal(h, F.sort(F.concatenate(h, h, axis=0), axis=0)[:4])
    nn.compile(same)()
    assert same.d.all()


def test_a_mask_of_ones_and_zeros_is_not_added_to_the_scores(context):
    q = reals(np.arange(8).reshape(1, 1, 4, 2) / 8)
    attend, mask = F.scaled_dot_product_attention, leaf([1, 1, 0, 0])
    added, hidden = computed(attend(q, q, q, (mask - 1) * 10_000), attend(q, q, q, mask != 0))
    assert_allclose(added, hidden, rtol=1e-6)
    with pytest.raises(ValueError, match="pass mask != 0"):
        computed(attend(q, q, q, mask))


def test_arithmetic_on_a_reduction_keeps_float32(context):
    with under("half"):
        x, mask = reals(np.zeros((2, 8))), leaf(np.ones(70_000, bool))
        guarded, count = x / (F.norm(x, axis=1, keepdims=True) + 1e-8), F.sum(mask) + 0.5
        plain = x + 1
    assert not computed(guarded, count, plain)[0].any()
    assert (count.d, plain.d.dtype) == (70_000.5, np.float16)


@NARROW
def test_a_value_equals_itself_in_every_kernel(context, type_config):
    values = np.random.default_rng(0).uniform(1, 2, (3, 70, 5))
    with under(type_config):
        h = F.tanh(reals(values)) / 3
        found = computed(*(F.max(h == F.max(h, axis, keepdims=True), axis) for axis in range(3)))
    assert all(hits.all() for hits in found)


def test_a_product_minus_its_maximum_is_exactly_zero(context):
    h = reals(np.random.default_rng(0).uniform(1e9, 2e9, (40, 7))) * 1.37
    assert not computed(F.max(h - F.max(h, 1, keepdims=True), 1))[0].any()


@NARROW
def test_the_index_of_a_maximum_tells_apart_what_16_bits_do_not(context, type_config):
    x = reals([[1.0001, 1.0003, 1.0002]])
    with under(type_config):
        best, order = computed(F.max(x, 1, only_index=True), F.sort(x, only_index=True))
    assert (best.tolist(), order.tolist()) == ([1], [[0, 2, 1]])


@NARROW
def test_uniform_numbers_stay_inside_their_bounds(context, type_config):
    with under(type_config):
        unit, odd = (y.astype(float) for y in computed(F.rand(0, 1, 20_000), F.rand(0.9, 1.1, 999)))
    assert (unit.max() < 1, odd.min() >= 0.9, odd.max() < 1.1) == (True, True, True)


@pytest.mark.parametrize("keeps_graph", [True, False])
def test_a_comparison_in_an_if_uses_its_value(keeps_graph):
    loss, five = reals(5), reals(5)
    with nn.auto_forward(), nn.no_grad(not keeps_graph):
        answers = [loss < 0.1, loss > 1, F.isnan(loss), loss == five, loss != five, loss == 5]
        assert [bool(answer) for answer in answers] == [False, True, False, True, False, True]
        assert ("equal" if loss == five else "different") == "equal"
        assert max(reals(1), loss, reals(2)) is loss
        with pytest.raises(ValueError, match=r"shape \(2,\) are neither true nor false"):
            bool(reals([1, 2]) > 0)


def test_a_comparison_with_no_value_yet_refuses_an_if():
    for answer in (reals(5) < 0.1, reals(5) == reals(5)):
        with pytest.raises(RuntimeError, match="no value yet"):
            bool(answer)
        answer.forward()
    assert answer


def test_other_variables_count_as_not_none():
    assert reals(0) and reals([0, 0]) and leaf([False, False]) and reals(0) * 2


@pytest.mark.parametrize("make", [leaf, nn.NdArray.from_numpy_array])
@pytest.mark.parametrize("eager", [False, True])
def test_containers_find_an_array_by_identity(make, eager):
    x, equal, other_shape = make(1.0), make(1.0), make([1.0, 2.0])
    items = [None, 1, "x", equal, other_shape, make([1.0, 2.0, 3.0])]
    with nn.auto_forward(eager):
        assert x not in items and items.count(x) == 0 and [*items, x].index(x) == 6
        assert items.index(items[-1]) == 5 and x in {x} and equal not in {x: 1}
        assert items[-1] != other_shape and other_shape != make([1.0, 2.0])


def test_an_unlinked_variable_stands_for_its_source_in_containers_alone():
    x = reals([2], need_grad=True)
    unlinked = x.get_unlinked_variable(need_grad=False)
    assert unlinked in {x} and x in [unlinked] and {unlinked: 7}[x] == 7
    nn.compile(x * unlinked, backward=True)()
    assert x.g.tolist() == [2]


def test_equality_is_elementwise_however_it_is_called():
    a, b = leaf([7, 0]), leaf([7, 1])
    results = computed(operator.eq(a, b), np.array([7, 1]) != a, a == [0, 0])
    assert [y.tolist() for y in results] == [[True, False], [False, True], [False, True]]
    with pytest.raises(ValueError, match="do not broadcast"):
        a * (a == leaf([1, 2, 3]))


def test_one_array_among_variables_runs_at_once():
    w = reals([1, 2])
    y = F.mul2(nn.NdArray.from_numpy_array([3, 4]), w * 10)
    assert isinstance(y, nn.NdArray) and y.data.tolist() == [30, 80]
    assert F.dot(np.ones(3), np.ones(3)) == 3


def test_lists_of_variables_may_be_any_iterable():
    x = reals([3], need_grad=True)
    (slope,) = nn.grad(iter([x * x]), {"x": x}.values())
    nn.forward_all(v for v in [slope])
    assert slope.d.tolist() == [6]


def test_a_leaf_made_under_recompute_has_the_flag():
    with nn.recompute():
        assert nn.Variable((2,)).recompute
    assert not nn.Variable((2,)).recompute
