import math

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.runtime import cache
from tests.support.case import assert_close

X = np.array([-1.5, -0.25, 0.5, 2.0])


def leaf(values):
    return nn.Variable.from_numpy_array(np.asarray(values, np.float32), need_grad=True)


def value(y):
    y.forward()
    return y.d


@nn.elementwise
def snake(x, a, *, eps=1e-9):
    return x + F.sin(a * x) ** 2 / (a + eps)


def test_several_inputs_and_outputs_broadcast(context):
    @nn.elementwise
    def mix(a, b, c):
        return a * b + c, F.where((a > 0) & ~(b >= 2), a, c), a == c

    a, b, c = X, np.array([[1.0], [3.0]]), np.array(0.5)
    inputs = [leaf(a), leaf(b), leaf(c)]
    first, second, third = mix(*inputs)
    nn.compile([F.sum(first + second), first, second, third], backward=True)()
    chosen = (a > 0) & (b < 2)
    assert_close(first.d, a * b + c)
    assert_close(second.d, np.where(chosen, a, c))
    assert_close(third.d, np.broadcast_to(a == c, (2, 4)))
    assert_close(inputs[0].g, b.sum() + chosen.sum(0))
    assert_close(inputs[2].g, 8 + (~chosen).sum())


def test_division_with_remainder_is_numpys(context):
    a = np.float32([0.9, 1, 1.7, -1, -1e-9, 0, 6, 123456792, np.inf])[:, None]
    b = np.float32([0.1, -0.1, 3, 10, 0, np.inf, -np.inf])
    results = nn.elementwise(lambda a, b: (a // b, a % b, a // 0.5, a % 0.5))(leaf(a), leaf(b))
    nn.compile(results)()
    with np.errstate(all="ignore"):
        expected = [np.where(np.isinf(a), a / b, a // b), a % b, np.floor(a * 2), a % 0.5]
    for result, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.d, np.broadcast_to(want, result.shape), rtol=1e-6)


def test_the_remainder_has_both_gradients():
    remainder = nn.elementwise(lambda a, b: (a % b) * a + a // b)
    assert nn.check_gradients(remainder, [X, np.array([[0.7], [-0.9]])], order=2).checked


def test_a_changed_number_compiles_nothing(backend, monkeypatch):
    sources = []

    def spy(*key):
        if key[0] != "recurring":  # That entry only marks a job as worth tuning.
            sources.append(key)
        return entry_path(*key)

    entry_path = cache.entry_path
    monkeypatch.setattr(cache, "entry_path", spy)
    for eps in (0.25, 3, 1.0):
        earlier = set(sources)
        y = snake(leaf(X[:3]), leaf([2.0]), eps=eps)
        assert_close(value(y), X[:3] + np.sin(2 * X[:3]) ** 2 / (2 + eps))
        assert eps == 0.25 or set(sources) == earlier
    assert sources


@pytest.mark.parametrize("language", ["c", "cuda"])
def test_the_source_has_no_number_and_no_repeated_work(language):
    @nn.elementwise
    def twice(x, *, k=1.0):
        return F.atan(x * k) + 2 / F.atan(x * k)

    def source(function):
        return nn.kernel_source(function, (1,), language=language)

    assert source(lambda x: twice(x, k=0.3)) == source(lambda x: twice(x, k=7.0))
    assert source(twice).count("atan") == source(F.atan).count("atan") > 0


def test_a_formula_calls_another_and_stays_one_node():
    @nn.elementwise
    def outer(x, *, eps=0.5):
        return F.tanh(snake(x, 2, eps=eps))

    x = leaf(X)
    y = outer(x)
    assert_close(value(y), np.tanh(X + np.sin(2 * X) ** 2 / 2.5))
    assert list(y.parent.inputs) == [x]


def test_a_stated_gradient_holds_inside_other_formulas_and_at_higher_orders():
    @nn.elementwise
    def steps(x, *, slope=1.0):
        return x // 1

    @steps.gradient
    def _(dy, x, *, slope):
        return dy * slope * x * x

    x = leaf(X)
    y = nn.elementwise(lambda x: 2 * steps(x, slope=3))(x)
    (first,) = nn.grad(y, [x])
    (second,) = nn.grad(first, [x])
    assert_close(value(y), 2 * np.floor(X))
    assert_close(value(first), 6 * X * X)
    assert_close(value(second), 12 * X)


def test_it_needs_no_source_file():
    names = {"nn": nn}
    exec(compile("@nn.elementwise\ndef typed(x): return x * x\n", "<stdin>", "single"), names)
    assert_close(value(names["typed"](leaf(X))), X * X)


def branches(x):
    if x > 0:
        return x
    return 0


@pytest.mark.parametrize(
    ("body", "place", "fix"),
    [
        (branches, "if x > 0:", "F.where(condition, a, b)"),
        (lambda x: max(x, 0), "max(x, 0)", "F.where"),
        (lambda x: math.sin(x), "math.sin(x)", "F.sin"),
        (lambda x: np.exp(x), "np.exp(x)", "F.exp"),
        (lambda x: tanh(x), "tanh(x)", "write F.tanh"),  # noqa: F821
        (lambda x: F.tanhh(x), "F.tanhh(x)", "did you mean F.tanh?"),
        (lambda x: F.softmax(x), "F.softmax(x)", "apply this one outside it"),
        (lambda x: x[0], "x[0]", "nn.loop_nest"),
    ],
)
def test_an_error_shows_the_line_and_the_fix(body, place, fix):
    with pytest.raises(nn.FormulaError) as caught:
        nn.elementwise(body)(leaf(X))
    message, _, line = str(caught.value).partition("\n")
    assert fix in message
    assert __file__ in line
    assert place in line


def test_a_formula_past_a_limit_is_refused():
    def deep(x):
        for _ in range(2001):
            x = x * 1.5
        return x

    def endless(x):
        while True:
            x = x * 1.5

    with pytest.raises(nn.FormulaError, match="2,000 operations deep"):
        nn.elementwise(deep)(leaf(X))
    with pytest.raises(nn.FormulaError, match="20,000 operations"):
        nn.elementwise(endless)(leaf(X))


def test_a_formula_and_its_gradient_follow_what_they_close_over():
    settings = {"scale": 2.0, "slope": 5.0}
    inner = nn.elementwise(lambda x: x * settings["scale"])
    layer = nn.elementwise(lambda x: inner(x) + 1)
    layer.gradient(lambda dy, x: dy * settings["slope"] * layer(x))
    nest = nn.loop_nest("y[i] = f(x[i])", functions={"f": inner})
    graphs = []
    for change in ({}, {"slope": 7.0}, {"scale": 3.0}, {}):
        settings.update(change)
        x = nn.Variable.from_numpy_array(np.float32([1]), need_grad=True)
        graphs.append((layer(x), nest(x), x))
    for y, z, _ in graphs:
        nn.compile([y, z], backward=True)()
    found = [(y.d.item(), z.d.item(), x.g.item()) for y, z, x in graphs]
    assert found == [(3, 2, 15), (3, 2, 21), (4, 3, 28), (4, 3, 28)]


def test_a_step_function_with_a_stated_gradient_gives_reals():
    step = nn.elementwise(lambda x: x > 0)
    step.gradient(lambda dy, x: dy)
    x = nn.Variable.from_numpy_array(np.float32([-1, 2]), need_grad=True)
    y = step(x)
    nn.compile(y, backward=True)()
    assert (y.d.dtype, y.d.tolist(), x.g.tolist()) == (np.float32, [0, 1], [1, 1])
