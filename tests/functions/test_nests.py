import itertools
import tracemalloc

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.cases.nests import l1_convolution
from tests.support.case import assert_close
from tests.support.compare import assert_matches_reference
from tests.support.plans import function_names, is_generated, stages

L1 = "y[n, o, r, c] += -abs(x[n, i, r + p, c + q] - w[o, i, p, q])"
RNG = np.random.default_rng(0)
X, W, A = RNG.normal(size=9), RNG.normal(size=3), RNG.normal(size=(3, 4))


def run(layer, *arrays, **arguments):
    return layer(*map(nn.NdArray.from_numpy_array, arrays), **arguments).data


@pytest.mark.parametrize(
    ("text", "options", "arrays", "expected"),
    [
        ("y[r] += x[2 * r + p] * w[p]", {}, [X, W], np.correlate(X, W)[::2]),
        ("y[r] += x[r + 3 * p] * w[p]", {}, [X, W], W @ X.reshape(3, 3)),
        ("y[r] = x[x.shape[0] - 1 - r]", {}, [X], X[::-1]),
        ("y[r] += x[r + p] * w[2 - p]", {}, [X, W], np.convolve(X, W, "valid")),
        (
            "y[r] += x[r + p - 1] * w[p]",
            {"padding": {"x": 0}, "bounds": {"r": "x.shape[0]"}},
            [X, W],
            np.correlate(X, W, "same"),
        ),
        ("y[j] min= a[i, j]", {}, [A], A.min(0)),
        ("y = x[i]", {"bounds": {"i": (2, 5)}}, [X], X[2:5].sum()),
        ("y[i] = a[i, i]", {"bounds": {"i": 3}}, [A], A.diagonal()),
        ("y[i, j] = i * a[i, j] + j", {}, [A], np.arange(3)[:, None] * A + np.arange(4)),
        ("y[i] += a[i, j]\ny[i] += w[i]", {}, [A, W], A.sum(1) + W),
        ("m = x[i] / x.shape[0]; y[i] = x[i] - m", {}, [X], X - X.mean()),
        ("y[j] += a[i, j]", {}, [A[:0]], np.zeros(4)),
    ],
)
def test_values(text, options, arrays, expected):
    assert_close(run(nn.loop_nest(text, **options), *arrays), expected)


def test_arguments_and_operands_by_name():
    layer = nn.loop_nest("y[r] += k * x[s * r + p] * w[p]", arguments={"s": 1, "k": 1.0})
    x, w = map(nn.NdArray.from_numpy_array, (X, W))
    assert_close(layer(w=w, x=x, s=3, k=-2).data, -2 * np.correlate(X, W)[::3])


def test_a_tie_credits_the_first_term(context):
    x = nn.Variable.from_numpy_array(np.array([3.0, 3, 1, 2, 2, 2]), need_grad=True)
    y = nn.loop_nest("y[r] max= x[3 * r + p]", bounds={"p": 3})(x)
    nn.compile(F.sum(y), backward=True)()
    assert x.g.tolist() == [1, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("rest", "bounds"),
    [
        ("a[n, n] = x[n, 0] - top[n]\ny[i, n] = a[i, n] + top[n]", {}),
        ("a[m] = x[m, 0] - top[m]\ny[n] = a[n] + top[n]", {"m": (1, 3)}),
        ("a[n, k] = x[n, k] - top[n]\ny[n, j] = a[n, j] + top[n]", {"k": (1, 4)}),
    ],
)
def test_a_maximum_does_not_cancel_where_no_term_subtracts_it(rest, bounds):
    layer = nn.loop_nest(f"top[n] max= x[n, j]\n{rest}", bounds=bounds)
    assert nn.check_gradients(layer, [A]).checked


def test_an_inner_sum_may_pass_the_range_of_half(context):
    normalise = nn.loop_nest("total[n] += x[n, j] * x[n, j]\ny[n, j] = x[n, j] / sqrt(total[n])")
    loss_scale = 1024
    assert_matches_reference(lambda x: normalise(x * 64) * loss_scale, [(2, 100)], "half")


def test_a_plain_contraction_is_a_matrix_product():
    layer = nn.loop_nest("y[b, j, i] += p[i, b, k] * q[k, b, j]")
    arrays = RNG.normal(size=(3, 2, 4)), RNG.normal(size=(4, 2, 5))
    y = layer(*(nn.Variable.from_numpy_array(a, need_grad=True) for a in arrays))
    step = nn.compile([F.sum(y * y), y], backward=True)
    step()
    assert_close(y.d, np.einsum("ibk,kbj->bji", *arrays))
    assert "MatMul" in function_names(stages(step))
    assert not any(is_generated(s) and s.function.kernels[0].is_contraction for s in stages(step))


