"""Attention through cuDNN: what it is asked for, on any machine, and its results on a GPU."""

from unittest import mock

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda.attention import AttentionCuda
from nnlayers.ext_utils import get_extension_context
from tests.attention.test_fusion import WINDOWED
from tests.support import plans
from tests.support.compare import assert_matches_reference

STEPS = 128
HEADS, GROUPED = [(2, 4, STEPS, 72)] * 3, [(2, 4, STEPS, 72), *[(2, 2, STEPS, 72)] * 2]
#: The second sample is padded on the left, so under a causal mask its first queries see no key.
VISIBLE = np.stack([np.arange(STEPS) < 100, np.arange(STEPS) >= 20]).reshape(2, 1, 1, STEPS)


def attention(*mask, **options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, *mask, **options)


def bounds(left, right):
    return {"diagonal_band_left_bound": left, "diagonal_band_right_bound": right}


CAUSAL, PLAIN = ({"use_causal_mask": flag} for flag in (True, False))
#: The program, its shapes and cuDNN's options.
CASES = {
    "grouped": (attention(causal=True), GROUPED, CAUSAL),
    "one key head": (attention(), [HEADS[0], *[(2, 1, STEPS, 72)] * 2], PLAIN),
    "causal window": (attention(causal=True, window=3), GROUPED, bounds(3, 0)),
    "window": (attention(window=3), HEADS, bounds(3, 2)),
    "many keys": (attention(), [(1, 2, 640, 16)] * 3, PLAIN),
    "nest": (nn.loop_nest(WINDOWED.replace(" - 0.1 * (t - s)", "")), HEADS, bounds(6, 0)),
}


def planned(build, shapes):
    with nn.context_scope(get_extension_context("cudnn", type_config="bfloat16")):
        y = build(*(nn.Variable(shape, need_grad=True) for shape in shapes))
        return plans.stages(nn.compile(F.sum(y), backward=True))


def assert_is_fused(stages):
    names = plans.function_names(stages)
    assert "Flash" in names and "_FlashGradient" in names and "MatMul" not in names


@pytest.mark.parametrize("name", CASES)
def test_what_cudnn_is_asked(name, card, libraries):
    build, shapes, options = CASES[name]
    stages = planned(build, shapes)
    assert_is_fused(stages)
    forward, backward = (s.function._operation._graph for s in stages if "Flash" in s.function.name)
    for call in (forward.sdpa.call_args, backward.sdpa_backward.call_args):
        assert [tuple(x.get_dim()) for x in call.args[:3]] == shapes
        assert {k: v for k, v in call.kwargs.items() if "mask" in k or "band" in k} == options


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (attention(VISIBLE), HEADS),
        (attention(dropout=0.1), HEADS),
        (attention(), [(1, 2, 192, 64)] * 3),
        (attention(window=3), [(2, 4, 2 * STEPS, 72), *HEADS[1:]]),
    ],
    ids=["padding", "dropout", "few keys", "queries past the window"],
)
def test_the_rest_runs_on_own_kernels(build, shapes, card, libraries):
    names = plans.function_names(planned(build, shapes))
    assert "AttentionGradient" in names and not any("Flash" in name for name in names)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_lengths_on_own_kernels_share_their_plans(dropout, card, libraries):
    with (
        nn.context_scope(get_extension_context("cudnn", type_config="bfloat16")),
        mock.patch.object(
            AttentionCuda, "expand", autospec=True, side_effect=AttentionCuda.expand
        ) as expand,
    ):
        step = nn.compile(attention(causal=True, dropout=dropout))
        for length in range(131, 190, 6):
            step(*[np.zeros((1, 2, length, 64), np.float32)] * 3)
    assert 0 < expand.call_count <= 3


def second_order(build):
    def penalised(q, k, v):
        y = build(q, k, v)
        return y + nn.grad(F.sum(y * y), [q])[0] / 8

    return penalised


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("type_config", ["bfloat16", "half"])
def test_results(name, type_config, cudnn):
    build, shapes, _ = CASES[name]
    assert_is_fused(planned(build, shapes))
    assert_matches_reference(build, shapes, type_config)


@pytest.mark.parametrize(
    ("length", "options"), [(1024, {"causal": True, "window": 200}), (1000, {})]
)
def test_long_sequences_with_hidden_rows(length, options, cudnn):
    shapes = [(3, 4, length, 64), *[(3, 2, length, 64)] * 2]
    build = attention(np.arange(length) >= np.reshape([0, 300, length], (3, 1, 1, 1)), **options)
    assert_matches_reference(build, shapes, "bfloat16")


def test_second_order(cudnn):
    assert_matches_reference(second_order(attention(None, True, window=9)), GROUPED, "half")
