// Small matrix products, with any strides, where a library's kernel would be all overhead.
extern "C" __global__ void __launch_bounds__(THREADS)
    matmul(const T* a, const T* b, Out* y, const __grid_constant__ Operands operands AND_SIZES) {
  LOAD_SIZES;
  tiled_product<ALONG_K_0, ALONG_K_1>(
      a, [](Index i, Index m, Index k) { return Element{i * A_0 + m * A_1 + k * A_2, true}; },
      b, [](Index i, Index n, Index k) { return Element{i * B_0 + k * B_1 + n * B_2, true}; },
      [&](Index i, Index, Index m, Index n, real value) {
        y[(i * M + m) * N + n] = finish(value, operands, i, m, n);
      });
}