def test_numpy_temporaries_are_bounded():
    x, w = RNG.normal(size=(4, 16, 28, 28)), RNG.normal(size=(16, 16, 5, 5))
    terms = 4 * 24 * 24 * w.size
    tracemalloc.start()
    y = run(nn.loop_nest(L1), x, w)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < terms * 4 / 5
    assert_close(y[:1, :2], l1_convolution(x[:1], w[:2]))


@pytest.mark.parametrize("language", ["c", "cuda"])
def test_gradients_use_no_atomics(language):
    shapes = (128, 16, 28, 28), (16, 16, 5, 5)
    source = nn.kernel_source(nn.loop_nest(L1), *shapes, language=language, backward=True)
    assert "// forward" in source
    assert source.count("// backward") >= 2
    assert "atomic" not in source


@pytest.mark.parametrize("type_config", ["float", "bfloat16"])
def test_a_large_convolution_on_a_gpu(type_config, gpu):
    layer = nn.loop_nest(L1.replace("-abs", "tanh"))
    assert_matches_reference(layer, [(32, 16, 28, 28), (16, 16, 5, 5)], type_config)


def built_convolution():
    nest = nn.NestBuilder("correlate")
    x, w, y = nest.domains("x", "w", "y")
    r, p = nest.variables("r", "p")
    nest.bound(p, w.shape[0])
    nest.push(y[r], F.tanh(x[nest.argument("stride", 1) * r + p] * w[p]))
    return nest.returns(y)


def test_a_built_nest_is_the_written_one():
    text = "y[r] += tanh(x[stride * r + p] * w[p])"
    written = nn.loop_nest(text, arguments={"stride": 1}, name="correlate")
    assert str(built_convolution()) == str(written)
    assert_close(run(built_convolution(), X, W, stride=2), run(written, X, W, stride=2))


def test_the_printed_loops_are_python_that_does_the_same():
    two = nn.loop_nest("m[i] max= a[i, j]\ny[j] += tanh(a[i, j] - m[i])", name="correlate")
    for layer, arrays in [(built_convolution(), (X, W)), (two, (A,))]:
        names = {"full": np.full, "inf": np.inf, "tanh": np.tanh}
        exec(str(layer), names)
        assert_close(names["correlate"](*arrays), run(layer, *arrays))


@pytest.mark.parametrize(
    ("text", "options", "parts"),
    [
        ("y[i] = x[i + k]", {}, ["index k in x[i + k]", 'bounds={"k": 3}']),
        ("y[i, j] = x[i]", {}, ["index j", 'bounds={"j": 3}']),
        ("y[i] = x[i - 1] + x[i]", {}, ["x[i - 1] reads position -1", "i = 0", "padding=0"]),
        ("y[i] = x[i]", {"bounds": {"i": 10}}, ["position 9", "shape (9,)", "padding=0"]),
        ("y[i] = tnah(x[i])", {}, ["did you mean tanh?", "tnah(x[i])\n           ^^^^"]),
        ("y[i] = x[i] if x[i] > 0 else 0", {}, ["where(condition, a, b)", "^"]),
        ("y[i] = x[i * i]", {}, ["i * i of x is not affine", "^"]),
        ("y[i] = x[i, j]", {}, ["2 subscripts", "shape (9,)"]),
        ("x[i] = x[i]", {}, ["another name"]),
        ("y[i] = x[i", {}, ["never closed", "^"]),
        ("y[i] = __import__('os').getcwd()", {}, ["bare name"]),
        (
            "y[i] = x[i]",
            {"bounds": {"i": "x.shape[0] // parts"}, "arguments": {"parts": 0}},
            ["bound of i divides by zero: x.shape[0] // parts"],
        ),
        ("y[i] += x[i + p]", {"bounds": {"p": "3 // 0"}}, ["divides by zero", "3 // 0"]),
        ("y[i] = x[i]", {"bounds": {"q": 2}}, ["bounds names 'q'"]),
        ("y[i] = x[i]", {"bounds": [2]}, ["bounds must be a dict"]),
        ("y[i] = x[i]", {"functions": [abs]}, ["functions must be a dict"]),
        ("y[i] = x[i]", {"outputs": 3}, ["outputs must be a list"]),
        ("y[i] += x[i]", {"reduce": "max"}, ["write = and not +="]),
        ("y = x[i] + j", {"bounds": {"j": 2**48}}, ["2**48"]),
        pytest.param("y[i] = " + "-" * 200 + "x[i]", {}, ["150 deep"], id="deep"),
        pytest.param("y[i] = x[i]" + " " * 20_000, {}, ["20000 characters"], id="long"),
    ],
)
def test_an_error_shows_the_place_and_the_fix(text, options, parts):
    with pytest.raises(nn.FormulaError) as caught:
        run(nn.loop_nest(text, **options), X)
    assert list(itertools.filterfalse(str(caught.value).__contains__, parts)) == []
