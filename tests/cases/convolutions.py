import functools

import nnlayers.functions as F
from tests.support.case import Case
from tests.support.windows import convolve


def case(name, *inputs, order=2, **options):
    reference = functools.partial(convolve, **options)
    return Case(F.convolution, reference, inputs, options, order=order, name=f"convolution-{name}")


CASES = [
    case("3x3", (2, 5, 7, 9), (17, 5, 3, 3), (17,), pad=(1, 1), order=3),
    case("1x1", (3, 18, 4, 5), (7, 18, 1, 1)),
    case("1x1-strided", (2, 4, 5, 6), (3, 4, 1, 1), stride=(2, 2)),
    case("strided", (2, 3, 10, 9), (4, 3, 3, 2), (4,), pad=(2, 0), stride=(2, 3)),
    case("dilated", (1, 2, 9, 8), (3, 2, 3, 3), pad=(3, 1), stride=(1, 2), dilation=(2, 3)),
    case("grouped", (2, 6, 5, 5), (4, 3, 2, 3), (4,), pad=(0, 1), group=2),
    case("channel-last", (2, 6, 5, 4), (6, 3, 2, 2), (6,), group=2, channel_last=True),
    case("1d", (2, 3, 35), (4, 3, 5), (4,), pad=(2,), stride=(2,)),
    case("3d", (2, 2, 4, 5, 6), (3, 2, 2, 3, 2), pad=(1, 0, 1), stride=(1, 2, 2)),
    case("two-batch-axes", (2, 3, 2, 6), (3, 2, 3), (3,), base_axis=2, dilation=(2,)),
    case("no-batch-axis", (2, 4, 4), (3, 2, 4, 4), base_axis=0),
]
