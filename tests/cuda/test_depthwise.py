"""Depthwise convolution at random sizes, strides and layouts, against the reference."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda import compiler
from nnlayers.ext_utils import get_extension_context
from tests.support.compare import assert_matches_reference, results
from tests.support.plans import stages


def random_layer(seed, scale):
    """A layer and its inputs' shapes."""
    rng = np.random.default_rng(seed)
    axes = int(rng.choice([1, 2, 2, 2, 3]))

    def each_axis(*choices):
        return tuple(map(int, rng.choice(choices, axes)))

    kernel = each_axis(*[(1, 2, 4, 31, 45), (1, 2, 3, 3, 5, 7, 13), (1, 2, 3)][axes - 1])
    stride, dilation = each_axis(1, 1, 1, 2, 2, 3, 5), each_axis(1, 1, 1, 2, 3)
    pad = tuple(int(rng.integers(k + 1)) for k in kernel)
    reaches = (d * (k - 1) + 1 - 2 * p for k, d, p in zip(kernel, dilation, pad, strict=True))
    sizes = [max(n, 1) + int(rng.integers((90, 20, 6)[axes - 1])) for n in reaches]
    channels, multiplier = int(rng.choice([2, 3, 8, 20, 34])), int(rng.choice([1, 1, 1, 2, 3]))
    batch, last, maps = int(rng.integers(1, 3 * scale)), rng.random() < 0.6, channels * multiplier
    if last:
        shapes = [(batch, *sizes, channels), (maps, *kernel, 1), (maps,)]
    else:
        shapes = [(batch, channels, *sizes[:-1], sizes[-1] + 32), (maps, 1, *kernel), (maps,)]

    def layer(x, w, b):
        return F.convolution(x, w, b, 1, pad, stride, dilation, channels, channel_last=last)

    return layer, shapes


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 0)) for seed in range(40)]
)
def test_on_the_emulator(seed, emulator):
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    assert_matches_reference(*random_layer(seed, 1), ("float", "bfloat16")[seed % 2])


@pytest.mark.parametrize("seed", range(60))
def test_on_a_gpu(seed, gpu):
    type_config = ("float", "bfloat16", "half", "float", "double")[seed % 5]
    assert_matches_reference(*random_layer(seed, 8), type_config)


def test_a_pixel_outside_every_window_does_not_reach_the_weights(emulator):
    x, w = np.ones((1, 36, 36, 8), np.float32), np.ones((8, 3, 3, 1), np.float32)
    x[:, -1], x[:, :, -1] = np.inf, np.nan
    w = nn.Variable.from_numpy_array(w, need_grad=True)
    with nn.context_scope(get_extension_context("cuda")):
        y = F.convolution(x, w, stride=(2, 2), group=8, channel_last=True)
        (gradient,) = nn.grad(F.sum(y), [w])
        gradient.forward()
    assert (gradient.d == 17 * 17).all()


@pytest.mark.slow
def test_a_long_filter_leaves_shared_memory_for_the_sizes(card):
    pytest.importorskip("cuda.bindings.nvrtc")
    w = nn.Variable((8, 24, 1), need_grad=True)
    with nn.context_scope(get_extension_context("cuda", type_config="double")):
        step = nn.compile(lambda x: F.convolution(x, w, group=8, channel_last=True), backward=True)
        for length in (90, 101):
            step(np.zeros((2, length, 8)))
    (source,) = (s for s in card.sources if "#define PART 2" in s and "#define SIZES 0" not in s)
    assert compiler.compile_to_cubin(source, "sm_75").startswith(b"\x7fELF")


def lengths_of(step, *lengths):
    for length in lengths:
        x = np.random.default_rng(length).standard_normal((2, length, 8), np.float32)
        yield step(x).d, step.weight.g.copy()


def causal_step():
    w = nn.Variable.from_numpy_array(np.float32(np.arange(32).reshape(8, 4, 1)), need_grad=True)

    def loss(x):
        y = F.convolution(x * w[:, 0, 0], w, pad=(3,), stride=(2,), group=8, channel_last=True)
        return F.mean(F.sin(y / 100))

    step = nn.compile(loss, backward=True)
    step.weight = w
    return step


@pytest.mark.slow
def test_other_lengths(backend):
    lengths = 50, 61, 44, 90, 57, 7
    found = list(lengths_of(causal_step(), *lengths))
    with nn.context_scope(get_extension_context("numpy")):
        for have, want in zip(found, lengths_of(causal_step(), *lengths), strict=True):
            np.testing.assert_allclose(have[0], want[0], 1e-3, 1e-6)
            np.testing.assert_allclose(have[1], want[1], 1e-3, 1e-5)


def test_other_lengths_share_the_kernels(card):
    with nn.context_scope(get_extension_context("cuda")):
        counts = [
            sum("depthwise(" in source for source in card.sources)
            for _ in lengths_of(causal_step(), 50, 61, 44, 90, 57)
        ]
    assert counts[0] == 3
    assert counts[2] == counts[-1]


def test_the_bits_repeat(gpu):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s, np.float32) for s in [(32, 48, 28, 28), (48, 1, 7, 7)]]
    first, second = (
        results(lambda x, w: F.convolution(x, w, pad=(3, 3), group=48), arrays) for _ in range(2)
    )
    assert all(map(np.array_equal, first, second))


def test_cudnn_leaves_it_to_the_own_kernels(card, libraries):
    x, w = (nn.Variable(shape, need_grad=True) for shape in [(8, 32, 14, 14), (32, 1, 3, 3)])
    with nn.context_scope(get_extension_context("cudnn", type_config="bfloat16")):
        stages(nn.compile(F.sum(F.convolution(x, w, group=32) ** 2), backward=True))
    assert sum("depthwise(" in source for source in card.sources) == 3
    libraries.cudnn.pygraph.assert_not_called()
