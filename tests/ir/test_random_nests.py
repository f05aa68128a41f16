"""Random nests against plain Python loops, finite differences and the NumPy reference."""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu.schedules import contraction as cpu_source
from nnlayers.cuda.schedules import contraction as cuda_source
from nnlayers.ext_utils import get_extension_context
from nnlayers.ir import evaluate
from tests.support.case import assert_close
from tests.support.random_nests import for_seeds, random_nest


def results(layer, arrays):
    """The output and the inputs' gradients."""
    inputs = {k: nn.Variable.from_numpy_array(a, need_grad=True) for k, a in arrays.items()}
    y = layer(**inputs)
    weights = np.random.default_rng(0).uniform(-1, 1, y.shape)
    nn.compile([F.sum(y * weights), y], backward=True)()
    return [y.d, *(x.g for x in inputs.values())]


@for_seeds(150, slow=1500)
def test_values_match_python_loops(seed, monkeypatch):
    monkeypatch.setattr(evaluate, "BLOCK_POINTS", 7 if seed % 2 else 1 << 18)
    nest = random_nest(seed)
    nn.set_default_context(get_extension_context("numpy", type_config="double"))
    y = nest.layer()(**{k: nn.NdArray.from_numpy_array(a) for k, a in nest.arrays().items()})
    assert_close(y.data, nest.by_loops(), 1e-12)


@for_seeds(12, slow=600)
def test_gradients_match_finite_differences(seed):
    nest = random_nest(seed)
    layer, arrays = nest.layer(), nest.arrays()

    def call(*inputs):
        return layer(**dict(zip(arrays, inputs, strict=True)))

    report = nn.check_gradients(call, list(arrays.values()), order=2, max_elements=8)
    assert report.checked


@for_seeds(8, slow=150)
def test_generated_code_matches_reference(seed, backend, monkeypatch):
    # Small nests are then tiled and cut as large ones are.
    monkeypatch.setattr(cpu_source, "LEAST_TERMS", 16)
    monkeypatch.setattr(cuda_source, "LEAST_TERMS", 2)
    monkeypatch.setattr(cuda_source, "THREADS_PER_PROCESSOR", (4, 256)[seed % 2])
    nest = random_nest(seed, extents=(2, 3, 4, 6, 9, 19))
    with nn.context_scope(backend.replace(type_config="double")):
        actual = results(nest.layer(), nest.arrays())
    with nn.context_scope(get_extension_context("numpy", type_config="double")):
        expected = results(nest.layer(), nest.arrays())
    for have, want in zip(actual, expected, strict=True):
        assert_close(have, want, 1e-11)
