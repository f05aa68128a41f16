import functools

import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.cpu.compare import check, ran


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "causal"), [(70, 50, 70, 9, True), (9, 33, 5, 20, False)]
)
def test_matches_the_composition(queries, keys, depth, width, causal):
    attend = functools.partial(F.scaled_dot_product_attention, causal=causal)
    functions = check(attend, (2, 3, queries, depth), (2, 3, keys, depth), (2, 3, keys, width))
    assert ran(functions, "AttentionCpu") and ran(functions, "AttentionGradientCpu")


@pytest.mark.parametrize("type_config", ["bfloat16", pytest.param("half", marks=pytest.mark.slow)])
def test_16_bit_types_use_the_same_kernel(type_config):
    attend = functools.partial(F.scaled_dot_product_attention, causal=False)
    shapes = (2, 3, 9, 5), (2, 3, 33, 5), (2, 3, 33, 20)
    functions = check(attend, *shapes, type_config=type_config, tolerance=2e-2)
    assert ran(functions, "AttentionCpu") and ran(functions, "AttentionGradientCpu")


def test_the_gradients_of_a_packed_operand_are_written_in_place():
    def attend(x):
        q, k, v = (F.transpose(part, (0, 2, 1, 3)) for part in F.split(F.tanh(x), axis=2))
        return F.scaled_dot_product_attention(q, k, v)

    functions = check(attend, (2, 9, 3, 2, 5))
    assert any(len(getattr(function, "redirected", ())) == 3 for function in functions)


def test_packed_operands_and_second_order():
    def penalised(packed):
        q, k, v = (F.transpose(packed[:, :, i], (0, 2, 1, 3)) for i in range(3))
        y = F.scaled_dot_product_attention(q, k, v, causal=True)
        return y + F.sum(nn.grad([F.sum(y * y)], [packed])[0] ** 2)

    check(penalised, (1, 9, 3, 2, 4), type_config="double", tolerance=1e-12)
