"""Loops with column sums, transposed operands, long rows and random numbers, at random sizes."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from tests.support.compare import assert_matches_reference, results
from tests.support.plans import stages


def residual_norm(x, bias, gamma):
    h = x + bias
    return h + F.layer_normalization(h, bias, gamma, batch_axis=tuple(range(x.ndim - 1)))


def scaled_rms_norm(x, scale, gamma):
    return F.rms_normalization(x * scale, gamma) * scale


def dropped_norm(x):
    return F.layer_normalization(x + F.dropout(x, 0.25, seed=1), None, None)


def swapped(x):
    return F.transpose(x, (0, 2, 1))


def column_sums(rng, scale):
    width = int(rng.choice([24, 51, 96, 200, 576, 1000, 2056]))
    rows = int(rng.integers(20_000, 30_000)) * scale**2 // width
    leading = [(rows,), (3, rows // 3)][rng.integers(2)]
    layer = (residual_norm, scaled_rms_norm)[rng.integers(2)]
    return layer, [(*leading, width), *[(*(1 for _ in leading), width)] * 2]


def transposed(rng, scale):
    rows, columns = (int(rng.choice([3, 9, 49, 104, 197, 256])) for _ in range(2))
    batch = 34_000 * scale // (rows * columns) + 1
    finish = (F.tanh, F.softmax, lambda x: F.mean(x, 1), lambda x: swapped(x) * 2)[rng.integers(4)]
    shapes = [(batch, rows, columns), (batch, columns, rows)]
    return lambda a, b: finish(a + swapped(b)), shapes


def long_rows(rng, scale):
    classes = int(rng.integers(1100, 2000)) * scale * int(rng.choice([8, 7]))
    smoothing = float(rng.choice([0, 0.1]))
    labels = rng.integers(-1, classes, 2 * scale)
    shapes = [(2 * scale, classes), labels]
    return lambda x, t: F.softmax_cross_entropy(x, t, label_smoothing=smoothing), shapes


def drawing(rng, scale):
    return dropped_norm, [(int(rng.integers(9, 40)) * scale**2, int(rng.choice([51, 264, 768])))]


def short_columns(rng, scale):
    width = int(rng.choice([3, 24, 40, 96, 144]))
    batch = min(2 * scale, 5)
    shapes = [(batch, 270_000 // width + int(rng.integers(9)), width), *[(1, 1, width)] * 2]

    def layer(x, beta, gamma):
        y = F.swish(F.batch_normalization(x, beta, gamma, None, None, axes=[2]))
        return y * F.sigmoid(F.mean(y, 1, keepdims=True))

    return layer, shapes


def grouped(rng, scale):
    channels, side = 4 * int(rng.integers(1, 13)), int(rng.integers(5, 9)) * min(scale, 4)

    def layer(x, beta, gamma):
        images = F.transpose(x, (0, 3, 1, 2)) + beta
        return F.interpolate(
            F.swish(F.group_normalization(images, beta, gamma, 4)), (2, 3), mode="nearest"
        )

    return layer, [(2 * scale, side, side, channels), *[(1, channels, 1, 1)] * 2]


def padded_lines(rng, scale):
    """The lines start with a whole vector and end with part of one, and NaN lies beyond."""
    pitch = 8 * int(rng.choice([2, 7, 40, 330]))
    width = pitch - int(rng.integers(1, 8))
    x = rng.integers(-8, 9, (40_000 * scale // pitch, pitch)).astype(np.float32) / 8
    x[:, width:] = np.nan

    def layer(x, gain):
        h = x[:, :width] * gain
        wholes = F.softmax(h), F.layer_normalization(h, gain, gain), F.exp(h)
        wholes += (F.batch_normalization(h, gain, gain, None, None),)
        reduced = F.sum(F.tanh(h), 1), F.mean(F.sin(h), 0), F.logsumexp(h, 0)
        return *(F.pad(y, (0, pitch - width), constant_value=2) for y in wholes), *reduced

    return layer, [x, (1, width)]


KINDS = (column_sums, transposed, long_rows, drawing, short_columns, grouped, padded_lines)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 0)) for seed in range(35)]
)
def test_on_the_emulator(seed, emulator):
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    graph = KINDS[seed % len(KINDS)](np.random.default_rng(seed), 1)
    assert_matches_reference(*graph, ("bfloat16", "float")[seed // len(KINDS) % 2])


@pytest.mark.parametrize("seed", range(56))
def test_on_a_gpu(seed, gpu):
    graph = KINDS[seed % len(KINDS)](np.random.default_rng(seed), 12)
    assert_matches_reference(
        *graph, ("bfloat16", "float", "half", "double")[seed // len(KINDS) % 4]
    )


def test_split_statistics_of_padded_lines_count_their_rows(emulator):
    """All lanes store the count at one address, which a short vector's idle lanes must not."""
    nn.set_default_context(get_extension_context("cuda", fallback=False))

    def layer(x):
        return F.batch_normalization(x[:, :13], None, None, None, None)

    x = np.random.default_rng(0).normal(size=(2502, 16)).astype(np.float16)
    assert_matches_reference(layer, [x], "half")


