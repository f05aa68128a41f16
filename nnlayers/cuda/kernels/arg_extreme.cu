// The first position of each row's GREATEST value, or else its least. A NaN beats all.
// ROW_THREADS threads share a row: they find the value, and then the least position that holds it.

__device__ inline bool beats(Key a, Key b) { return b == b && !(GREATEST ? a <= b : a >= b); }

extern "C" __global__ void arg_extreme(const T* __restrict__ x, long long* __restrict__ position) {
  __shared__ long long shared[THREADS];
  const long long row = ((long long)blockIdx.x * THREADS + threadIdx.x) / ROW_THREADS;
  const int lane = threadIdx.x % ROW_THREADS;

  long long at = lane < LENGTH ? lane : 0;
  Key own = row < ROWS ? Key(x[row * LENGTH + at]) : Key(0);
  for (long long i = lane + ROW_THREADS; row < ROWS && i < LENGTH; i += ROW_THREADS) {
    const Key value = Key(x[row * LENGTH + i]);
    if (beats(value, own)) own = value, at = i;
  }
  Key best = own;
  reduce_threads<1, ROW_THREADS>(
      best, [](Key& a, const Key& b) { a = beats(b, a) ? b : a; }, shared, true);
  long long first = beats(best, own) ? LENGTH : at;
  reduce_threads<1, ROW_THREADS>(
      first, [](long long& a, const long long& b) { a = a < b ? a : b; }, shared, true);
  if (row < ROWS && lane == 0) position[row] = first;
}
