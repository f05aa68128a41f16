"""What the cudnn extension does to a graph before cuDNN sees it, checked on the reference."""

import numpy as np
import pytest

import nnlayers as nn
from nnlayers.cuda import channels
from nnlayers.cuda.capture import slack, staggered
from nnlayers.cuda.cudnn import strides
from nnlayers.functions.convolutions.convolution import ConvolutionInputGrad
from nnlayers.functions.convolutions.windows import Windows
from nnlayers.graph.extension import Task
from nnlayers.graph.variable import Variable
from tests.support.case import assert_close
from tests.support.plans import stages


@pytest.mark.parametrize(("output", "stride"), [((3, 4), (2, 2)), ((2, 3), (1, 3)), ((5,), (2,))])
def test_zeros_from_a_formula_give_the_same_gradient(output, stride):
    ones = (1,) * len(output)
    size = tuple(m * step for m, step in zip(output, stride, strict=True))
    windows = Windows(size, output, ones, stride, (0,) * len(output), ones)
    rng = np.random.default_rng(0)
    dy, w = (
        Variable.from_numpy_array(rng.normal(size=s)) for s in [(2, 4, *output), (4, 3, *ones)]
    )
    spread, plain = strides.spread_gradient(dy, w, windows), ConvolutionInputGrad(windows, 1)(dy, w)
    nn.forward_all([spread, plain])
    assert_close(spread.d, plain.d)


def test_folding_gives_each_pixel_its_window(emulator):
    nn.set_default_context(nn.ext_utils.get_extension_context("cuda", fallback=False))
    x = np.random.default_rng(0).standard_normal((2, 3, 5, 7), np.float32)
    windows = Windows((5, 7), (5, 7), (3, 3), (1, 1), (1, 1), (1, 1))
    folded = channels._Fold(windows, 28)(Variable.from_numpy_array(x))
    folded.forward()
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    taps = [padded[:, :, p : p + 5, q : q + 7] for p, q in np.ndindex(3, 3)]
    np.testing.assert_array_equal(folded.d, np.concatenate([*taps, 0 * x[:, :1]], axis=1))


@pytest.mark.parametrize(("rows", "is_large"), [(256, False), (16384, True)])
def test_only_large_products_take_turns(rows, is_large, card):
    card.has_libraries = False
    with nn.context_scope(nn.ext_utils.get_extension_context("cuda")):
        (product,) = stages(nn.compile(nn.Variable((rows, 1024)) @ nn.Variable((1024, 1024))))
    assert product.is_compute_bound == is_large


def test_a_side_branch_waits_for_its_neighbour_on_the_longest_chain():
    order = [(), (0,), (0,), (1,), (3,), (2, 4)]
    tasks = [Task(None, after, i in (1, 2)) for i, after in enumerate(order)]
    assert slack(tasks) == [0, 0, 2, 0, 0, 0]
    assert [task.after for task in staggered(tasks)] == [(), (0,), (0, 1), (1,), (3,), (2, 4)]
    light = [task._replace(compute_bound=False) for task in tasks]
    assert staggered(light) == light
