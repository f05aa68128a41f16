import functools

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.runtime.prepare import set_up
from tests.cpu.compare import check, draw, ran
from tests.support import plans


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


@pytest.mark.slow
def test_few_heads_share_out_their_queries():
    attend = functools.partial(F.scaled_dot_product_attention, causal=True, window=200)
    functions = check(attend, (1, 2, 300, 4), (1, 1, 300, 4), (1, 1, 300, 4), (300, 300))
    assert [f._parts > 1 for f in functions if f.name == "AttentionGradient"] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("hides_by_position", [True, False])
def test_hidden_tiles_are_never_computed(hides_by_position):
    """So a NaN in another array stays unread there."""

    @nn.elementwise
    def hide(x, t, s, bias):
        return F.where(s // 64 == t // 64, x, -np.inf) + bias

    q, bias = draw((128, 4), (128, 128))
    bias[:40, 64:] = np.nan
    steps = F.arange(0, 128) if hides_by_position else nn.Variable.from_numpy_array(np.arange(128))
    with nn.context_scope(get_extension_context("cpu")):
        x = nn.Variable.from_numpy_array(q)
        y = F.softmax(hide(x @ x.T, steps[:, None], steps[None], bias)) @ x
    nn.compile(y)()
    assert np.isfinite(y.d).all()


def test_lengths_share_one_kernel():
    def sources(length):
        with nn.context_scope(get_extension_context("cpu")):
            q = nn.Variable((2, 3, length, 5), need_grad=True)
            k, v = (nn.Variable((2, 3, length + 24, n)) for n in (5, 20))
            step = nn.compile(F.sum(F.scaled_dot_product_attention(q, k, v)), backward=True)
        attending = (s for s in plans.uncompiled_stages(step) if "Attention" in s.function.name)
        return [set_up(stage).function.kernel.unit for stage in attending]

    assert len(sources(9)) == 2 and sources(9) == sources(333)
