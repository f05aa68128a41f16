"""Seeded tests of what the random functions draw."""

import itertools

import numpy as np
import pytest
from scipy import stats

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.ir.philox import philox
from tests.support.case import assert_close
from tests.support.evaluate import evaluate

COUNT = 20_000
UNLIKELY = 1e-3
RAMP = np.arange(21.0) - 10
# Each pixel holds its own row and column, so a warped copy shows where it was read.
COORDINATES = np.stack(np.meshgrid(RAMP, RAMP, indexing="ij"))


def drawn(y):
    y.forward()
    return y.d.copy()


def copies(sample, count=COUNT):
    return nn.Variable.from_numpy_array(np.stack([np.float32(sample)] * count))


def assert_follows(values, distribution):
    assert stats.kstest(values.ravel(), distribution.cdf).pvalue > UNLIKELY


def assert_shares(rows, expected):
    """`expected` gives each possible row its weight."""
    found, counts = np.unique(rows.reshape(len(rows), -1), axis=0, return_counts=True)
    assert set(map(tuple, found)) == set(expected)
    weights = np.array([expected[tuple(row)] for row in found])
    assert stats.chisquare(counts, weights / weights.sum() * len(rows)).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("function", "arguments", "distribution"),
    [
        (F.rand, (-1, 3), stats.uniform(-1, 4)),
        (F.randn, (2, 3), stats.norm(2, 3)),
        *((F.rand_gamma, (k, 2), stats.gamma(k, scale=2)) for k in (0.1, 0.5, 1, 7, 1e5)),
        *((F.rand_beta, ab, stats.beta(*ab)) for ab in [(0.5, 0.5), (2, 5), (0.1, 3)]),
        (F.randint, (-(2**40), 2**41), stats.uniform(-(2**40), 3 * 2**40)),
        (F.rand_binomial, (10**7, 0.3), stats.binom(10**7, 0.3)),
    ],
)
def test_distribution(function, arguments, distribution):
    assert_follows(drawn(function(*arguments, (COUNT,))), distribution)


def test_small_integers():
    assert_shares(drawn(F.randint(-2, 3, (COUNT,))), {(i,): 1 for i in range(-2, 3)})
    masses = {(i,): stats.binom.pmf(i, 5, 0.3) for i in range(6)}
    assert_shares(drawn(F.rand_binomial(5, 0.3, (COUNT,))), masses)
    assert [drawn(F.rand_binomial(5, p)) for p in (0, 1)] == [0, 5]


def test_beta_with_tiny_shapes_is_a_coin():
    assert_shares(drawn(F.rand_beta(1e-9, 3e-9, (COUNT,))).round(), {(0,): 3, (1,): 1})


def test_a_seed_repeats_the_sequence_but_not_the_draw():
    first, second = (F.randn(shape=(4,), seed=3) for _ in range(2))
    draws = [drawn(first), drawn(first)]
    assert (draws[0] != draws[1]).all()
    np.testing.assert_array_equal([drawn(second), drawn(second)], draws)


def test_every_backend_draws_the_same(backend):
    def draw_all():
        nn.seed(0)
        images = nn.Variable.from_numpy_array(np.random.default_rng(0).random((2, 3, 5, 7), "f"))
        outputs = [
            *(f(shape=(33,)) for f in (F.rand, F.randn, F.rand_gamma, F.rand_binomial)),
            F.randint(-5, 1000, (33,)),
            *(F.random_choice(images, images, (3,), replace) for replace in (True, False)),
            F.dropout(images),
            F.random_crop(images, (3, 4)),
            F.random_flip(images, (2, 3)),
            F.random_shift(images, (2, 9), "reflect"),
            F.random_erase(images, prob=1),
            F.image_augmentation(images, (4, 4), angle=1, flip_lr=True, contrast=2, noise=1),
        ]
        step = nn.compile(outputs)
        step()
        step()
        return [y.d for y in outputs]

    with nn.context_scope(get_extension_context("numpy")):
        expected = draw_all()
    for have, want in zip(draw_all(), expected, strict=True):
        assert_close(have, want, 1e-4)


