extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    generated(const __grid_constant__ Words<WORDS> words, long long* fault) {
  __shared__ long long shared[SHARED_BYTES / 8];
  body0(words.at, words.at + FIRST_NUMBER, blockIdx.x, shared, fault);
}
