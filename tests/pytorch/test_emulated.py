"""CUDA plans on the emulator, which traps on a misaligned access, at addresses that change."""

import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.graph.spec import ALIGNMENT
from nnlayers.plan.pipeline import run_passes
from nnlayers.pytorch.executable import Executable
from nnlayers.pytorch.tracing import trace
from tests.pytorch.layers import CASES, Case, snake, torch, torch_snake

EMULATED = CASES | {
    "long sum": Case(
        lambda x, a: F.sum(snake(x, a) * nn.Variable.from_numpy_array([1.0, 2.0, 3.0, 4.0])),
        lambda x, a: (torch_snake(x, a) * torch.arange(1, 5)).sum(),
        [(1 << 14, 4), (4,)],
    ),
}


def placed(values, offset):
    """A copy of `values` that starts `offset` bytes past a boundary."""
    raw = torch.empty(values.nbytes + 2 * ALIGNMENT, dtype=torch.uint8)
    start = -raw.data_ptr() % ALIGNMENT + offset
    return raw[start : start + values.nbytes].view(values.dtype).view(values.shape).copy_(values)


def runner(graph, offset):
    executable = Executable(graph, [offset] * len(graph.inputs))

    def run(*tensors):
        inputs = [placed(x.detach(), offset) for x in tensors]
        outputs = [placed(torch.full(y.shape, torch.nan), 0) for y in graph.results]
        rest = executable.buffers[len(outputs) :]
        workspace = [placed(torch.full(x.shape, 0xFF, dtype=torch.uint8), 1) for x in rest]
        executable.run([x.data_ptr() for x in inputs + outputs + workspace])
        return outputs

    return run


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("case", EMULATED.values(), ids=EMULATED)
def test_values_and_gradients_are_pytorchs(case, offset):
    from tests.support.emulator import emulated_gpu

    with emulated_gpu(processors=4):
        context = nn.ext_utils.get_extension_context("cuda", fallback=False)
        graph = trace(case.layer, "layer", context, [nn.Spec(s, "float32") for s in case.shapes])
        forward = runner(graph, offset)
        backward = runner(graph.gradient([0], range(len(case.shapes))), offset)
        for _ in range(2):
            inputs = case.inputs(torch.float32)
            y = case.reference(*inputs)
            seed = torch.randn_like(y)
            expected = [y, *torch.autograd.grad(y, inputs, seed)]
            results = forward(*inputs) + backward(*inputs, seed)
            torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3)


def test_attention_saves_its_statistics_and_sweeps_forward_once():
    from nnlayers.pytorch.computation import Computation
    from tests.support.emulator import emulated_gpu

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, causal=True)

    inputs = [torch.randn(2, 2, 64, 16, requires_grad=True) for _ in "qkv"]
    y = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    seed = torch.randn_like(y)
    with emulated_gpu():
        context = nn.ext_utils.get_extension_context("cuda", fallback=False)
        plain = trace(attend, "attend", context, [nn.Spec(x.shape, "float32") for x in inputs])
        saving = plain.saving(range(3))
        sweeps = []
        for graph in (plain, saving):
            gradient = graph.gradient([0], range(3))
            stages, *_ = run_passes(gradient.instantiate([0] * len(gradient.inputs))[1], True)
            sweeps.append(sum(stage.function.name.startswith("Attention") for stage in stages))
        made = runner(saving, 0)(*inputs)
        kept = [made[i] for i, *_ in Computation(saving).kept]
        results = [made[0], *runner(gradient, 0)(*inputs, *kept, seed)]
    assert sweeps == [3, 2]
    assert [y.shape[-1] for y in made] == [16, 1, 1]
    expected = [y, *torch.autograd.grad(y, inputs, seed)]
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3)
