"""Which calls go to cuDNN and cuBLASLt, and which of their algorithms may take them."""

import ctypes
import importlib
from unittest import mock

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cli.commands import info
from nnlayers.cuda.libraries import tuning
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.spec import Spec
from nnlayers.plan.decline import Declined
from nnlayers.runtime import plans as runtime_plans
from nnlayers.runtime.recent import Recent
from tests.cuda.mock_libraries import NOTES, CublasError
from tests.support import plans

IMAGES = [(2, 16, 6, 6), (16, 8, 3, 3)]
HEADS = [(1, 2, 64, 72)] * 3


def grouped_convolution(x, w):
    return F.convolution(x, w, group=2)


def stages(build, shapes, type_config, runs=2, **options):
    """The Functions of a step with gradients at its last run, by the names of their classes."""
    with nn.context_scope(get_extension_context("cudnn", type_config=type_config, **options)):
        y = build(*(nn.Variable(shape, need_grad=True) for shape in shapes))
        step = nn.compile(F.sum(y), backward=True)
    *_, last = (plans.stages(step) for _ in range(runs))
    return {type(stage.function).__name__: stage.function for stage in last}


@pytest.mark.parametrize(
    ("capability", "type_config", "expected"),
    [(75, "bfloat16", "Cuda"), (75, "half", "Cudnn"), (80, "bfloat16", "Cudnn")],
)
def test_bfloat16_convolution_needs_ampere(capability, type_config, expected, card, libraries):
    card.capability = capability
    assert f"ConvolutionForward{expected}" in stages(grouped_convolution, IMAGES, type_config)


@pytest.mark.parametrize(
    ("capability", "deterministic", "fused"),
    [(75, False, False), (80, False, True), (90, False, True), (90, True, False)],
)
def test_cudnn_attention_needs_ampere_and_is_not_repeatable(
    capability, deterministic, fused, card, libraries
):
    card.capability = capability
    ran = stages(F.scaled_dot_product_attention, HEADS, "half", deterministic=deterministic)
    assert ("_FlashGradientCudnn" in ran) == fused


@pytest.mark.parametrize(
    ("type_config", "allowed"),
    [
        ("float", set()),
        ("tf32", {"TENSOR_CORE"}),
        ("half", {"TENSOR_CORE", "DOWN_CONVERT_INPUTS"}),
        ("bfloat16", {"TENSOR_CORE", "DOWN_CONVERT_INPUTS"}),
    ],
)
def test_no_engine_is_less_exact_than_the_type(type_config, allowed, card, libraries):
    for note in NOTES:
        libraries.engines = [{note}, set()]
        shapes = [(NOTES.index(note) + 1, *IMAGES[0][1:]), IMAGES[1]]
        ran = stages(grouped_convolution, shapes, type_config, deterministic=True)
        took_first = ran["ConvolutionWeightGradCudnn"]._operation.workspace_bytes == 100
        assert took_first == (note in allowed), note


def test_a_cached_choice_that_no_longer_builds_gives_way(card, libraries, monkeypatch):
    libraries.engines = [set(), {"REDUCED_PRECISION_REDUCTION"}]
    monkeypatch.setattr(tuning, "fastest", lambda *_: 1)
    ran = stages(grouped_convolution, IMAGES, "half")
    assert ran["ConvolutionForwardCudnn"]._operation.workspace_bytes == 100


def test_only_a_first_shape_that_recurs_is_timed(card, libraries, monkeypatch, tmp_path):
    monkeypatch.setenv("NNLAYERS_CACHE", str(tmp_path))
    libraries.engines = [{"REDUCED_PRECISION_REDUCTION"}, set(), set()]
    monkeypatch.setattr(tuning, "_noise", lambda gpu, spec: np.zeros(1))
    monkeypatch.setattr(tuning, "_seconds", lambda gpu, run, workspace, _: 2.0**-workspace)

    def is_timed(batch, runs):
        ran = stages(grouped_convolution, [(batch, *IMAGES[0][1:]), IMAGES[1]], "half", runs)
        return {101: False, 102: True}[ran["ConvolutionForwardCudnn"]._operation.workspace_bytes]

    assert [is_timed(2, 1), is_timed(2, 1), is_timed(3, 5)] == [False, True, False]
    for name in "_plans", "_families":  # As in another process.
        monkeypatch.setattr(runtime_plans, name, Recent(16))
    assert is_timed(2, 1)


def test_the_runtime_is_loaded_before_the_frontend_looks_for_it(card, libraries):
    stages(F.scaled_dot_product_attention, HEADS, "half")
    calls = libraries.cudnn.mock_calls
    loaded = calls.index(mock.call.pathfinder.load_nvidia_dynamic_lib("cudart"))
    assert loaded < calls.index(mock.call.create_handle())


def test_info_tries_fused_attention(card, libraries, capsys):
    libraries.validate = mock.Mock(side_effect=RuntimeError("Unable to load any libcudart.so.*"))
    info._show("cudnn", lambda: info._try_context("cudnn"))
    assert "unavailable: Unable to load any libcudart" in capsys.readouterr().out


def product():
    wrapper = importlib.import_module("nnlayers.cuda.libraries.cublas")
    context, matrix = get_extension_context("cuda", type_config="half"), Spec((8, 8), np.float16)
    return wrapper.Product(context, matrix, matrix, matrix, has_bias=False)


def test_cublas_keeps_partial_sums_in_the_compute_type(card, libraries):
    preferences = {}

    def record(preference, attribute, address, nbytes):
        preferences[attribute] = ctypes.c_int64.from_address(address).value

    libraries.cublas.matmul_preference_set_attribute.side_effect = record
    with pytest.raises(Declined):
        product()
    mask = preferences[libraries.cublas.MatmulPreferenceAttribute.REDUCTION_SCHEME_MASK]
    assert mask == libraries.cublas.ReductionScheme.COMPUTE_TYPE


@pytest.mark.parametrize(
    ("status", "expected"),
    [("NOT_SUPPORTED", Declined), ("ARCH_MISMATCH", Declined), ("INTERNAL_ERROR", CublasError)],
)
def test_cublas_declines_only_what_it_does_not_support(status, expected, card, libraries):
    error = CublasError(getattr(libraries.statuses, status))
    libraries.cublas.matmul_algo_get_heuristic.side_effect = error
    with pytest.raises(expected):
        product()


def test_info_finds_that_everything_works_on_a_gpu(cudnn):
    assert info._try_context("cuda") == "works"
    assert info._try_context("cudnn").startswith("works")


@pytest.mark.parametrize("type_config", ["float", "tf32"])
def test_float32_convolution_keeps_its_range_on_a_gpu(type_config, cudnn):
    """An engine that narrowed these values to float16 would give inf."""
    x, w = (
        nn.Variable.from_numpy_array(np.full(shape, value, np.float32), need_grad=True)
        for shape, value in [((32, 64, 18, 18), 2.0**20), ((64, 64, 3, 3), 2.0**-30)]
    )
    with nn.context_scope(cudnn.replace(type_config=type_config)):
        y = F.convolution(x, w)
        nn.compile([F.sum(y), y], backward=True)()
    np.testing.assert_allclose(y.d, 64 * 9 * 2.0**-10, rtol=1e-2)
    np.testing.assert_allclose(w.g, 32 * 16 * 16 * 2.0**20, rtol=1e-2)
