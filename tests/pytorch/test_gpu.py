import functools
import gc

import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda.capture import CudaGraph
from tests.pytorch.layers import (
    assert_agree,
    dense,
    each_case,
    leaf,
    snake,
    torch,
    torch_snake,
    with_gradients,
)

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA"),
]
assert_close = torch.testing.assert_close
#: Some milliseconds, in which a kernel on the wrong stream would overtake.
PAUSE_CYCLES = 50_000_000


def on_gpu(*shape, **options):
    return leaf(*shape, device="cuda", **options)


def energy(x, alpha):
    """It has a constant, and a long sum that blocks share through scratch and counters."""
    return F.sum(snake(x, alpha) * nn.Variable.from_numpy_array([0.5, 1.0, 1.5, 2.0]))


def torch_energy(x, alpha):
    return (torch_snake(x, alpha) * torch.arange(1, 5, device=x.device) / 2).sum()


def energy_inputs():
    return on_gpu(1 << 16, 4, dtype=torch.float64), on_gpu(4, dtype=torch.float64)


each_kind_of_launch = pytest.mark.parametrize(
    ("function", "reference", "make_inputs"),
    [
        (snake, torch_snake, energy_inputs),
        (energy, torch_energy, energy_inputs),
        (F.affine, torch.matmul, lambda: [on_gpu(256, 256, dtype=torch.float64) for _ in "xw"]),
    ],
    ids=["map", "split sum", "library"],
)


@each_case
def test_values_and_gradients_are_pytorchs(case):
    assert_agree(nn.to_torch(case.layer), case.reference, *case.inputs(device="cuda"))


def test_second_derivatives_and_opcheck():
    layer = nn.to_torch(snake)
    inputs = on_gpu(3, 4, dtype=torch.float64), on_gpu(4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(layer, inputs)
    assert set(torch.library.opcheck(*layer.as_operator(*inputs)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("start", [1, 4])
def test_tensors_that_start_off_a_boundary(start):
    x, w = (on_gpu(start + 256 * 256)[start:].view(256, 256) for _ in range(2))
    assert_agree(nn.to_torch(snake), torch_snake, x, w, tolerance=1e-4)
    assert_agree(nn.to_torch(F.affine), torch.matmul, x, w, tolerance=1e-3)


def test_it_runs_on_the_callers_streams():
    layer, cases = nn.to_torch(energy), [energy_inputs() for _ in range(2)]
    with_gradients(layer, *cases[0])
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in cases], []
    for stream, (x, alpha) in zip(streams, cases, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(PAUSE_CYCLES)
            doubled = 2 * x
            results.append([with_gradients(layer, doubled, alpha) for _ in range(10)])
    torch.cuda.synchronize()
    for (x, alpha), repeats in zip(cases, results, strict=True):
        assert_close(repeats, [with_gradients(torch_energy, 2 * x, alpha)] * len(repeats))


@each_kind_of_launch
def test_calls_at_the_same_addresses_replay_with_new_values_on_any_stream(
    function, reference, make_inputs, monkeypatch
):
    replays, launch = [], CudaGraph.launch
    monkeypatch.setattr(CudaGraph, "launch", lambda *call: (replays.append(1), launch(*call)))
    layer, inputs = nn.to_torch(function), make_inputs()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(12):
                torch.cuda._sleep(PAUSE_CYCLES // 50)
                for x in inputs:
                    x.detach().normal_()
                assert_agree(layer, reference, *inputs)
    assert replays


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@each_kind_of_launch
def test_a_captured_step_replays_after_its_layer_is_gone(function, reference, make_inputs):
    layers, inputs = [nn.to_torch(function)], make_inputs()
    graph, results = captured(lambda: [y.detach() for y in with_gradients(layers[0], *inputs)])
    layers.clear()
    gc.collect()
    nn.to_torch(lambda x: x * nn.Variable.from_numpy_array([9.0] * 4))(on_gpu(4))
    for _ in range(3):
        for x in inputs:
            x.detach().normal_()
        graph.replay()
        copies = [x.detach().clone().requires_grad_() for x in inputs]
        assert_close(tuple(results), with_gradients(reference, *copies))


def test_each_replay_draws_anew():
    layer, x = nn.to_torch(F.dropout), on_gpu(200)

    def step():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    graph, (y, gradient) = captured(step)
    masks = set()
    for _ in range(3):
        graph.replay()
        assert_close(gradient, 2.0 * (y != 0))
        masks.add(tuple(gradient.tolist()))
    assert len(masks) == 3


def test_a_first_call_inside_a_capture_is_refused():
    layer, x = nn.to_torch(snake), torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        y = x + 1
        with pytest.raises(RuntimeError, match="before the capture"):
            layer(y, x)
    assert_close(layer(x, x), torch_snake(x, x))


def test_autocast():
    x, w = on_gpu(256, 256), (torch.randn(256, 256, device="cuda") / 16).requires_grad_()
    autocasting = torch.autocast("cuda", torch.bfloat16)
    ours, theirs = autocasting(nn.to_torch(dense)), autocasting(lambda x, w: (x @ w).tanh())
    for a, b in zip(with_gradients(ours, x, w), with_gradients(theirs, x, w), strict=True):
        assert a.dtype == b.dtype
        assert (a - b).float().norm() < 0.03 * b.float().norm()


def test_fused_attention():
    inputs = [on_gpu(2, 4, 256, 64, dtype=torch.bfloat16) for _ in "qkv"]
    ours = nn.to_torch(functools.partial(F.scaled_dot_product_attention, causal=True))
    theirs = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    for a, b in zip(with_gradients(ours, *inputs), with_gradients(theirs, *inputs), strict=True):
        assert (a - b).float().norm() < 0.03 * b.float().norm()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(mode):
    torch.compiler.reset()
    layer = nn.to_torch(energy)
    compiled = torch.compile(lambda x, alpha: layer(x.cos(), alpha), fullgraph=True, mode=mode)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_agree(compiled, lambda x, alpha: torch_energy(x.cos(), alpha), *energy_inputs())


def test_a_tensor_on_the_host_is_refused():
    with pytest.raises(ValueError, match="tensor 1 is on cpu, but tensor 0 is on cuda:0"):
        nn.to_torch(snake)(on_gpu(4), leaf(4))


def test_a_bad_index_raises_at_the_next_call():
    layer, table, rows = nn.to_torch(F.embed), on_gpu(5, 4), torch.tensor([0, 4], device="cuda")
    layer(rows + 1, table)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="index 5 is out of range"):
        layer(rows, table)
    assert_close(layer(rows, table), table[rows])
