"""No kernel takes more than CUDA's 4 KB of parameters."""

import re

import numpy as np

import nnlayers as nn
from nnlayers.ext_utils import get_extension_context


def parameter_bytes(sources):
    words = [int(n) for source in sources for n in re.findall(r"WORDS = (\d+);", source)]
    return [8 * n + 8 for n in words]


def scaled_and_shifted(numbers):
    with nn.context_scope(get_extension_context("cuda")):
        inputs = [nn.Variable.from_numpy_array(np.ones(3, np.float32)) for _ in numbers]
        return [x * n + (n + 0.5) for x, n in zip(inputs, numbers, strict=True)]


def test_numbers_count_in_a_bundle(card):
    nn.compile(scaled_and_shifted(range(3, 203))).dump()
    sizes = parameter_bytes(card.sources)
    assert len(sizes) == 2 and 4000 < max(sizes) <= 4096


def test_fusion_stops_short_of_the_limit(card):
    total = nn.elementwise(lambda *xs: sum(xs))
    with nn.context_scope(get_extension_context("cuda")):
        y = sum(total(*(nn.Variable((3,)) for _ in range(30))) for _ in range(20))
    nn.compile(y).dump()
    assert 1000 < max(parameter_bytes(card.sources)) <= 4096


def test_kernels_share_equal_numbers(card):
    nn.compile(scaled_and_shifted([3] * 150)).dump()
    assert parameter_bytes(card.sources) == [8 * (150 * 3 + 2 + 1)]


def test_a_full_bundle_runs(cuda):
    results = scaled_and_shifted(range(3, 203))
    nn.compile(results)()
    assert [y.d[0] for y in results] == [2 * n + 0.5 for n in range(3, 203)]
