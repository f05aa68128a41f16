// `count` rows of WIDTH elements, taken from or added to a table at trusted indices.

// One thread moves LANES elements.
extern "C" __global__ void take_rows(const T* __restrict__ table,
                                     const long long* __restrict__ index, T* __restrict__ y,
                                     long long count AND_SIZES) {
  LOAD_SIZES;
  const long long at = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * LANES;
  if (at >= count * WIDTH) return;
  copy_pack<T, LANES>(y + at, table + index[at / WIDTH] * WIDTH + at % WIDTH);
}

// One thread adds LANES elements. The order of the additions varies from run to run.
extern "C" __global__ void add_rows(const T* __restrict__ values,
                                    const long long* __restrict__ index, Sum* table,
                                    long long count AND_SIZES) {
  LOAD_SIZES;
  const long long at = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * LANES;
  if (at >= count * WIDTH) return;
  Sum* const target = table + index[at / WIDTH] * WIDTH + at % WIDTH;
  const auto terms = load_pack<LANES>(values + at);
#if __CUDA_ARCH__ >= 900
  if constexpr (LANES == 4 && sizeof(Sum) == 4) return add_four(target, terms.at);
#endif
  for (int i = 0; i < LANES; ++i) atomicAdd(target + i, Sum(terms.at[i]));
}

// One thread owns one column of every OWNERS-th row, and adds to it in the order of the input.
extern "C" __global__ void add_rows_in_order(const T* __restrict__ values,
                                             const long long* __restrict__ index, Sum* table,
                                             long long count AND_SIZES) {
  LOAD_SIZES;
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  const long long owner = thread / WIDTH, column = thread % WIDTH;
  if (owner >= OWNERS) return;
  for (long long i = 0; i < count; ++i)
    if (index[i] % OWNERS == owner)
      table[index[i] * WIDTH + column] += Sum(values[i * WIDTH + column]);
}
