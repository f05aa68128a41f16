// writer[row] is the last of COUNT positions whose index names that row, or -1.

extern "C" __global__ void no_writers(long long* writer AND_SIZES) {
  LOAD_SIZES;
  const long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row < ROWS) writer[row] = -1;
}

extern "C" __global__ void last_writer(const long long* __restrict__ index, long long* writer AND_SIZES) {
  LOAD_SIZES;
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at < COUNT) atomicMax(writer + index[at], at);
}
