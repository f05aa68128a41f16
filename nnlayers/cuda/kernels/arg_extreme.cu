// The first position of each row's maximum of SIGN * x. A NaN beats all.
// ROW_THREADS threads share a row: they find the value, and then the least position that holds it.
extern "C" __global__ void arg_extreme(const T* __restrict__ x, long long* __restrict__ position) {
  __shared__ long long shared[THREADS];
  const long long row = ((long long)blockIdx.x * THREADS + threadIdx.x) / ROW_THREADS;
  const int lane = threadIdx.x % ROW_THREADS;

  real own = -INFINITY;
  long long at = lane < LENGTH ? lane : LENGTH;
  for (long long i = lane; row < ROWS && i < LENGTH; i += ROW_THREADS) {
    const real value = SIGN * real(x[row * LENGTH + i]);
    if (own == own && !(value <= own)) own = value, at = i;
  }
  real best[1] = {own};
  reduce_threads<1, ROW_THREADS>(
      best, [](real a, real b) { return a > b || a != a ? a : b; }, shared, true);
  long long first[1] = {own == best[0] || own != own ? at : LENGTH};
  reduce_threads<1, ROW_THREADS>(
      first, [](long long a, long long b) { return a < b ? a : b; }, shared, true);
  if (row < ROWS && lane == 0) position[row] = first[0];
}
