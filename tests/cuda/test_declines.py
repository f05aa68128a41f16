"""Where a library has no plan, the next class in the chain takes the call."""

from unittest import mock

import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda import device, matmul
from nnlayers.cuda.cudnn.attention import AttentionCudnn
from nnlayers.ext_utils import get_extension_context
from nnlayers.plan import pipeline
from tests.cuda.mock_libraries import NotSupported
from tests.cuda.test_libraries import HEADS, IMAGES, grouped_convolution, stages
from tests.support.compare import assert_matches_reference


def refusing(operation, error):
    def validate(graph):
        if getattr(graph, operation).called:
            raise error

    return validate


@pytest.mark.parametrize(
    "error", [NotSupported(), RuntimeError("finalize failed: CUDNN_STATUS_NOT_SUPPORTED")]
)
def test_only_the_refused_convolution_leaves_cudnn(error, card, libraries):
    libraries.validate = refusing("conv_wgrad", error)
    ran = stages(grouped_convolution, IMAGES, "half")
    assert {"ConvolutionForwardCudnn", "_WeightGradSharesCuda"} <= ran.keys()
    assert "ConvolutionWeightGradCudnn" not in ran


def test_a_failing_device_is_no_refusal(card, libraries):
    libraries.validate = refusing("conv_wgrad", RuntimeError("CUDNN_STATUS_EXECUTION_FAILED"))
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        stages(grouped_convolution, IMAGES, "half")


@pytest.mark.parametrize("operation", ["sdpa", "sdpa_backward"])
def test_own_attention_runs_if_either_part_is_refused(operation, card, libraries):
    libraries.validate = refusing(operation, NotSupported())
    ran = stages(F.scaled_dot_product_attention, HEADS, "half")
    assert "SweepCuda" in ran and not any("Flash" in name for name in ran)


def test_all_refusals_cost_one_more_plan(card, libraries):
    def network(x, *weights):
        for w in weights:
            x = F.affine(x, w)
        return x

    shapes = [(256, 256), (256, 264), (264, 272), (272, 280)]
    with mock.patch.object(pipeline, "lower", wraps=pipeline.lower) as lower:
        ran = stages(network, shapes, "bfloat16", runs=1)  # A second run may plan again, to tune.
    assert "TiledMatMulCuda" in ran and "MatMulCuda" not in ran
    assert lower.call_count == 2


def test_the_own_kernels_give_the_result(emulator, libraries, monkeypatch):
    gpu = device.open_gpu("0")
    gpu.has_libraries, gpu.capability = True, 90
    libraries.engines = [{"REDUCED_PRECISION_REDUCTION"}]
    monkeypatch.setattr(matmul, "SMALL_FLOPS", 0)
    x, w, dense = (nn.Variable(shape) for shape in [*IMAGES, (256, 3)])
    with nn.context_scope(get_extension_context("cudnn", fallback=False)):
        y = F.affine(grouped_convolution(x, w), dense)
    x.d, w.d, dense.d = 1, 2, 3
    nn.compile(y)()
    assert (y.d == 8 * 9 * 2 * 256 * 3).all()
    assert libraries.cudnn.pygraph.called and libraries.cublas.matmul_algo_get_heuristic.called


def test_a_real_refusal_on_a_gpu(cudnn, monkeypatch):
    """cuDNN has no attention for heads of 12 values."""
    monkeypatch.setattr(AttentionCudnn, "accepts", lambda *_: True)
    shapes = [(1, 2, 64, 12)] * 3
    assert not any(
        "Flash" in name for name in stages(F.scaled_dot_product_attention, shapes, "half")
    )
    assert_matches_reference(F.scaled_dot_product_attention, shapes, "half")
