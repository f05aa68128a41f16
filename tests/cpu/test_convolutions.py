import functools

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu.machine import thread_count
from nnlayers.ext_utils import get_extension_context
from nnlayers.runtime import plans
from tests.cpu.compare import check, draw, ran, results
from tests.support.case import assert_close

DIRECT = {
    "one channel": ((3, 1, 14, 16), (16, 1, 5, 5), {}),
    "strided": ((5, 19, 11, 10), (70, 19, 3, 2), {"stride": (2, 3), "pad": (1, 2)}),
    "grouped": ((2, 6, 9, 8), (9, 2, 2, 3), {"group": 3, "dilation": (2, 2), "pad": (0, 3)}),
    "pointwise": ((7, 70, 13, 13), (9, 70, 1, 1), {}),
    "long line": ((1, 3, 1500), (4, 3, 19), {"pad": (25,)}),
    "volume": ((2, 3, 5, 4, 6), (5, 3, 2, 3, 2), {"stride": (2, 1, 2), "pad": (1, 1, 0)}),
}


@pytest.mark.parametrize("name", DIRECT)
def test_direct(name):
    x, w, options = DIRECT[name]
    check(lambda *inputs: F.relu(F.convolution(*inputs, **options)), x, w, w[:1])


POOLED = {
    "one channel": ((20, 1, 24, 23), (5, 1, 5, 5), {}, {"kernel": (2, 2)}),
    "padded": (
        (17, 35, 9, 22),
        (7, 35, 3, 4),
        {"pad": (2, 1), "stride": (1, 2)},
        {"kernel": (3, 3), "stride": (2, 2)},
    ),
    "dilated": ((16, 3, 7, 9, 8), (4, 3, 2, 2, 3), {"dilation": (1, 2, 2)}, {"kernel": (2, 3, 1)}),
}


@pytest.mark.parametrize("name", POOLED)
def test_gradients_skip_the_zeros_of_max_pooling(name):
    x, w, options, pool = POOLED[name]

    def layer(x, w, b):
        return F.max_pooling(F.convolution(F.relu(x), w, b, **options), **pool)

    functions = check(layer, x, w, w[:1])
    assert ran(functions, "PooledWeightGradCpu")
    if x[0] >= thread_count():
        assert ran(functions, "PooledInputGradCpu") and not ran(functions, "SpreadToTapsCpu")


BETWEEN = {
    "relu": F.relu,
    "tanh": F.tanh,
    "gelu": F.gelu,
    "chain": lambda h: (
        F.leaky_relu(h * h + h) * np.linspace(1, 2, 5, dtype=np.float32)[:, None, None]
    ),
    "masks": lambda h: (
        F.where(np.arange(9) % 3 > 0, h, -h) / np.linspace(1, 2, 8, dtype=np.float32)[:, None]
    ),
}
POOLED_BATCH = max(4, thread_count())


def pooled_through(formula):
    def layer(x, w, b):
        return F.max_pooling(formula(F.convolution(x, w, b, pad=(1, 0))), (3, 2), (2, 2))

    return layer


@pytest.mark.parametrize("name", BETWEEN)
def test_they_skip_them_through_any_formula(name):
    functions = check(pooled_through(BETWEEN[name]), (POOLED_BATCH, 3, 8, 11), (5, 3, 3, 3), (5,))
    assert ran(functions, "PooledWeightGradCpu") and ran(functions, "PooledInputGradCpu")
    assert not ran(functions, "SpreadToTapsCpu")
    if name == "relu":
        assert not ran(functions, "PickTapsCpu") and not ran(functions, "SpreadToWindowsCpu")


@pytest.mark.parametrize(
    "rule", [lambda dy: dy + 1, lambda dy: dy * dy, lambda dy: F.where(dy > 0, dy, 0)]
)
def test_but_not_through_a_gradient_that_is_not_linear(rule):
    same = nn.elementwise(lambda x: x * 2)
    same.gradient(lambda dy, x: rule(dy))
    functions = check(pooled_through(same), (POOLED_BATCH, 3, 8, 11), (5, 3, 3, 3), (5,))
    assert not ran(functions, "PooledWeightGradCpu")


def test_nor_through_a_formula_in_16_bits():
    shapes = (POOLED_BATCH, 3, 8, 11), (5, 3, 3, 3), (5,)
    gradients = []
    for extension in ("cpu", "numpy"):
        context = get_extension_context(extension, type_config="bfloat16")
        whole_numbers = [np.round(array) for array in draw(*shapes)]
        gradients.append(results(pooled_through(F.relu), whole_numbers, context)[0])
    for have, want in zip(*gradients, strict=True):
        assert_close(have, want, 2e-2)


def functions_of(step):
    ((_, runner),) = step._jobs.values()
    return [stage.function for stage in runner.binding.plan.stages]


def check_special_values(layer, shapes, kernel, plant):
    """`plant` changes the inputs and y's gradient. Then inf and NaN lie as on the reference."""
    results = []
    for extension in ("cpu", "numpy"):
        with nn.context_scope(get_extension_context(extension, fallback=False)):
            inputs = [nn.Variable.from_numpy_array(a, need_grad=True) for a in draw(*shapes)]
            y = layer(*inputs)
            dy = nn.Variable.from_numpy_array(*draw(y.shape))
            plant(*(v.d for v in inputs[:2]), dy.d)
            step = nn.compile([F.sum(y * dy), y], backward=True)
            step()
        assert extension == "numpy" or ran(functions_of(step), kernel)
        results.append([y.d, *(x.g for x in inputs)])
    for have, want in zip(*results, strict=True):
        scale = np.median(np.abs(want[np.isfinite(want)])) if np.isfinite(want).any() else 0
        np.testing.assert_allclose(have, want, rtol=1e-3, atol=1e-3 * scale + 1e-5)


