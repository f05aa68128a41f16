import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from tests.cuda.kernel_cases import GRAPHS, convolution
from tests.support.compare import assert_matches_reference
from tests.support.plans import function_names, stages

#: Each of these has a quicker neighbour that runs the same kernels.
SLOW_TO_EMULATE = (
    *("middle axis", "odd columns", "interleaved axes", "channels-last pooling"),
    *("wide convolution", "grouped convolution", "aligned affine"),
)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW_TO_EMULATE)) for x in GRAPHS]
)
def test_on_the_emulator(name, emulator):
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    # Alternating keeps the run short; a GPU takes every type.
    type_config = ("float", "bfloat16")[list(GRAPHS).index(name) % 2]
    assert_matches_reference(*GRAPHS[name](1), type_config)


@pytest.mark.parametrize("type_config", ["float", "tf32", "half", "bfloat16", "double"])
@pytest.mark.parametrize("scale", [1, 64])
@pytest.mark.parametrize("name", GRAPHS)
def test_on_a_gpu(name, scale, type_config, gpu):
    assert_matches_reference(*GRAPHS[name](scale), type_config)


@pytest.mark.parametrize("type_config", ["float", "tf32", "half", "bfloat16"])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(16, 64, 16, 16), (64, 64, 3, 3), (64,)], {"pad": (1, 1)}),
        ([(70, 64, 32, 30), (48, 64, 3, 3), (48,)], {"pad": (1, 1)}),
        ([(64, 64, 32, 32), (160, 64, 1, 1), (160,)], {"stride": (2, 2)}),
        ([(20, 51, 33, 31), (60, 51, 3, 3), (60,)], {"pad": (1, 0), "stride": (2, 2)}),
        ([(80, 3, 32, 32), (64, 3, 3, 3), (64,)], {"pad": (1, 1)}),
        ([(16, 3, 65, 64), (60, 3, 7, 7), (60,)], {"pad": (3, 3), "stride": (2, 2)}),
        ([(4, 32, 12, 12), (32, 1, 3, 3), (32,)], {"group": 32}),
        ([(8, 64, 1000), (64, 64, 5), (64,)], {"dilation": (2,)}),
        ([(4, 32, 12, 12, 12), (32, 32, 3, 3, 3), (32,)], {"pad": (1, 1, 1)}),
    ],
)
def test_cudnn_convolution(shapes, options, type_config, cudnn):
    leaves = [nn.Variable(shape) for shape in shapes]
    planned = stages(nn.compile(convolution(**options)(*leaves)))
    assert any(s.extension == "cudnn" and "Convolution" in s.function.name for s in planned)
    assert_matches_reference(convolution(**options), shapes, type_config)


@pytest.mark.parametrize("type_config", ["float", "tf32", "bfloat16"])
def test_a_tuned_convolution_keeps_nan_within_its_windows(type_config, cudnn):
    x, w = nn.Variable((32, 64, 32, 32)), nn.Variable((64, 64, 3, 3))
    x.d, w.d = 1, 1
    x.d[5, 7, 10, 20] = np.nan
    with nn.context_scope(cudnn.replace(type_config=type_config)):
        y = F.convolution(x, w, pad=(1, 1))
    step, expected = nn.compile(y), np.zeros(y.shape, bool)
    expected[5, :, 9:12, 19:22] = True
    for _ in range(3):
        step()
        assert np.array_equal(np.isnan(y.d), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_attention_reads_packed_heads(causal, cudnn):
    def attend(packed):
        q, k, v = (F.transpose(part, (0, 2, 1, 3)) for part in F.split(packed, axis=2))
        return F.scaled_dot_product_attention(q, k, v, causal=causal)

    with nn.context_scope(cudnn.replace(type_config="bfloat16")):
        planned = stages(nn.compile(attend(nn.Variable((2, 128, 3, 3, 128)))))
    assert any("Flash" in name for name in function_names(planned))
    assert_matches_reference(attend, [(2, 128, 3, 3, 128)], "bfloat16")


def test_more_than_2_to_the_31_elements(gpu):
    count = 2**31 + 1
    x = nn.Variable((count,))
    x.data.data = np.ones(count, np.uint8)
    x.d[-1] = 7
    with nn.context_scope(gpu.replace(type_config="bfloat16")):
        y = (x * 3).apply(persistent=True)
        last, peak = y[-2:], F.max(y)
    nn.compile([last, peak])()
    assert last.d.tolist() == [3, 21]
    assert peak.d == 21


def test_more_than_65535_rows_and_images(gpu):
    assert_matches_reference(F.softmax, [(70000, 3)])
    assert_matches_reference(convolution(), [(70000, 1, 2, 2), (2, 1, 2, 2), (2,)])
    assert_matches_reference(F.batch_matmul, [(70000, 2, 3), (70000, 3, 2)])
