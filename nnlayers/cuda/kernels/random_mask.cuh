// The indices whose BITS random bits, as `nl_philox` gives them, are below a limit.
template <int BITS>
struct RandomMask {
  static constexpr int PER_WORD = 32 / BITS, PER_BLOCK = 4 * PER_WORD;
  long long key, draw, first, limit;

  // A bit for each index of the block that lies `blocks` after that of `first`.
  __device__ unsigned of_block(int blocks) const {
    const uint4 block = philox_block(key, draw, (unsigned long long)first / PER_BLOCK + blocks);
    const unsigned words[4] = {block.x, block.y, block.z, block.w}, end = limit << (32 - BITS);
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < PER_BLOCK; ++i)
      if (words[i / PER_WORD] << (32 - BITS - i % PER_WORD * BITS) < end) mask |= 1 << i;
    return mask;
  }

  // A bit for each of COUNT indices from `first` on, where that begins a block.
  template <int COUNT>
  __device__ unsigned of_blocks() const {
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < COUNT / PER_BLOCK; ++i) mask |= of_block(i) << i * PER_BLOCK;
    return mask;
  }

  // A bit for each of 32 indices from any `first` on.
  __device__ unsigned word() const {
    const unsigned mask = of_blocks<32>(), skipped = first & (PER_BLOCK - 1);
    return skipped ? mask >> skipped | of_block(32 / PER_BLOCK) << (32 - skipped) : mask;
  }
};
