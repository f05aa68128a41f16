"""The kernels' own tests again, for other instruction sets and compilers."""

import functools
import importlib
import importlib.metadata
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cpu import compiler, library, machine
from tests.cpu import process
from tests.cpu.compare import draw

KERNEL_TESTS = [
    f"tests/cpu/test_{name}.py"
    for name in ("attention", "convolutions", "loops", "matmul", "pooling", "stored")
]
AARCH64 = 183  # In an ELF header.


def rerun(*options, python=(sys.executable,), **variables):
    arguments = [*python, "-m", "pytest", "-xqs", "-p", "no:cacheprovider", *options]
    environment = process.environment(**variables)
    done = subprocess.run(
        arguments + KERNEL_TESTS, env=environment, cwd=process.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:3000]


def needs(name):
    if name not in machine.supported():
        pytest.skip(f"needs {name}")


def test_a_missing_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("NNLAYERS_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx', but this processor has .*baseline"):
        machine.instruction_set.__wrapped__()


def test_avx2_product():
    needs("avx2")
    rerun("-k", "transposed_windows", NNLAYERS_ISA="avx2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avx2", "baseline"])
def test_narrower_vectors(name):
    needs(name)
    rerun(NNLAYERS_ISA=name)


@pytest.mark.slow
def test_ziglang():
    pytest.importorskip("ziglang")
    rerun(CC=shlex.join(compiler.ZIG))


@pytest.mark.slow
def test_neon_under_qemu(tmp_path):
    gcc = "aarch64-linux-gnu-gcc"
    if not all(map(shutil.which, (gcc, "qemu-aarch64", "apt-get"))):
        pytest.skip("needs Debian's packages gcc-aarch64-linux-gnu and qemu-user")
    names = ("numpy", "ml_dtypes", "platformdirs", "pytest", "scipy")
    packages = [f"{name}=={importlib.metadata.version(name)}" for name in names]
    script = Path(__file__).with_name("arm_python.sh")
    subprocess.run([script, sys.executable, tmp_path, *packages], check=True)
    python = ("qemu-aarch64", "-L", tmp_path, tmp_path / "usr/bin/python3")
    # tests/cpu/conftest.py allows no fallback, so each kernel must link and load too.
    rerun(python=python, CC=gcc, NNLAYERS_ISA="neon", OPENBLAS_CORETYPE=None)


@pytest.mark.slow
def test_address_sanitizer():
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs gcc on Linux")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("needs libasan")
    variables = {
        "CC": "env -u LD_PRELOAD gcc -fsanitize=address",
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    one_too_many = """
        from nnlayers.cpu.kernel import CpuKernel
        from nnlayers.cpu.launches import LaunchList
        from tests.support.exact_buffers import allocate
        real = np.dtype(np.float32)
        constants = {"ELEMENT": real, "SUM": real, "ROWS": 1, "WIDTH": 6, "INDICES": 1}
        kernel = CpuKernel("rows.c", {"add_rows": 1}, real, 6, **constants)
        x = allocate(5, real)
        x[...] = 0
        LaunchList([[kernel.launch([x, np.zeros(1, np.int64), allocate(6, real)])]])()
    """
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        process.run(one_too_many, **variables)
    rerun("-p", "tests.support.exact_buffers", **variables)


def every_kernel(x, first, second, depthwise, table, index):
    h = F.max_pooling(F.convolution(x, first, stride=(1, 2)), (2, 2))
    h += F.convolution(x, first, stride=(2, 4))
    h = F.convolution(F.tanh(F.convolution(h, second, pad=(1, 1))), depthwise, group=17)
    h = F.scaled_dot_product_attention(h, h, h, causal=True)
    h = F.affine(F.cumsum(h, axis=1), F.embed(index, table), base_axis=3)
    dots = F.affine(table, table.T)
    largest = nn.loop_nest("y[to[e], f] max= x[e, f]", shapes={"y": (4, "x.shape[1]")})
    dots = largest(index[:4], dots)
    return F.sum(F.log_softmax(F.dropout(h))) + F.sum(F.max(h, axis=3)) + F.sum(dots)


@pytest.mark.slow
def test_cross_compiles_for_neon(monkeypatch):
    pytest.importorskip("ziglang")
    units = []
    neon = functools.partial(machine.INSTRUCTION_SETS.get, "neon")
    importlib.import_module("nnlayers.cpu.extension")
    for name, module in sys.modules.items():
        if name.startswith("nnlayers.cpu.") and "instruction_set" in vars(module):
            monkeypatch.setattr(module, "instruction_set", neon)
    monkeypatch.setattr(library, "load", units.extend)
    monkeypatch.setattr(
        compiler, "commands", lambda: [(*compiler.ZIG, "--target=aarch64-linux-gnu")]
    )
    shapes = (256, 3, 26, 50), (17, 3, 3, 3), (17, 17, 3, 3), (17, 1, 3, 3), (4, 9), (10,)
    inputs = [nn.Variable.from_numpy_array(x, need_grad=True) for x in draw(*shapes)]
    # With `after`, the plan is neither run nor kept.
    nn.compile(every_kernel(*inputs), backward=True).dump(after="fuse")

    for path in compiler.SOURCES.glob("*.c"):
        assert any(f'"{path.name}"' in unit.body for unit in units), path.name
    for batch in library._batches(list(dict.fromkeys(units))):
        binary = compiler.compile_library(library.source_of(batch), batch[0].flags)
        assert int.from_bytes(binary[18:20], "little") == AARCH64
