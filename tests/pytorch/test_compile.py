import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.pytorch.layers import (
    assert_agree,
    correlate,
    dense,
    each_case,
    leaf,
    snake,
    torch,
    torch_snake,
)

assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def counting(function, **options):
    """`function` compiled without code generation, and the list of its graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs


@each_case
def test_opcheck(case):
    report = torch.library.opcheck(*nn.to_torch(case.layer).as_operator(*case.inputs()))
    assert set(report.values()) == {"SUCCESS"}


def test_the_operator_has_second_derivatives():
    inputs = [leaf(3, dtype=torch.float64), leaf(3, dtype=torch.float64)]
    layer = nn.to_torch(snake)
    operator, (_, description) = layer.as_operator(*inputs, gain=2.0)
    assert torch.autograd.gradgradcheck(lambda *xs: operator(xs, description)[0], inputs)


def test_inductor_compiles_a_model_whole():
    layer = nn.to_torch(snake)
    compiled = torch.compile(lambda x, a: layer(x.T.cos(), a, gain=0.5) * 2, fullgraph=True)
    for rows in (5, 6, 7):
        reference = lambda x, a: torch_snake(x.T.cos(), a, 0.5) * 2  # noqa: E731
        assert_agree(compiled, reference, leaf(4, rows), leaf(4))


@pytest.mark.parametrize(
    ("function", "most_graphs"),
    [
        (correlate, 2),
        (lambda x, w: F.concatenate(x, x, axis=1) * F.sum(w), 2),
        (lambda x, w: F.sum(x) * F.sum(w), 2),
        (lambda x, w: x[:, ::2] * F.sum(w), 5),
        (lambda x, w: x[:, :12] * F.sum(w), 5),
        (lambda x, w: F.reshape(x, (-1,)) * F.sum(w), 5),
    ],
    ids=["shorter", "twice", "scalar", "halved", "cropped", "flattened"],
)
def test_changing_shapes(function, most_graphs):
    layer = nn.to_torch(function)

    def model(x, w):
        y = layer(x, w)
        return y * y.numel()  # The compiled graph takes this from the symbolic shape.

    compiled, graphs = counting(model)
    for shape in [(2, 7), (4, 8), (5, 9), (6, 14), (7, 11)]:
        assert_agree(compiled, model, leaf(*shape), leaf(3))
    assert len(graphs) <= most_graphs


def test_sizes_far_beyond_those_that_were_tried():
    layer = nn.to_torch(lambda x: x[:5000] * 2)
    compiled, _ = counting(lambda x: layer(x).numel(), dynamic=True)
    assert [compiled(torch.ones(n)) for n in (10, 20, 6000)] == [10, 20, 5000]


def test_changing_numbers_and_several_results():
    layer = nn.to_torch(lambda x, axis, scale: F.max(x * scale, axis=axis, with_index=True))
    compiled, _ = counting(lambda x, axis, scale: layer(x, axis, scale=scale))
    x = leaf(3, 4)
    for axis, scale in [(0, 1.5), (1, -2.5), (0, 3.5)]:
        ours, theirs = compiled(x, axis, scale), tuple((x * scale).max(axis))
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(top.sum(), x) for top, _ in (ours, theirs)))


def test_equal_calls_draw_anew_and_get_their_own_gradients():
    layer, x = nn.to_torch(F.dropout), leaf(200)
    compiled, _ = counting(lambda x: (layer(x), layer(x)))
    results = [*compiled(x), *compiled(x)]
    assert len({tuple(y.tolist()) for y in results}) == 4
    for y in results:
        assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], 2.0 * (y != 0))


def test_autocast_inside_and_around_compiled_code():
    layer, x, w = nn.to_torch(dense), leaf(3, 4), leaf(4, 2)
    autocasting = torch.autocast("cpu", torch.bfloat16)
    assert_agree(counting(autocasting(layer))[0], autocasting(layer), x, w, tolerance=0.03)
    compiled, _ = counting(layer)
    assert_agree(autocasting(compiled), autocasting(layer), x, w, tolerance=0.03)
    assert compiled(x, w).dtype == torch.float32


def test_inference_mode():
    layer, x, alpha = nn.to_torch(snake), torch.randn(4), torch.randn(4)
    with torch.inference_mode():
        for function in (layer, counting(layer)[0]):
            assert_close(function(x, alpha), torch_snake(x, alpha))


def test_tracers_record_the_layer():
    from torch.fx.experimental.proxy_tensor import make_fx

    layer = nn.to_torch(snake)
    recorded = make_fx(lambda x, alpha: layer(x, alpha))(torch.zeros(4), torch.zeros(4))
    assert_agree(recorded, torch_snake, leaf(4), leaf(4))