@pytest.mark.slow
@pytest.mark.parametrize("pad", [(3, 1, 0, 0), (0, 2, 1, 0, 0, 0), (1, 1, 2, 2)])
def test_large_padding(pad, backend):
    def layer(x):
        return F.tanh(F.pad(x, pad, constant_value=2))

    assert_matches_reference(layer, [(9, 1901, 64)])


def test_column_sums_repeat_their_bits(gpu):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s, np.float32) for s in [(9001, 384), (1, 384), (1, 384)]]
    first, second = (results(residual_norm, arrays) for _ in range(2))
    assert all(map(np.array_equal, first, second))


def large_accesses(build, *shapes):
    """For each stage of a 16-bit step that has any: how many of the largest arrays it touches."""
    leaves = [nn.Variable(shape, need_grad=True) for shape in shapes]
    with nn.context_scope(get_extension_context("cuda", type_config="bfloat16")):
        planned = stages(nn.compile(F.sum(build(*leaves)), backward=True))
    refs = ((stage, stage.inputs + stage.outputs) for stage in planned)
    counts = ((stage, sum(ref.size >= leaves[0].size for ref in own)) for stage, own in refs)
    return {stage: count for stage, count in counts if count}


def kernels(planned):
    return [kernel for stage in planned for kernel in getattr(stage.function, "kernels", ())]


def between_products(layer):
    return lambda x, w, *rest: F.affine(layer(F.affine(x, w), *rest), w)


def test_a_norm_makes_its_column_sums_in_the_pass_over_its_rows(card):
    card.has_libraries = False
    shapes = (16384, 384), (384, 384), (1, 384), (1, 384)
    planned = kernels(large_accesses(between_products(residual_norm), *shapes))
    assert [len(kernel.tallies) for kernel in planned if kernel.tallies] == [3]
    assert not any(kernel.kept == [1] for kernel in planned)


def test_a_mask_is_drawn_once(card):
    card.has_libraries = False
    planned = large_accesses(between_products(dropped_norm), (4096, 384), (384, 384))
    assert [stage.function.name for stage in planned].count("RandomMask") == 1
    assert not any(e.op == "philox" for kernel in kernels(planned) for e in kernel.nodes)


def test_a_lookup_converts_only_its_rows(card):
    tokens = np.arange(64)
    planned = large_accesses(lambda table: F.embed(tokens, table), (5000, 64))
    assert len(planned) == 2
    assert not kernels(planned)


def test_the_pieces_of_a_concatenation_share_a_launch(card):
    card.has_libraries = False

    def rotated(x):
        a, b = x[:, :64], x[:, 64:]
        return F.concatenate(a * 0.6 - b * 0.8, b * 0.6 + a * 0.8, axis=1)

    x, w = nn.Variable((65536, 128)), nn.Variable((128, 128))
    with nn.context_scope(get_extension_context("cuda")):
        planned = stages(nn.compile(between_products(rotated)(x, w)))
    assert [stage.function.name for stage in planned] == ["MatMul", "Generated", "MatMul"]


@pytest.mark.parametrize("name", ["sigmoid", "swish", "exp", "relu6"])
def test_quick_operators_keep_their_edge_values(name, gpu):
    x = np.float32([-np.inf, -200, -80, -1, 0, 3, 80, 200, np.inf, np.nan])
    found = []
    for context in gpu.replace(type_config="bfloat16"), get_extension_context("numpy"):
        with nn.context_scope(context), nn.auto_forward():
            found.append(getattr(F, name)(nn.Variable.from_numpy_array(x)).d.astype(np.float32))
    np.testing.assert_allclose(*found, rtol=1e-2)


@pytest.mark.parametrize("classes", [2048, pytest.param(2501, marks=pytest.mark.slow)])
def test_labels_at_the_ends_of_vectors_in_long_rows(classes, cuda):
    labels = np.array([[0], [7], [8], [classes - 1], [-1], [1029]])
    assert_matches_reference(F.softmax_cross_entropy, [(len(labels), classes), labels], "half")


def test_a_quotient_of_two_large_exponentials_is_not_flushed(emulator):
    logistic = nn.elementwise(lambda x: F.exp(x) / (1 + F.exp(x)))
    x = nn.Variable.from_numpy_array(np.float32([80, 87.5, 88, 88.5]))
    with nn.context_scope(get_extension_context("cuda", type_config="bfloat16")), nn.auto_forward():
        assert logistic(x).d.tolist() == [1] * 4
