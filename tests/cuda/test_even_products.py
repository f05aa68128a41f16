"""Products of uneven sizes, and the loops over their padded lines."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda import even_products
from nnlayers.cuda.libraries import tuning
from nnlayers.cuda.schedules.dealing import block_threads, deal
from nnlayers.ext_utils import get_extension_context
from nnlayers.functions.linalg.products import MatMul
from nnlayers.plan import margins
from nnlayers.runtime import plans
from tests.support.compare import assert_matches_reference
from tests.support.plans import stages

BETWEEN = (
    F.gelu,
    F.softmax,
    lambda h: F.layer_normalization(h, None, None, batch_axis=(0, 1)),
    lambda h: F.tanh(h + F.mean(h, (0, 1), keepdims=True)),
    lambda h: F.concatenate(F.sin(h[..., 3:]), h[..., :3], axis=2),
    lambda h: h * F.sum(F.tanh(h), 1, keepdims=True) / h.shape[1],
)


def random_network(seed, scale):
    rng = np.random.default_rng(seed)
    length, depth, width = (int(rng.integers(9, 60 * scale)) for _ in range(3))
    classes = int(rng.choice([depth, rng.integers(2, 300 * scale**2)]))
    labels, between = rng.integers(-1, classes, (3, length)), BETWEEN[seed % len(BETWEEN)]

    def network(x, first, bias, second, labels):
        h = between(F.affine(x, first, bias, base_axis=2) / depth**0.5)
        return F.softmax_cross_entropy(h @ second.T / width**0.5, labels)

    return network, [(3, length, depth), (depth, width), (width,), (classes, width), labels]


def check(seed, scale, monkeypatch):
    """Every product is padded, however small it is."""
    nn.set_default_context(get_extension_context("cuda", fallback=False))
    monkeypatch.setattr(even_products, "FEWEST_FLOPS", 0)
    monkeypatch.setattr(even_products, "_FEWEST_USES", 0)
    monkeypatch.setattr(margins, "_FEWEST_BYTES", seed % 2 << 30)
    monkeypatch.setattr(tuning, "may_tune", lambda context: False)
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    type_config = ("bfloat16", "tf32", "half", "tf32", "bfloat16")[seed % 5]
    assert_matches_reference(*random_network(seed, scale), type_config)


@pytest.mark.parametrize(
    "seed", [pytest.param(i, marks=[pytest.mark.slow] * (i != 2)) for i in range(30)]
)
def test_on_the_emulator(seed, emulator, monkeypatch):
    check(seed, 3, monkeypatch)


@pytest.mark.parametrize("seed", range(18))
def test_on_a_gpu(seed, gpu, monkeypatch):
    check(seed, 9, monkeypatch)


def planned(rows, type_config="bfloat16"):
    x, w = (nn.Variable(shape, need_grad=True) for shape in [(rows, 256), (256, 5003)])
    labels = nn.Variable.from_numpy_array(np.zeros(rows, int))
    with nn.context_scope(get_extension_context("cuda", type_config=type_config)):
        loss = F.mean(F.softmax_cross_entropy(F.affine(x, w), labels))
        return stages(nn.compile(loss, backward=True))


def product_sizes(planned):
    products = (s for s in planned if isinstance(s.function, MatMul) or "Tensor" in s.function.name)
    return {n for stage in products for ref in stage.inputs for n in ref.shape}


def test_an_odd_vocabulary_is_padded_without_a_copy_of_the_logits(card):
    card.has_libraries = False
    step = planned(2048)
    assert product_sizes(step) == {2048, 256, 5056}
    assert sum(ref.size >= 2048 * 5003 for stage in step for ref in stage.outputs) == 2
    loops = [k for stage in step for k in getattr(stage.function, "kernels", ())]
    over_logits = [k for k in loops if k.size == 2048 * 5003]
    assert {deal(k, block_threads([k]), card.processors).lanes for k in over_logits} == {8}


@pytest.mark.parametrize(("rows", "type_config"), [(120, "bfloat16"), (2048, "float")])
def test_nothing_is_padded_where_that_would_not_pay(rows, type_config, card):
    card.has_libraries = False
    assert 5003 in product_sizes(planned(rows, type_config))
