"""What the cudnn extension does to a graph before cuDNN sees it, checked on the reference."""

import numpy as np
import pytest

from nnlayers.cuda.capture import slack, staggered
from nnlayers.cuda.cudnn import pairs
from nnlayers.functions.convolutions import ConvolutionForward, ConvolutionInputGrad
from nnlayers.functions.windows import Windows
from nnlayers.graph.extension import Task
from nnlayers.graph.variable import Variable
from tests.support.case import assert_close


@pytest.mark.parametrize(
    "windows",
    [
        Windows((5, 6), (5, 6), (3, 3), (1, 1), (1, 1), (1, 1)),
        Windows((7, 8), (5, 4), (2, 5), (1, 1), (0, 0), (2, 1)),
        Windows((10,), (12,), (3,), (1,), (2,), (1,)),
    ],
)
def test_pairs_of_pixels_give_the_same_convolution(windows):
    rng = np.random.default_rng(0)
    shapes = (2, 3, *windows.input), (4, 3, *windows.kernel), (2, 4, *windows.output)
    x, w, dy = (Variable.from_numpy_array(rng.standard_normal(shape)) for shape in shapes)
    for paired, plain in [
        (pairs.convolve_pairs(x, w, windows), ConvolutionForward(windows, 1)(x, w)),
        (
            pairs.convolve_pairs(dy, pairs.flipped(w), pairs.backwards(windows)),
            ConvolutionInputGrad(windows, 1)(dy, w),
        ),
    ]:
        paired.forward()
        plain.forward()
        assert_close(paired.d, plain.d)


def test_a_side_branch_waits_for_its_neighbour_on_the_longest_chain():
    tasks = [Task(None, after, True) for after in [(), (0,), (0,), (1,), (3,), (2, 4)]]
    assert slack(tasks) == [0, 0, 2, 0, 0, 0]
    assert [task.after for task in staggered(tasks)] == [(), (0,), (0, 1), (1,), (3,), (2, 4)]
    light = [task._replace(saturates=False) for task in tasks]
    assert staggered(light) == light
