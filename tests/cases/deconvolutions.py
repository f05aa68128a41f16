import functools

import nnlayers.functions as F
from tests.support.case import Case
from tests.support.windows import convolve, deconvolve


def case(name, *inputs, **options):
    reference = functools.partial(deconvolve, **options)
    return Case(F.deconvolution, reference, inputs, options, name=f"deconvolution-{name}")


CASES = [
    case("2d", (2, 3, 4, 5), (3, 5, 4, 3), (5,), pad=(1, 0), stride=(2, 3), output_padding=(1, 2)),
    case("1d", (2, 2, 4, 7), (4, 3, 3), base_axis=2, dilation=(2,), group=2),
    case("3d", (1, 2, 3, 2, 4), (4, 2, 2, 3, 3), (3,), stride=(2, 1, 1), channel_last=True),
    Case(
        F.depthwise_convolution,
        lambda x, w, b: convolve(x, w[:, None], b, group=5, pad=(1, 1)),
        [(2, 5, 6, 7), (5, 3, 3), (5,)],
        {"pad": (1, 1)},
    ),
    Case(
        F.depthwise_convolution,
        lambda x, w: convolve(x, w[:, None], group=3, stride=(2,), dilation=(2,)),
        [(2, 3, 11), (6, 3)],
        {"stride": (2,), "dilation": (2,), "multiplier": 2, "base_axis": -2},
    ),
    Case(
        F.depthwise_deconvolution,
        lambda x, w, b: deconvolve(x, w[:, None], b, group=3, pad=(1, 0), stride=(2, 1)),
        [(2, 6, 4, 5), (6, 3, 2), (3,)],
        {"pad": (1, 0), "stride": (2, 1), "divisor": 2},
    ),
]
