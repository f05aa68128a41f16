"""The kernels' own tests again, under compute-sanitizer."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nnlayers.cuda

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
KERNEL_TESTS = [
    "tests/cuda/test_kernels.py",
    "tests/functions/test_cases.py",
    "tests/functions/test_edge_indices.py",
    "tests/functions/test_nests.py",
    "tests/solvers/test_compiled.py",
]
FOUND_A_FAULT = 86
#: A kernel's body with a fault that the tool must find, given 64 threads and 64 floats.
FAULTS = {
    "memcheck": "y[threadIdx.x + 1] = 0;",
    "racecheck": """
        __shared__ float row[64];
        row[threadIdx.x] = y[threadIdx.x];
        y[threadIdx.x] = row[63 - threadIdx.x];
    """,
}
ONE_LAUNCH = """
import sys, numpy as np, tests.support.exact_buffers
from nnlayers.cuda import device, kernel
from nnlayers.ext_utils import get_extension_context
context = get_extension_context("cuda")
gpu = device.gpu_of(context)
source = 'extern "C" __global__ void nest(float* y) {%s}' % sys.argv[1]
y = gpu.allocate(64, np.dtype(np.float32))
kernel.Kernel(context, source, "nest", 1, 64)(y)
gpu.synchronize()
"""


def own_kernels():
    files = Path(nnlayers.cuda.__file__).parent.glob("kernels/*.cu")
    declaration = re.compile(r"__global__ void (?:__launch_bounds__\(\w+\)\s+)?(\w+)")
    return {"nest", *(name for file in files for name in declaration.findall(file.read_text()))}


def exit_status(tool, *arguments):
    # The libraries find out what the driver offers by calls that fail.
    options = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", str(FOUND_A_FAULT)]
    if tool == "memcheck":
        options += ["--padding", "256"]
    else:  # A library's kernel may overrun a buffer of ours, but its shared memory is its own.
        options += [part for name in own_kernels() for part in ("--kernel-name", f"kne={name}")]
    command = ["compute-sanitizer", "--max-connections", "256", *options, sys.executable]
    return subprocess.call([*command, *arguments], cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("tool", FAULTS)
def test_a_planted_fault_is_found(tool, gpu):
    assert exit_status(tool, "-c", ONE_LAUNCH, FAULTS[tool]) == FOUND_A_FAULT


@pytest.mark.parametrize("tool", FAULTS)
def test_the_kernels_are_clean(tool, gpu):
    options = ["-p", "tests.support.exact_buffers", "-n", "auto", "--dist", "worksteal"]
    assert exit_status(tool, "-m", "pytest", *options, "-m", "gpu", *KERNEL_TESTS) == 0
