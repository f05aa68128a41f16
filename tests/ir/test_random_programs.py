"""Random recurrences and loaded subscripts against Python loops, differences and the reference."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu import recurrences as cpu
from nnlayers.cuda import recurrences as gpu
from nnlayers.cuda.schedules import line_tiles, linear_steps, steps
from nnlayers.ext_utils import get_extension_context
from tests.support.case import assert_close
from tests.support.random_nests import for_seeds
from tests.support.random_programs import random_gather, random_recurrence

each_kind = pytest.mark.parametrize("make", [random_recurrence, random_gather])


def results(layer, arrays):
    """The output and the inputs' gradients."""
    inputs = [nn.Variable.from_numpy_array(a, need_grad=True) for a in arrays]
    y = layer(*inputs)
    weights = np.random.default_rng(0).uniform(-1, 1, y.shape)
    nn.compile([F.sum(y * weights), y], backward=True)()
    return [y.d, *(x.g for x in inputs)]


@each_kind
@for_seeds(40, slow=1000)
def test_values_match_python_loops(seed, make):
    program = make(seed)
    layer, arrays = program.layer()
    nn.set_default_context(get_extension_context("numpy", type_config="double"))
    y = layer(*map(nn.NdArray.from_numpy_array, arrays))
    assert_close(y.data, program.by_loops(), 1e-12, program.text)


@each_kind
@for_seeds(4, slow=300)
def test_gradients_match_finite_differences(seed, make):
    layer, arrays = make(seed).layer()
    assert nn.check_gradients(layer, arrays, order=2, max_elements=4).checked


@each_kind
@for_seeds(4, slow=150)
def test_generated_code_matches_reference(seed, make, backend, monkeypatch):
    # Small states are then cut into tiles and rounds, as large ones are.
    for sums in (cpu.SumOverStatesCpu, gpu.SumOverStatesCuda):
        monkeypatch.setattr(sums, "ring_bytes", (1 << 12, 1 << 14)[seed % 2])
    monkeypatch.setattr(linear_steps, "_HELD_STEPS", (2, 16)[seed % 3 == 0])
    monkeypatch.setattr(steps, "_MOST_THREADS", (32, 1024)[seed % 5 == 0])
    monkeypatch.setattr(steps, "_FEWEST_TERMS", (1, 8)[seed % 4 == 0])
    lengths = {"lengths": (3, 14, 29, 71)} if make is random_recurrence else {}
    assert_matches_reference(make(seed, extents=(1, 3, 9, 19), **lengths), backend)


@for_seeds(4, slow=150)
def test_lines_in_registers_and_parallel_scans_match_reference(seed, cuda, monkeypatch):
    monkeypatch.setattr(line_tiles, "THREADS", (4, 32, 128)[seed % 3])
    monkeypatch.setattr(line_tiles, "MOST_POINTS", (16, 128, 512)[seed % 3])
    monkeypatch.setattr(linear_steps, "_HELD_STEPS", (2, 16)[seed % 4 == 0])
    monkeypatch.setattr(linear_steps, "_THREADS", (32, 512)[seed % 5 == 0])
    sizes = {"lengths": (1, 5, 32, 71), "extents": (1, 3, 8, 19, 32)}
    assert_matches_reference(random_recurrence(seed, lines=True, **sizes), cuda)


def assert_matches_reference(program, backend):
    with nn.context_scope(backend.replace(type_config="double")):
        actual = results(*program.layer())
    with nn.context_scope(get_extension_context("numpy", type_config="double")):
        expected = results(*program.layer())
    for have, want in zip(actual, expected, strict=True):
        assert_close(have, want, 1e-10, program.text)
