"""The kernels' own tests again, under compute-sanitizer."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
ROOT = Path(__file__).parents[2]
KERNEL_TESTS = [
    "tests/cuda/test_depthwise.py",
    "tests/cuda/test_even_products.py",
    "tests/cuda/test_kernels.py",
    "tests/cuda/test_loops.py",
    "tests/cuda/test_tensor_cores.py",
    "tests/cuda/test_tiled_attention.py",
    "tests/functions/test_cases.py",
    "tests/functions/test_edge_indices.py",
    "tests/functions/test_nests.py",
    "tests/solvers/test_compiled.py",
]
#: racecheck reports hazards inside NVIDIA's own kernels. Its filter by name cannot leave them
#: out: on Hopper, a library's kernel that is filtered out faults, under PyTorch too.
LIBRARY_KERNEL = re.compile(r"nvjet_|cudnn|cutlass|sm\d+_xmma")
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


def run_under(tool, *arguments):
    """Python's exit status, and the tool's findings outside the libraries' shared memory."""
    # The libraries find out what the driver offers by calls that fail.
    options = ["--report-api-errors", "no", "--print-limit", "0", "--max-connections", "256"]
    options += ["--padding", "256"] if tool == "memcheck" else []
    command = ["compute-sanitizer", "--tool", tool, *options, sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    (count,) = re.findall(r"SUMMARY: (\d+)", done.stdout)
    racing = re.findall(r"Race reported between .*? access at (.*)", done.stdout)
    return done.returncode, int(count) - sum(bool(LIBRARY_KERNEL.search(x)) for x in racing)


@pytest.mark.parametrize("tool", FAULTS)
def test_a_planted_fault_is_found(tool, gpu):
    _, findings = run_under(tool, "-c", ONE_LAUNCH, FAULTS[tool])
    assert findings > 0


@pytest.mark.parametrize("tool", FAULTS)
def test_the_kernels_are_clean(tool, gpu):
    options = ["-p", "tests.support.exact_buffers", "-n", "auto", "--dist", "worksteal"]
    arguments = ["-m", "pytest", *options, "-m", "gpu", *KERNEL_TESTS]
    # Fills the tuning cache: timing the libraries' candidates under racecheck exhausts host memory.
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)
    assert run_under(tool, *arguments) == (0, 0)
