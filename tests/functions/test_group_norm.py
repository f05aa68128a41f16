"""Group normalisation of images, which takes its sums for each channel first."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.plan.kernel_call import KernelCall
from tests.plan.test_random_graphs import seeds
from tests.support.case import assert_close
from tests.support.plans import uncompiled_stages


def composed(x, beta, gamma, groups, channel_axis):
    shape = (*x.shape[:channel_axis], groups, -1, *x.shape[channel_axis + 1 :])
    split = x.reshape(shape)
    axes = tuple(axis for axis in range(1, split.ndim) if axis != channel_axis)
    mean = F.mean(split, axes, keepdims=True)
    variance = F.mean((split - mean) ** 2, axes, keepdims=True)
    y = ((split - mean) / (variance + 1e-5) ** 0.5).reshape(x.shape)
    return y * (gamma or 1) + (beta or 0), mean, variance


def built_in(x, beta, gamma, groups, channel_axis):
    return F.group_normalization(x, beta, gamma, groups, channel_axis, output_stat=True)


def results(layer, seed, extension):
    rng = np.random.default_rng(seed)

    def draw(shape):
        return nn.Variable.from_numpy_array(rng.normal(1, 2, shape), need_grad=True)

    batch, groups, width = rng.integers(1, 4, 3)
    shape = [batch, *rng.integers(4, 8, 2)]
    shape.insert(axis := int(rng.choice([1, 3])), groups * width)
    x, by_channel = draw(shape), [n if i == axis else 1 for i, n in enumerate(shape)]
    beta, gamma = (draw(by_channel) if rng.random() < 0.7 else None for _ in range(2))
    inputs = [v for v in (x, beta, gamma) if v]
    with nn.context_scope(get_extension_context(extension, type_config="double")):
        outputs = [*layer(x, beta, gamma, groups, axis)]
        grads = nn.grad(sum(F.sum(F.sin(y)) for y in outputs), inputs)
        outputs += grads + (nn.grad(F.sum(grads[0] ** 2), inputs) if seed % 2 else [])
    nn.compile(outputs)()
    return [np.array(y.d) for y in outputs]


def check(seed, extension):
    pairs = zip(results(built_in, seed, extension), results(composed, seed, "numpy"), strict=True)
    for have, want in pairs:
        assert_close(have, want, 1e-9)


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_values_and_gradients(seed, uncompiled_cpu):
    check(seed, "cpu")


@pytest.mark.parametrize("seed", seeds(0, 4))
def test_in_native_kernels(seed, backend):
    check(seed, backend.extension)


def test_a_large_mean_cancels_and_a_constant_group_gives_zeros(backend):
    steps = np.arange(48).reshape(16, 3) % 3
    values = np.float32(np.hstack([10000 + steps, np.full((16, 3), 12345.678)]))
    x = nn.Variable.from_numpy_array(values[None])
    y = F.group_normalization(x, None, None, 2, channel_axis=2)
    nn.compile(y)()
    np.testing.assert_allclose(y.d[0, :, :3], (steps - 1) * 1.2247, atol=1e-4)
    assert not y.d[0, :, 3:].any()


def test_large_loops_run_along_all_channels():
    x, gamma = nn.Variable((2, 8, 8, 64), need_grad=True), nn.Variable((1, 1, 1, 64), True)
    y = F.group_normalization(x, gamma, gamma, 16, channel_axis=3)
    stages = uncompiled_stages(nn.compile(F.sum(F.sin(y)), backward=True))
    kernels = [k for s in stages if isinstance(s.function, KernelCall) for k in s.function.kernels]
    assert {k.shape[-1] for k in kernels if k.size == x.size} <= {64, x.size}
