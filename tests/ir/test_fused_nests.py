"""A layer written as a nest fuses as the same layer from `F` does."""

import pytest

import nnlayers as nn
import nnlayers.functions as F
from benchmarks.nests import LAYERS, results
from tests.support.case import assert_close


def kernel_count(step):
    step()
    ((_, runner),) = step._jobs.values()
    return sum(len(stage.function.kernels) for stage in runner.binding.plan.stages)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_nest_takes_as_many_kernels_as_the_built_in(name, backward, backend):
    *layers, vectors = LAYERS[name]
    nest, built_in = (results(layer, vectors, (12, 70), backward) for layer in layers)
    count = kernel_count(nn.compile(built_in))
    assert kernel_count(nn.compile(nest)) == count <= 1 + vectors * backward
    for a, b in zip(nest, built_in, strict=True):
        assert_close(a.d, b.d, 1e-5)


def test_nests_fuse_with_each_other_and_with_built_ins(backend):
    softmax, row_sum = LAYERS["softmax"][0], LAYERS["row_sum"][0]
    (mixed,) = results(lambda x: F.exp(row_sum(softmax(F.tanh(x)))), 0, (12, 70), False)
    assert kernel_count(nn.compile(mixed)) == 1
