// For a kernel that may be passed SIZES sizes at launch. It ends its parameters with AND_SIZES and
// starts with LOAD_SIZES, after which all its device functions can read them.
#if SIZES
__shared__ long long launch_sizes[SIZES];
#define AND_SIZES , const __grid_constant__ Words<SIZES> passed_sizes
#define LOAD_SIZES                                                                        \
  for (int i = threadIdx.x; i < SIZES; i += blockDim.x) launch_sizes[i] = passed_sizes.at[i]; \
  __syncthreads()
#else
#define AND_SIZES
#define LOAD_SIZES
#endif
