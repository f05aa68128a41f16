"""Which products own kernels take, and with which tails, on a GPU that launches nothing."""

import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda.libraries import tuning
from nnlayers.cuda.matmul import MatMulCuda
from nnlayers.ext_utils import get_extension_context
from nnlayers.functions.linalg.products import MatMul
from nnlayers.runtime import plans
from tests.support.plans import function_names, stages


@pytest.fixture
def timer(card, libraries, monkeypatch, tmp_path):
    """Own kernels take `timer.own` seconds, and everything else one."""

    def seconds(gpu, stages):
        seconds.trials += 1
        return seconds.own if "TensorCores" in function_names(stages) else 1

    seconds.own, seconds.trials, card.most_shared_bytes = 0.5, 0, 227 << 10
    monkeypatch.setenv("NNLAYERS_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "seconds_of_stages", seconds)
    monkeypatch.setattr(tuning, "may_tune", lambda context: not context.deterministic)
    monkeypatch.setattr(MatMulCuda, "setup", MatMul.setup)
    nn.set_default_context(get_extension_context("cuda", type_config="bfloat16"))
    return seconds


def leaf(*shape):
    return nn.Variable(shape, need_grad=True)


def layer(x=None):
    return F.affine(x or leaf(4096, 512), leaf(512, 512), leaf(512))


def joined(step):
    """The names of the nodes of each own kernel."""
    own = (stage for stage in stages(step) if stage.function.name == "TensorCores")
    return [{origin.name for origin in stage.origins} for stage in own]


def test_an_activation_and_its_gradient_join_their_products(timer):
    step = nn.compile(F.sum(layer(F.gelu(layer())) ** 2), backward=True)
    assert joined(step).count({"Affine", "GELU"}) == 2
    generated = [s for s in stages(step) if s.function.name == "Generated"]
    large = [s for s in generated if max(ref.size for ref in s.outputs) == 4096 * 512]
    assert not any(origin.name == "GELU" for stage in large for origin in stage.origins)


def test_a_faster_library_keeps_its_product(timer):
    timer.own = 2
    assert joined(nn.compile(F.gelu(layer()))) == []
    assert timer.trials > 1


def test_a_choice_is_timed_once(timer, monkeypatch):
    first = joined(nn.compile(F.gelu(layer())))
    monkeypatch.setattr(plans, "_plans", plans.Recent(64))
    timer.own, timer.trials = 2, 0
    assert joined(nn.compile(F.gelu(layer()))) == first == [{"Affine", "GELU"}]
    assert timer.trials == 0


def test_deterministic_mode_times_nothing(timer):
    with nn.context_scope(nn.get_current_context().replace(deterministic=True)):
        y = F.relu(F.convolution(leaf(8, 64, 32, 32), leaf(64, 64, 3, 3)))
        step = nn.compile([y, F.gelu(layer())])
    assert joined(step) == [{"Convolution", "ReLU"}]
    assert timer.trials == 0


def test_a_product_adds_the_residual_before_a_normalisation(timer):
    total = layer() + leaf(4096, 512)
    step = nn.compile(layer(F.layer_normalization(total, None, None)) + total)
    rows = [
        s for s in stages(step) if s.function.name == "Generated" and s.function.kernels[0].swept
    ]
    assert [len(stage.inputs) for stage in rows] == [1]


def test_a_product_does_not_wait_for_a_distant_reader(timer):
    y = F.affine(leaf(4096, 512), leaf(512, 512))
    other = F.softmax(layer(F.softmax(layer())))
    assert joined(nn.compile(y * F.sort(other, axis=0)))[0] == {"Affine"}


def test_a_tail_follows_a_later_product_that_it_reads(timer):
    def block(x):
        y = F.convolution(x, leaf(1024, 64, 1, 1))
        return F.swish(y + F.affine(leaf(512, 1024), leaf(1024, 1024))[:, :, None, None])

    step, written = nn.compile(block(leaf(512, 64, 4, 4))), set()
    assert len(joined(step)) == 2
    for stage in stages(step):
        assert all(ref.buffer in written or ref.buffer.slot is not None for ref in stage.inputs)
        written.update(ref.buffer for ref in stage.outputs)


def test_the_source_is_printed_without_a_gpu():
    shapes = (4096, 512), (512, 512)
    assert "wgmma" in nn.kernel_source(F.affine, *shapes, language="cuda", type_config="bfloat16")


def test_a_users_subclass_is_left_alone(timer, monkeypatch):
    monkeypatch.setitem(MatMul._implementations, "cuda", MatMul._implementations["cuda"])

    class Mine(MatMul, extension="cuda"):
        def forward(self, inputs, outputs):
            pass

    assert joined(nn.compile(F.gelu(layer()))) == []
