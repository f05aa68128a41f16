// Adds N neighbours atomically. Their address must be aligned as for a pack.
template <typename T, int N>
__device__ inline void add_pack(T* target, const T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(target + i, values[i]);
}

#if __CUDA_ARCH__ >= 900
__device__ inline void add_pack(float* target, const float (&values)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(__cvta_generic_to_global(target)), "f"(values[0]), "f"(values[1]),
                  "f"(values[2]), "f"(values[3]) : "memory");
}
#endif

// The sum of `values` over GROUP neighbouring threads. The whole warp must call it.
template <int GROUP, int N>
__device__ inline real group_sum(const real (&values)[N]) {
  real sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += values[i];
#pragma unroll
  for (int gap = 1; gap < GROUP; gap *= 2) sum += __shfl_xor_sync(0xffffffffu, sum, gap);
  return sum;
}
