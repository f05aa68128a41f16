// Writes each window of x, which has IN channels and strides X, as the OUT channels of one pixel.
// A thread gathers one pixel, so that every tap is a constant. The block then stores its pixels
// LANES channels at a time, with neighbouring threads at neighbouring addresses.
extern "C" __global__ void fold(const T* __restrict__ x, T* __restrict__ y AND_SIZES) {
  LOAD_SIZES;
  constexpr int PACKS = OUT / LANES;
  __shared__ Pack<T, LANES> gathered[THREADS][PACKS + 1];
  const Count first_pixel = Count(blockIdx.x) * THREADS, pixel = first_pixel + threadIdx.x;
  const Point o = output_point(pixel);
  const Index image = Index(pixel / OUTPUTS) * X_0;
#pragma unroll
  for (int first = 0; first < OUT; first += LANES) {
    Pack<T, LANES> values = {};
#pragma unroll
    for (int channel = first; channel < first + LANES && channel < TAPS * IN; ++channel)
      if (Point i; input_of(o, tap_point(channel / IN), i) & (pixel < PIXELS))
        values.at[channel - first] = x[image + Index(channel % IN) * X_1 + Index(i.z) * X_2 +
                                       Index(i.y) * X_3 + Index(i.x) * X_4];
    copy_pack<T, LANES>(&gathered[threadIdx.x][first / LANES], &values);
  }
  __syncthreads();
#pragma unroll
  for (int i = threadIdx.x; i < THREADS * PACKS; i += THREADS)
    if (first_pixel + i / PACKS < PIXELS)
      copy_pack<T, LANES>(y + first_pixel * OUT + i * LANES, &gathered[i / PACKS][i % PACKS]);
}
