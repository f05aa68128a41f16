import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda import device
from nnlayers.cuda.tensor_cores import choice, problems
from nnlayers.ext_utils import get_extension_context
from nnlayers.runtime import plans
from tests.cuda.random_products import (
    TAILS,
    random_convolution,
    random_gated_pair,
    random_group_norm,
    random_product,
)
from tests.support.compare import assert_matches_reference, results

TYPES = ("bfloat16", "half", "tf32", "bfloat16", "half")


def check(make_case, seed, monkeypatch):
    """Every product runs on one of its tilings, however small it is. Returns their offers."""
    rng, taken = np.random.default_rng(seed), []

    def any_tiling(offer):
        taken.append(offer)
        return [offer.tilings[rng.integers(len(offer.tilings))]]

    monkeypatch.setattr(problems, "FEWEST_FLOPS", 0)
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    monkeypatch.setattr(choice, "_candidates", any_tiling)
    assert_matches_reference(*make_case(rng), TYPES[seed % len(TYPES)])
    return taken


def check_a_random_case(seed, most, monkeypatch):
    if seed % 7 == 3:
        assert any(offer.tail.stretch for offer in check(random_group_norm, seed, monkeypatch))
    elif seed % 7 == 5:
        assert any(offer.tail.windows == 2 for offer in check(random_gated_pair, seed, monkeypatch))
    else:
        kind = (random_product, random_convolution)[seed % 2]
        assert check(lambda rng: kind(rng, most), seed, monkeypatch)


@pytest.mark.parametrize(
    "seed", [pytest.param(i, marks=[pytest.mark.slow] * (i > 0)) for i in range(30)]
)
def test_on_the_emulator(seed, emulator, monkeypatch):
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    check_a_random_case(seed, 40 if seed < 2 else 100, monkeypatch)


@pytest.mark.parametrize("instruction", ["wgmma", "mma"])
@pytest.mark.parametrize(
    "seed", [pytest.param(i, marks=[pytest.mark.slow] * (i >= 20)) for i in range(100)]
)
def test_on_a_gpu(seed, instruction, gpu, monkeypatch):
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    if instruction == "mma":
        monkeypatch.setattr(device.gpu_of(gpu), "capability", 80)
    if seed % 3:  # Each block then takes many tiles in turn.
        monkeypatch.setattr(device.gpu_of(gpu), "processors", 3)
    check_a_random_case(seed, 400, monkeypatch)


@pytest.mark.parametrize("type_config", ["bfloat16", "tf32"])
def test_deterministic_mode_repeats_its_bits(type_config, gpu):
    """The statistics are merged from many blocks' parts, and the filters' gradient from shares."""

    def build(x, w):
        return F.relu(F.batch_normalization(F.convolution(x, w), None, None, None, None))

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s, np.float32) for s in [(64, 64, 30, 30), (96, 64, 3, 3)]]
    nn.set_default_context(gpu.replace(type_config=type_config, deterministic=True))
    assert "TensorCores" in nn.compile(build(*(nn.Variable(a.shape) for a in arrays))).dump()
    first, *others = ([a.copy() for a in results(build, arrays)] for _ in range(3))
    for other in others:
        assert all(map(np.array_equal, first, other))


@pytest.mark.slow
@pytest.mark.parametrize("tail", ["residual", "positions", "piece", "statistics"])
def test_a_long_sum_in_shares(tail, emulator, monkeypatch):
    def in_shares(offer):
        split = [tiling for tiling in offer.tilings if tiling.splits > 1]
        taken.extend(split)
        return [(split or offer.tilings)[0]]

    def build(a, b, other, vector):
        return TAILS[tail](a @ b * 0.03, other, vector)

    taken = []
    monkeypatch.setattr(problems, "FEWEST_FLOPS", 0)
    monkeypatch.setattr(choice, "_candidates", in_shares)
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    assert_matches_reference(build, [(24, 1100), (1100, 40), (24, 40), (40,)], "half")
    assert taken
