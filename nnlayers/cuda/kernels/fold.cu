// Writes each window of x, which has IN channels and strides X, as the OUT channels of one pixel.
// One thread owns a pixel, so that every tap is a constant, and stores LANES channels at a time.
extern "C" __global__ void fold(const T* __restrict__ x, T* __restrict__ y) {
  const Count pixel = Count(blockIdx.x) * blockDim.x + threadIdx.x;
  if (pixel >= PIXELS) return;
  const Point o = output_point(pixel);
  const Index image = Index(pixel / OUTPUTS) * X_0;
#pragma unroll
  for (int first = 0; first < OUT; first += LANES) {
    Pack<T, LANES> values = {};
#pragma unroll
    for (int channel = first; channel < first + LANES && channel < TAPS * IN; ++channel)
      if (Point i; input_of(o, tap_point(channel / IN), i))
        values.at[channel - first] = x[image + Index(channel % IN) * X_1 + Index(i.z) * X_2 +
                                       Index(i.y) * X_3 + Index(i.x) * X_4];
    copy_pack<T, LANES>(y + pixel * OUT + first, &values);
  }
}
