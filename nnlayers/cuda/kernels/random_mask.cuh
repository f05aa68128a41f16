// The indices whose random bits, as `nl_philox` gives them, are below a limit.
struct RandomMask {
  long long key, draw, first, limit;

  // A bit for each of COUNT indices from `first` on.
  template <int COUNT = 32>
  __device__ unsigned word() const {
    constexpr int TOGETHER = 8;
    const unsigned low = first;
    unsigned mask = 0;
    if (low > ~0u - COUNT) {
#pragma unroll 1
      for (int i = 0; i < COUNT; ++i) mask |= (nl_philox(key, draw, first + i) < limit) << i;
      return mask;
    }
    // All share their index's high word, and with it a part of Philox's first rounds.
#pragma unroll 1
    for (int start = COUNT - TOGETHER; start >= 0; start -= TOGETHER) {
      mask <<= TOGETHER;
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        const long long index = (first & ~0xffffffffll) | unsigned(low + start + i);
        if (unsigned(nl_philox(key, draw, index)) < unsigned(limit)) mask |= 1 << i;
      }
    }
    return mask;
  }
};
