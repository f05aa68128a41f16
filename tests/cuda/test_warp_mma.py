"""The layouts that warp_mma.cuh states hold on a GPU, and in its emulated twin."""

import numpy as np
import pytest

from nnlayers.cuda.kernel import Kernel, read_source
from nnlayers.ext_utils import get_extension_context

#: Rows of 32 bytes. The last row of `a` is not copied, so it counts as zeros.
PRODUCT = """
extern "C" __global__ void product(const T* a, const T* b, float* c) {
  const int lane = threadIdx.x;
  char *left = dynamic_shared(), *right = left + (64 << 10);
  copy_async(left + 16 * lane, (const char*)a + 16 * lane, lane < 30);
  copy_async(right + 16 * lane, (const char*)b + 16 * lane);
  commit_copies(), wait_for_copies<0>(), __syncthreads();
  unsigned x[4], y[4];
  load_matrices(x, left + lane % 16 * 32 + lane / 16 * 16);
  if constexpr (TRANSPOSED) load_matrices_transposed(y, right + lane % 16 * 32 + lane / 16 * 16);
  else load_matrices(y, right + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16);
  for (int n = 0; n < 2; ++n) {
    float sums[4] = {};
    mma<T>(sums, x, y[2 * n], y[2 * n + 1]);
    for (int i = 0; i < 4; ++i)
      c[(lane / 4 + i / 2 * 8) * 16 + n * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
}
"""


@pytest.mark.parametrize(
    ("type_config", "transposed"), [("bfloat16", True), ("half", False), ("float", False)]
)
def test_a_product(type_config, transposed, cuda):
    context = get_extension_context("cuda", type_config=type_config)
    gpu, dtype = context.memory, context.dtype
    if gpu.capability < 80:
        pytest.skip("needs sm_80")
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 32 // dtype.itemsize))
    arrays = [gpu.allocate(x.size, dtype) for x in (a, b)]
    for array, x in zip(arrays, (a, b), strict=True):
        gpu.upload(array, x.astype(dtype).ravel())
    c = gpu.allocate(256, np.dtype(np.float32))
    source, options = read_source("warp_mma.cuh") + PRODUCT, {"T": dtype, "TRANSPOSED": transposed}
    Kernel(context, source, "product", 1, 32, shared_bytes=65 << 10, **options)(*arrays, c)
    a[-1] = 0
    np.testing.assert_array_equal(gpu.to_host(c).reshape(16, 16), a @ (b if transposed else b.T))
