// Independent kernels in one launch. Each owns a range of blocks.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    generated(const __grid_constant__ Words<WORDS> words, long long* fault) {
  __shared__ long long shared[SHARED_BYTES / 8];
  int own = 0;
  for (int end = BODIES; end - own > 1;) {
    const int middle = (own + end) / 2;
    if (blockIdx.x < FIRST_BLOCK[middle]) end = middle;
    else own = middle;
  }
  switch (BODY[own]) {
    CASES(words.at + FIRST_ARRAY[own], words.at + FIRST_NUMBER[own],
          blockIdx.x - FIRST_BLOCK[own], shared, fault)
  }
}
