// Small matrix products, with any strides, where a library's kernel would be all overhead.
extern "C" __global__ void __launch_bounds__(THREADS)
    matmul(const T* __restrict__ a, const T* __restrict__ b, Out* __restrict__ y,
           const __grid_constant__ Operands operands) {
  tiled_product<A_2 == 1, B_1 == 1>(
      [&](Index batch, Index m, Index k, bool inside) {
        return inside ? real(a[batch * A_0 + m * A_1 + k * A_2]) : real(0);
      },
      [&](Index batch, Index n, Index k, bool inside) {
        return inside ? real(b[batch * B_0 + k * B_1 + n * B_2]) : real(0);
      },
      [&](Index batch, Index, Index m, Index n, real value) {
        y[(batch * M + m) * N + n] = finish(value, operands, batch, m, n);
      });
}