def test_a_seed_draws_what_it_drew_in_earlier_releases():
    numbers, y = (
        F.randint(0, 1000, shape=(6,), seed=7),
        F.dropout(F.constant(1, (24,)), 0.3, seed=7),
    )
    nn.forward_all([numbers, y])
    assert numbers.d.tolist() == [827, 445, 412, 207, 228, 362]
    assert np.flatnonzero(y.d == 0).tolist() == [2, 4, 7, 8, 13, 14, 15, 18, 20, 21]


def test_philox_gives_its_authors_first_word():
    assert philox(0, 0, 0) == 0x6627E8D5


@pytest.mark.parametrize("p", [0.3, 0.5, 2**-24, 3 * 2**-24, 1 - 2**-24])
def test_dropout_drops_where_a_uniform_draw_is_below_p(p):
    y, draws = F.dropout(F.constant(1, (4000,)), p, seed=1), F.rand(shape=(4000,), seed=1)
    nn.forward_all([y, draws])
    np.testing.assert_array_equal(y.d == 0, draws.d < np.float32(p))


@pytest.mark.parametrize("p", [0.3, 0.001])
def test_every_backend_drops_the_same_from_a_large_array(p, backend):
    masks = []
    for context in (backend, get_extension_context("numpy")):
        with nn.context_scope(context):
            y = F.dropout(F.constant(1, (3, 87_383)), p, seed=1)
            nn.compile(y)()
        masks.append(y.d == 0)
    np.testing.assert_array_equal(*masks)
    assert stats.binomtest(masks[0].sum(), masks[0].size, p).pvalue > 1e-3


def test_dropout():
    y, dx = evaluate(lambda x: F.dropout(x, 0.75), np.ones(COUNT, np.float32))
    assert_shares(y, {(0,): 3, (4,): 1})
    np.testing.assert_array_equal(dx, y)


@pytest.mark.parametrize("replace", [True, False])
def test_choice(replace):
    weights = [0, 1, 2, 0, 5, 0]
    y = F.random_choice(copies(range(6)), copies(weights), (2,), replace)
    pairs = (
        itertools.product([1, 2, 4], repeat=2) if replace else itertools.permutations([1, 2, 4], 2)
    )
    chances = {(a, b): weights[a] * weights[b] / (8 - weights[a] * (not replace)) for a, b in pairs}
    assert_shares(drawn(y), chances)


def test_choice_credits_both_inputs():
    y, dx, dw = evaluate(lambda x, w: F.random_choice(x, w, (50,)), [0, 1, 2], [1, 0, 3])
    assert dx.tolist() == dw.tolist() == np.bincount(y.astype(int)).tolist()


@pytest.mark.parametrize(
    ("weights", "replace", "message"),
    [
        ([0, 0, 0], True, "positive weights 0 is out of range: expected 1 to 3"),
        ([0, 1, 0], False, "positive weights 1 is out of range: expected 2 to 3"),
        ([1, -1, 1], True, "negative, inf or NaN weights 1"),
    ],
)
def test_choice_refuses_unusable_weights(weights, replace, message, context):
    with pytest.raises(ValueError, match=message):
        evaluate(lambda x, w: F.random_choice(x, w, (2,), replace), [0, 1, 2], weights)


def test_crop_flip_and_shift_are_uniform_for_each_sample():
    square = np.arange(9).reshape(3, 3)
    blocks = [square[i : i + 2, j : j + 2] for i in (0, 1) for j in (0, 1)]
    assert_shares(drawn(F.random_crop(copies(square), (2, 2))), {tuple(b.flat): 1 for b in blocks})
    flips = [square[::i, ::j] for i in (1, -1) for j in (1, -1)]
    assert_shares(drawn(F.random_flip(copies(square), (1, 2))), {tuple(f.flat): 1 for f in flips})
    for mode, padded in {
        "nearest": (0, 0, 0, 1, 2, 2, 2),
        "reflect": (1, 0, 0, 1, 2, 2, 1),
        "constant": (9, 9, 0, 1, 2, 9, 9),
    }.items():
        y = F.random_shift(copies([0, 1, 2]), (2,), mode, constant_value=9)
        assert_shares(drawn(y), {padded[i : i + 3]: 1 for i in range(5)})


