// Writes each window of x, which has IN channels and strides X, as the OUT channels of one pixel.
// One thread owns LANES channels.
extern "C" __global__ void fold(const T* __restrict__ x, T* __restrict__ y) {
  const Count at = (Count(blockIdx.x) * blockDim.x + threadIdx.x) * LANES;
  if (at >= SIZE) return;
  const Count pixel = at / OUT;
  const Point o = output_point(pixel);
  const Index image = Index(pixel / OUTPUTS) * X_0;
  Pack<T, LANES> values = {};
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    const unsigned channel = at % OUT + lane;
    Point i;
    if (input_of(o, tap_point(channel / IN), i) & (channel < TAPS * IN))
      values.at[lane] = x[image + Index(channel % IN) * X_1 + Index(i.z) * X_2 + Index(i.y) * X_3 +
                          Index(i.x) * X_4];
  }
  copy_pack<T, LANES>(y + at, &values);
}
