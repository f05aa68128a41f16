import functools

import pytest

import nnlayers.functions as F
from nnlayers.cpu.machine import thread_count
from tests.cpu.compare import check, ran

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


def test_winograd_can_be_turned_off():
    functions = check(F.convolution, (2, 16, 10, 10), (16, 16, 3, 3), winograd=False)
    assert ran(functions, "ConvolutionForwardCpu")
    assert not any("Winograd" in type(function).__name__ for function in functions)
