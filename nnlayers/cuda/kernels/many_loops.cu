// Independent loops in one launch. Each owns a range of blocks.
extern "C" __global__ void __launch_bounds__(THREADS)
    fused_loops(const __grid_constant__ Words<WORDS> words, long long* fault) {
  __shared__ long long shared[SHARED_BYTES / 8];
  int loop = 0;
  for (int end = LOOPS; end - loop > 1;) {
    const int middle = (loop + end) / 2;
    if (blockIdx.x < FIRST_BLOCK[middle]) end = middle;
    else loop = middle;
  }
  switch (BODY[loop]) {
    CASES(words.at + FIRST_ARRAY[loop], words.at + FIRST_NUMBER[loop],
          blockIdx.x - FIRST_BLOCK[loop], shared, fault)
  }
}
