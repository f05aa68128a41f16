"""Gathers fuse with the formulas on them and with the sums that those end in."""

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from tests.support.case import assert_close
from tests.support.plans import function_names, uncompiled_stages

RNG = np.random.default_rng(0)
TO, SOURCE, BAGS = RNG.integers(0, 9, 70), RNG.integers(0, 9, 70), RNG.integers(0, 9, (6, 5))
ROWS = {"y": ("x.shape[0]", "x.shape[1]")}
SPREAD = nn.loop_nest("y[to[e], f] += x[source[e], f] * w[e]", shapes=ROWS)
HEADS = nn.loop_nest(
    "y[to[e], h, f] += tanh(x[source[e], h, f] - x[to[e], h, f]) * w[e, h]",
    shapes={"y": (9, "x.shape[1]", "x.shape[2]")},
)
SPLINE = nn.loop_nest("y[n, o] += w[n, i, k] * x[i, at[n, i] + k, o]")
#: Each takes a table of 9 rows and one more array, of the shape that follows.
LAYERS = {
    "messages": (lambda x, w: SPREAD(TO, x, SOURCE, w), (70,)),
    "heads": (lambda x, w: HEADS(TO, x.reshape(9, 2, -1), SOURCE, w), (70, 2)),
    "spline": (lambda x, w: SPLINE(w, x.reshape(3, 3, -1), BAGS[:, :3] % 2), (6, 3, 2)),
    "bag": (lambda x, w: F.sum(F.embed(BAGS, x) * w, axis=1), (6, 5, 1)),
    "scores": (lambda x, w: F.sum(F.embed(TO, x) * F.embed(SOURCE, x) * 0.3, axis=1) * w, (70,)),
    "window": (lambda x, w: F.sum(F.embed(BAGS, x)[1:, ::-1, 1:] * w, axis=(1, 2)), (5, 1, 1)),
    "transposed": (lambda x, w: F.sum(F.embed(BAGS, x).transpose(2, 1, 0) * w, axis=1), (6,)),
}


def step_of(name, width):
    (layer, shape), rng = LAYERS[name], np.random.default_rng(1)
    x, w = (np.float32(rng.uniform(-1, 1, s)) for s in ((9, width), shape))
    inputs = [nn.Variable.from_numpy_array(a, need_grad=True) for a in (x, w)]
    y = layer(*inputs)
    seed = nn.Variable.from_numpy_array(np.float32(rng.uniform(-1, 1, y.shape)))
    results = [y, *nn.grad(y, inputs, grad_outputs=seed)]
    return nn.compile(results), results


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("width", "type_config", "tolerance"),
    [(8, "float", 1e-5), (6, "double", 1e-12), (300, "float", 1e-5), (32, "bfloat16", 3e-2)],
)
def test_values_and_gradients_match_the_reference(name, width, type_config, tolerance, cuda):
    found = []
    for context in (cuda, get_extension_context("numpy")):
        with nn.context_scope(context.replace(type_config=type_config)):
            step, results = step_of(name, width)
            step()
        found.append([y.d for y in results])
    for have, want in zip(*found, strict=True):
        assert_close(have, want, tolerance)


@pytest.mark.parametrize("name", ["messages", "spline", "bag", "scores"])
def test_no_gathered_row_is_stored(name, emulator):
    nn.set_default_context(get_extension_context("cuda"))
    names = function_names(uncompiled_stages(step_of(name, 32)[0]))
    assert "SumRows" in names and "TakeRows" not in names


def test_deterministic_mode_keeps_its_ordered_additions(emulator):
    nn.set_default_context(get_extension_context("cuda", deterministic=True))
    assert function_names(uncompiled_stages(step_of("messages", 32)[0])).count("AddRows") == 2


def test_graphs_of_several_sizes_share_their_kernels(cuda, monkeypatch):
    step, sources, counts = nn.compile(SPREAD), set(), []
    load = cuda.memory.load
    monkeypatch.setattr(cuda.memory, "load", lambda s, *a: (sources.add(s), load(s, *a))[1])
    for edges in (31, 37, 43, 47):
        x, w, expected = (
            RNG.random((9, 8), np.float32),
            RNG.random(edges, np.float32),
            np.zeros((9, 8)),
        )
        np.add.at(expected, TO[:edges], x[SOURCE[:edges]] * w[:, None])
        assert_close(step(TO[:edges], x, SOURCE[:edges], w).d, expected, 1e-5)
        counts.append(len(sources))
    assert counts[1] == counts[-1]
