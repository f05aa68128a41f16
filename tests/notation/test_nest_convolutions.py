"""Nests that are convolutions run as the built-in one, and give what their own loops give."""

import math

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.ext_utils import get_extension_context
from nnlayers.notation import nest_convolution
from tests.plan.test_random_graphs import seeds
from tests.support.case import assert_close
from tests.support.plans import function_names, uncompiled_stages

PARTS = {"ConvolutionForward", "ConvolutionInputGrad", "ConvolutionWeightGrad"}


def random_nest(rng):
    """A nest and its inputs' shapes, with axes in any order, and any array as the output."""
    extents = {index: int(rng.integers(1, 4)) for index in "ngio"}
    axes = {"x": list("ngi"), "y": list("ngo"), "w": list("goi")}
    axes = {name: [(index, extents[index]) for index in axes[name]] for name in axes}
    output = "yyxw"[rng.integers(4)]
    for position, tap in ("rp", "cq", "dt")[: rng.integers(1, 4)]:
        extents |= {position: int(rng.integers(2, 5)), tap: int(rng.integers(1, 4))}
        stride, dilation = rng.integers(1, 4), rng.choice([1, 1, 2, -1])
        offset = rng.integers(-2, 1 if output == "x" else 3)
        subscript = f"{stride} * {position} + {dilation} * {tap} + {offset}"
        if output == "x":
            subscript = f"{stride} * {position} + {abs(dilation)} * {tap}"
        axes["x"].append((subscript, int(rng.integers(2, 9))))
        axes["y"].append((position, extents[position]))
        axes["w"].append((tap, extents[tap]))
    axes = {name: [own[i] for i in rng.permutation(len(own))] for name, own in axes.items()}
    text = {name: f"{name}[{', '.join(at for at, _ in own)}]" for name, own in axes.items()}
    a, b = (name for name in rng.permutation(list("xyw")) if name != output)
    layer = nn.loop_nest(f"{text[output]} += {text[a]} * {text[b]}", padding=0, bounds=extents)
    return layer, {str(name): [size for _, size in axes[name]] for name in (a, b)}


def results(seed, extension):
    rng = np.random.default_rng(seed)
    layer, shapes = random_nest(rng)
    inputs = [nn.Variable.from_numpy_array(rng.normal(size=s), True) for s in shapes.values()]
    with nn.context_scope(get_extension_context(extension, type_config="double")):
        y = layer(*inputs)
        grads = nn.grad(F.sum(F.sin(y)), inputs)
        outputs = [y, *grads, *nn.grad(sum(F.sum(g * g) for g in grads), inputs)]
    step = nn.compile(outputs)
    step()
    return [np.array(y.d) for y in outputs], set(function_names(uncompiled_stages(step)))


def check(seed, extension, monkeypatch):
    monkeypatch.setattr(nest_convolution, "_FEWEST_CHANNELS", math.inf)
    expected, functions = results(seed, "numpy")
    assert not functions & PARTS
    monkeypatch.setattr(nest_convolution, "_FEWEST_CHANNELS", 0)
    actual, _ = results(seed, extension)
    for have, want in zip(actual, expected, strict=True):
        assert_close(have, want, 1e-9)


@pytest.mark.parametrize("seed", seeds(5, 100))
def test_results_are_those_of_the_loops(seed, monkeypatch, uncompiled_cpu):
    check(seed, "cpu", monkeypatch)


@pytest.mark.parametrize("seed", seeds(0, 12))
def test_results_in_native_kernels(seed, monkeypatch, backend):
    check(seed, backend.extension, monkeypatch)


def functions_of(text, *shapes, **options):
    inputs = [nn.Variable(shape, need_grad=True) for shape in shapes]
    loss = F.sum(F.sin(nn.loop_nest(text, **options)(*inputs)))
    return set(function_names(uncompiled_stages(nn.compile(loss, backward=True))))


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("y[n, o, r, c] += x[n, i, r + p, c + q] * w[o, i, p, q]", [(2, 8, 6, 6), (8, 8, 3, 3)]),
        ("y[n, t, o] += w[p, i, o] * x[n, 2 * t + 3 * p, i]", [(3, 2, 16), (2, 20, 2)]),
        ("y[n, o, 2 * r + p] += x[n, i, r] * w[i, o, p]", [(2, 8, 6), (8, 8, 4)]),
    ],
)
def test_a_convolution_runs_as_the_built_in_one(text, shapes):
    assert functions_of(text, *shapes) >= PARTS


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("y[n, o, r] += x[n, i, r + p] - w[o, i, p]", {}),
        ("y[n, o, r] max= x[n, i, r + p] * w[o, i, p]", {}),
        ("y[n, o, r] += x[n, i, r + p + i] * w[o, i, p]", {}),
        ("y[n, o, r] += x[n, i, r + p] * w[o, i, p]", {"padding": 1, "bounds": {"r": 20}}),
    ],
)
def test_other_nests_keep_their_loops(text, options):
    assert not functions_of(text, (2, 8, 20), (8, 8, 3), **options) & PARTS
