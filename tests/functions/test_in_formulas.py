"""The built-in elementwise functions inside a user's formula."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.graph.formula import Formula
from tests.cases import CASES
from tests.support.case import assert_close
from tests.support.evaluate import evaluate

ALSO_ELEMENTWISE = (
    F.add_n,
    F.mul_n,
    F.clip_by_value,
    F.identity,
    F.unlink,
    F.sigmoid_cross_entropy,
    F.binary_error,
    F.quantize_linear,
)
ROWS = [case for case in CASES if isinstance(case.op, Formula) or case.op in ALSO_ELEMENTWISE]


@pytest.mark.parametrize("case", ROWS, ids=str)
def test_same_as_outside(case):
    def call(*inputs):
        return case.op(*inputs, **case.kwargs)

    inside, outside = (evaluate(f, *case.arrays()) for f in (nn.elementwise(call), call))
    for have, want in zip(inside, outside, strict=True):
        assert_close(have, want)


def test_functions_that_look_at_shapes_or_types_outside():
    @nn.elementwise
    def layer(x, a):
        chosen = F.where(F.greater_scalar(x, 0) & ~F.isnan(a), F.mod2(x, a), F.prelu(x, a))
        return chosen + F.bit_shift(a, 2) + F.binary_cross_entropy(1 / a, 1)

    y, dx, _ = evaluate(layer, [-1, 5], 2)
    assert_close(y, np.array([-2, 1]) + 8 + np.log(2))
    assert_close(dx, [2, 1])


def test_a_reduction_is_refused():
    with pytest.raises(TypeError, match="sum: a formula can call only elementwise functions"):
        nn.elementwise(lambda x: F.sum(x))(nn.Variable((2,)))
