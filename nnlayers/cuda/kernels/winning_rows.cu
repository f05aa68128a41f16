// Which of TERMS values, in rows of WIDTH that go to trusted indices, is each cell's first extreme.
// Maxima and minima do not depend on the order, so atomics give the same result in every run.
#define OPERANDS \
  const T* __restrict__ values, const long long* __restrict__ index, unsigned long long* winners, long long* best
constexpr long long LARGEST = 0x7fffffffffffffff;

// An integer that is greater for a value that wins. NaN beats all, and -0 ties with 0.
__device__ inline long long key(long long value) { return LEAST ? ~value : value; }
__device__ inline long long key(double value) {
  const long long bits = __double_as_longlong(value == 0 ? 0 : value);
  return value != value ? LARGEST : key(bits < 0 ? bits ^ LARGEST : bits);
}

__device__ inline long long thread() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void start(OPERANDS AND_SIZES) {
  LOAD_SIZES;
  if (thread() < CELLS) winners[thread()] = ~0ull, best[thread()] = ~LARGEST;
}

extern "C" __global__ void find_best(OPERANDS AND_SIZES) {
  LOAD_SIZES;
  const long long at = thread();
  if (at < TERMS) atomicMax(best + index[at / WIDTH] * WIDTH + at % WIDTH, key(values[at]));
}

extern "C" __global__ void find_first(OPERANDS AND_SIZES) {
  LOAD_SIZES;
  const long long at = thread();
  if (at >= TERMS) return;
  const long long cell = index[at / WIDTH] * WIDTH + at % WIDTH;
  if (key(values[at]) == best[cell]) atomicMin(winners + cell, (unsigned long long)(at / WIDTH));
}