def planted(operand, value):
    def plant(*arrays):
        arrays[operand][1, -1, 0, 0] = arrays[operand][-1, 0, -2, -1] = value

    return plant


SPECIAL = [planted(operand, value) for operand in range(3) for value in (np.nan, np.inf)]


@pytest.mark.parametrize("formula", [F.identity, F.relu])
def test_skipped_zeros_still_meet_inf_and_nan(formula):
    shapes = (POOLED_BATCH, 3, 8, 11), (5, 3, 3, 3), (5,)
    for plant in SPECIAL:
        check_special_values(pooled_through(formula), shapes, "PooledInputGradCpu", plant)


def test_they_also_meet_a_formulas_infinite_slope():
    def plant(x, w, dy):
        x[1, :, 2:5, 3:6] = 0

    def layer(x, w):
        return pooled_through(lambda h: F.abs(h) ** 0.5)(x, w, None)

    check_special_values(
        layer, [(POOLED_BATCH, 3, 8, 11), (5, 3, 3, 3)], "PooledInputGradCpu", plant
    )


def test_pooling_windows_in_the_padding_give_no_gradient():
    def layer(x, w, b):
        return F.tanh(F.max_pooling(F.convolution(x, w, b), (2, 2), pad=(2, 0)))

    assert ran(check(layer, (2, 1, 5, 5), (2, 1, 2, 2), (2,)), "SpreadToTapsCpu")


def test_float64():
    convolve = functools.partial(F.convolution, pad=(1, 1))
    check(convolve, (2, 9, 6, 7), (11, 9, 3, 3), type_config="double", tolerance=1e-13)


@pytest.mark.parametrize("options", [{"pad": (1, 1)}, {"stride": (2, 3), "dilation": (2, 1)}])
def test_depthwise(options):
    convolve = functools.partial(F.convolution, group=21, **options)
    functions = check(convolve, (3, 21, 10, 9), (21, 1, 3, 3), (21,))
    assert all(
        ran(functions, f"Depthwise{part}") for part in ("Forward", "InputGrad", "WeightGrad")
    )


WINOGRAD = {
    "many tiles": ((9, 19, 14, 15), 21, (1, 1)),
    "few tiles": ((3, 70, 7, 6), 83, (0, 2)),
    "deep": ((5, 150, 8, 8), 16, (3, 1)),
}


@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd(name):
    x, filters, pad = WINOGRAD[name]

    def layer(x, w, b):
        return F.convolution(x, w, b, pad=pad) * 2

    functions = check(layer, x, (filters, x[1], 3, 3), (filters,), tolerance=2e-5)
    assert all(ran(functions, f"Winograd{part}") for part in ("Forward", "InputGrad", "WeightGrad"))


def overflowing_in_the_maps(x, w, dy):
    x[...], w[...], dy[...] = np.abs(x) / 8 * 3e38, np.abs(w) * 1e-30, np.abs(dy) * 1e-30
    x[:, :, ::2, ::2] = 3e38


@pytest.mark.parametrize("name", ["many tiles", "few tiles"])
def test_winograd_gives_inf_and_nan_only_where_a_direct_sum_does(name):
    x, filters, pad = WINOGRAD[name]

    def layer(x, w, b):
        return F.convolution(x, w, b, pad=pad) * 2

    for plant in [*SPECIAL, overflowing_in_the_maps]:
        check_special_values(
            layer, [x, (filters, x[1], 3, 3), (filters,)], "WinogradForward", plant
        )


def test_direct_kernels_multiply_the_padding_as_the_reference_does():
    x, w, options = DIRECT["grouped"]
    for plant in SPECIAL:
        convolve = functools.partial(F.convolution, **options)
        check_special_values(convolve, [x, w], "ConvolutionForwardCpu", plant)


@pytest.mark.parametrize("pad", [(1, 1), (3, 0)])
def test_so_does_depthwise(pad):
    convolve = functools.partial(F.convolution, group=21, pad=pad)
    for plant in SPECIAL:
        check_special_values(convolve, [(3, 21, 10, 9), (21, 1, 3, 3)], "DepthwiseForward", plant)


def test_winograd_can_be_turned_off():
    functions = check(F.convolution, (2, 16, 10, 10), (16, 16, 3, 3), winograd=False)
    assert ran(functions, "ConvolutionForwardCpu")
    assert not any("Winograd" in type(function).__name__ for function in functions)


@pytest.mark.parametrize(
    ("channels", "side", "kernel", "groups"),
    [(32, 16, 3, 1)]
    + [
        pytest.param(*row, marks=pytest.mark.slow)
        for row in [(64, 14, 3, 1), (128, 8, 3, 1), (32, 12, 3, 32), (16, 12, 5, 1)]
    ],
)
def test_a_shared_kernel_gives_the_same_bits(channels, side, kernel, groups, monkeypatch):
    """A resumed run may meet its shapes in another order."""
    nn.set_default_context(get_extension_context("cpu"))
    rng = np.random.default_rng(0)
    w = rng.standard_normal((channels, channels // groups, kernel, kernel), np.float32)
    w = nn.Variable.from_numpy_array(w, need_grad=True)
    other, x = (rng.standard_normal((n, channels, side + n - 4, side + n - 4), "f") for n in (7, 4))

    def results(*batches):
        @nn.compile
        def step(x):
            x = F.identity(x)
            y = F.convolution(x, w, pad=(kernel // 2,) * 2, group=groups)
            return y, *nn.grad(F.sum(y * y), [x, w])

        for cache in "_plans", "_families":
            monkeypatch.setattr(plans, cache, plans.Recent(64))
        return [[y.d.tolist() for y in step(batch)] for batch in batches][-1]

    assert results(other, x) == results(x)
