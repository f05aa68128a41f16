// A stable merge sort of rows of LENGTH, with SIZE elements in all. One thread owns one element,
// counts those that must come before it, and writes it there with its original position.

// Whether `a` comes strictly before `b`. NaN is greater than any number.
__device__ inline bool before(Key a, Key b) {
  const Key low = DESCENDING ? b : a, high = DESCENDING ? a : b;
  return low < high || (low == low && high != high);
}

// Sorts each run of FIRST_RUN elements.
extern "C" __global__ void sort_runs(const T* __restrict__ x, Key* __restrict__ keys,
                                     long long* __restrict__ order AND_SIZES) {
  LOAD_SIZES;
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= SIZE) return;
  const long long column = at % LENGTH, start = at - column % FIRST_RUN;
  const long long end = min(start + FIRST_RUN, at - column + LENGTH);
  const Key key = Key(x[at]);
  long long place = start;
  for (long long other = start; other < end; ++other)
    place += other < at ? !before(key, Key(x[other])) : before(Key(x[other]), key);
  keys[place] = key, order[place] = column;
}

// Merges sorted runs of `run` elements, a power of two, in pairs.
extern "C" __global__ void merge_runs(const Key* __restrict__ keys,
                                      const long long* __restrict__ order,
                                      Key* __restrict__ merged_keys,
                                      long long* __restrict__ merged_order, long long run AND_SIZES) {
  LOAD_SIZES;
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= SIZE) return;
  const long long column = at % LENGTH, row = at - column, length = LENGTH;
  const long long own = column & -run, partner = min(own ^ run, length);
  const Key key = keys[at];
  long long low = partner, high = min(partner + run, length);
  while (low < high) {
    const long long middle = (low + high) / 2;
    const Key other = keys[row + middle];
    if (partner < own ? !before(key, other) : before(other, key)) low = middle + 1;
    else high = middle;
  }
  const long long place = row + min(own, partner) + (column - own) + (low - partner);
  merged_keys[place] = key, merged_order[place] = order[at];
}