def test_axes_from_base_axis_on_share_a_draw():
    x = copies([[0, 1, 2]] * 2, 50)
    for base_axis, shared in ((1, True), (2, False)):
        y = drawn(F.random_crop(x, (1,), base_axis))
        assert (y[:, 0] == y[:, 1]).all() == shared


@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize("share", [False, True])
def test_erase(share, channel_last):
    x = copies(np.full((8, 6, 2) if channel_last else (2, 8, 6), -1), 2000)
    sizes = {"area_ratios": (1 / 6, 1 / 6), "aspect_ratios": (2, 2)}
    y = drawn(F.random_erase(x, 0.75, **sizes, share=share, channel_last=channel_last))
    erased = np.moveaxis(y, -1, 1) >= 0 if channel_last else y >= 0
    assert (erased[:, 0] == erased[:, 1]).all() == share
    expected = {(False,) * 48: 25 / 3}
    for top, left in itertools.product(range(5), repeat=2):
        patch = np.pad(np.ones((4, 2)), [(top, 4 - top), (left, 4 - left)])
        expected[tuple(patch.flat)] = 1
    assert_shares(erased[:, 1], expected)
    assert_follows(y[y >= 0], stats.uniform(0, 255))


@pytest.mark.parametrize("fine", [False, True])
def test_erase_gradient(fine):
    x = np.full((400, 1, 6, 6), -1, np.float32)
    y, dx = evaluate(lambda x: F.random_erase(x, n=2, ste_fine_grained=fine), x)
    assert (y >= 0).any((1, 2, 3)).mean() == pytest.approx(0.75, abs=0.07)
    np.testing.assert_array_equal(dx, (y < 0) | (not fine))


def slope(y, channel):
    """How far the source moves in that coordinate for one column at the centre."""
    return y[:, channel, 1, 2] - y[:, channel, 1, 1]


@pytest.mark.parametrize(
    ("settings", "measure", "distribution"),
    [
        ({}, lambda y: y[:, 0, 1, 1], stats.uniform(-9, 18)),
        ({"max_scale": 4}, lambda y: 1 / slope(y, 1), stats.loguniform(1, 4)),
        ({"aspect_ratio": 2}, lambda y: slope(y, 1) ** 2, stats.loguniform(0.5, 2)),
        ({"angle": 0.5}, lambda y: np.arcsin(slope(y, 0)), stats.uniform(-0.5, 1)),
        (
            {"distortion": 0.3},
            lambda y: np.log((9 * slope(y, 1) - 4) / 5),
            stats.uniform(-0.3, 0.6),
        ),
    ],
)
def test_augmentation_warps(settings, measure, distribution):
    y = drawn(F.image_augmentation(copies(COORDINATES, 1000), (3, 3), **settings))
    clear_of_the_edge = (abs(y) < 10).all((1, 2, 3))
    assert_follows(measure(y[clear_of_the_edge]), distribution)


def test_augmentation_pads_and_flips():
    y = drawn(F.image_augmentation(copies(COORDINATES, 300), pad=(0, 4)))
    assert_close(y[:, 0], np.broadcast_to(COORDINATES[0], y[:, 0].shape))
    assert_follows(y[:, 1, 10, 10], stats.uniform(-4, 8))
    y = drawn(F.image_augmentation(copies([[[0, 1], [2, 3]]], 500), flip_lr=True, flip_ud=True))
    assert_shares(y, dict.fromkeys([(0, 1, 2, 3), (1, 0, 3, 2), (2, 3, 0, 1), (3, 2, 1, 0)], 1))


@pytest.mark.parametrize("each", [False, True])
def test_augmentation_colours(each):
    x = copies(np.full((2, 1, 1), 3), 2000)
    bright = drawn(F.image_augmentation(x, brightness=2, brightness_each=each))
    stark = drawn(F.image_augmentation(x, contrast=2, contrast_center=2, contrast_each=each))
    for y, distribution in (bright, stats.uniform(1, 4)), (stark - 2, stats.loguniform(0.5, 2)):
        assert_follows(y[:, 1], distribution)
        assert (y[:, 0] != y[:, 1]).any() == each


def test_augmentation_noise():
    y = drawn(F.image_augmentation(copies(np.zeros((1, 30, 30)), 200), noise=2))
    assert_follows(y.std((1, 2, 3)), stats.uniform(0, 2))
