"""NVRTC accepts every kernel. It needs no GPU."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.cuda
import nnlayers.functions as F
from nnlayers.cuda import channels, compiler, device
from nnlayers.cuda.kernel import read_source
from nnlayers.ext_utils import get_extension_context
from nnlayers.functions.convolutions.windows import Windows
from tests.cases import FAMILIES
from tests.cuda.kernel_cases import GRAPHS, plan_only
from tests.support.emulator import CollectingGpu, standing_in

pytest.importorskip("cuda.bindings.nvrtc")
FILES = sorted(path.name for path in Path(nnlayers.cuda.__file__).parent.glob("kernels/*.cu"))
# Setting up a collective connects to NCCL.
CASES = [case for name, cases in FAMILIES.items() if name != "sync_batch_norm" for case in cases]
ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_120")


@pytest.fixture
def sources():
    """The source of every kernel that a plan sets up."""
    with standing_in(CollectingGpu()) as gpu:
        nn.set_default_context(get_extension_context("cuda"))
        yield gpu.sources


def compile_all(sources, architecture):
    for started in [compiler.start_compiling(source, architecture) for source in sources]:
        assert started.result().startswith(b"\x7fELF")


def plan_large_convolution(capability, spatial=2, type_config="bfloat16"):
    gpu = device.open_gpu("0")
    with mock.patch.object(gpu, "capability", capability), standing_in(gpu):
        sizes = (8, 64, *[round(4096 ** (1 / spatial))] * spatial), (72, 64, *[3] * spatial)
        x, w = (nn.Variable(shape, need_grad=True) for shape in sizes)
        context = get_extension_context("cuda", type_config=type_config, deterministic=True)
        with nn.context_scope(context):
            y = F.convolution(F.relu(x), w, stride=[2] + [1] * (spatial - 1))
            nn.compile(F.batch_normalization(y, None, None, None, None), backward=True).dump()


def plan(case):
    inputs = case.variables()
    outputs = case(*inputs)
    nn.compile(outputs, backward=case.order > 0).dump()


@pytest.mark.parametrize("name", GRAPHS)
def test_every_schedule(name, sources):
    position = list(GRAPHS).index(name)
    plan_only(name, 64, ("bfloat16", "float", "half")[position % 3])
    assert sources
    compile_all(sources, ARCHITECTURES[position % 4])


def test_every_file(sources):
    for case in {case.op: case for case in reversed(CASES)}.values():
        plan(case)
    windows = Windows((8, 8), (6, 6), (3, 3), (1, 1), (0, 0), (1, 1))
    nn.compile(channels._Fold(windows, 32)(nn.Variable((2, 3, 8, 8)))).dump()
    for capability in (80, 90):
        plan_large_convolution(capability)
    nn.compile(F.dropout(nn.Variable((512, 512)))).dump()
    sources.add(read_source("pause.cu"))
    users = {file: [s for s in sorted(sources) if read_source(file) in s] for file in FILES}
    assert [file for file, found in users.items() if not found] == []
    compile_all([found[0] for found in users.values()], "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("type_config", ["bfloat16", "half", "tf32"])
@pytest.mark.parametrize("spatial", [1, 2, 3])
@pytest.mark.parametrize("capability", [80, 90, 120])
def test_tensor_cores(capability, spatial, type_config, sources):
    plan_large_convolution(capability, spatial, type_config)
    assert any(read_source("product_tiles.cuh") in s for s in sources)
    compile_all(sources, f"sm_{capability}")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_function(case, architecture, sources):
    plan(case)
    compile_all(sources, architecture)


@pytest.mark.parametrize("type_config", ["bfloat16", "double"])
def test_every_operator(type_config, sources):
    names = "exp log sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf floor ceil"

    @nn.elementwise
    def everything(x, y):
        rest = F.atan2(x, y) + x**y + F.mod2(x, y) + F.round(x) + F.softplus(x) + F.elu(x)
        return sum(getattr(F, name)(x) for name in names.split()) + rest

    x = nn.Variable.from_numpy_array(np.ones(100), need_grad=True)
    with nn.context_scope(get_extension_context("cuda", type_config=type_config)):
        nn.compile(F.dropout(everything(x, x + 1)), backward=True).dump()
    compile_all(sources, "sm_80")


def test_a_mistake_is_reported_with_its_line():
    with pytest.raises(compiler.CompileError, match=r"kernel.cu\(2\).*missing"):
        compiler.compile_to_cubin("\n__global__ void f() { missing(); }", "sm_90")
