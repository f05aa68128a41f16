// Lines of q, k, v or dy in shared memory, and the way of results back to their arrays.

constexpr int CHUNK = 16 / sizeof(T), PANEL = 8 * CHUNK;

// A thread's share of 16 rows by 8 * N columns, laid out as `mma` has it.
template <int N> using Fragment = float[N][4];

__device__ inline int own_lane() { return threadIdx.x % 32; }
__device__ inline int own_row(int half) { return threadIdx.x / 32 * 16 + own_lane() / 4 + 8 * half; }
__device__ inline int own_column(int j, int i) { return 8 * j + threadIdx.x % 4 * 2 + i % 2; }

// Over the four threads that share a row.
template <typename Value, typename Merge>
__device__ inline Value across_row(Value x, Merge merge) {
  x = merge(x, __shfl_xor_sync(~0u, x, 1));
  return merge(x, __shfl_xor_sync(~0u, x, 2));
}

__device__ inline float row_sum(float x) {
  return across_row(x, [](float a, float b) { return a + b; });
}

// `start` moved on by so many lines. Counting in bytes makes that one instruction.
__device__ inline const T* advanced(const T* start, int lines, int stride) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(start) + (long long)lines * int(stride * sizeof(T)));
}

// The features lie in panels of 128 bytes, padded with zeros. A panel's chunks of 16 bytes are
// swizzled by their line, so that a chunk of eight lines covers all the banks.
template <int LINES, int FEATURES>
struct Tile {
  static constexpr int PANELS = (FEATURES + PANEL - 1) / PANEL, BYTES = PANELS * LINES * 128;
  char* bytes;

  __device__ char* chunk(unsigned line, unsigned number) const {
    return bytes + (number / 8 * LINES + line) * 128 + (number ^ line) % 8 * 16;
  }

  // Starts to copy the lines from `first` on. Those from `end` on are zeros.
  template <int ARRAY>
  __device__ void fetch(const Problem& problem, const Head& head, int first, int end) const {
    constexpr int STEP = THREADS / 8;
    const int stride = problem.arrays[ARRAY].line, line = threadIdx.x / 8, own = threadIdx.x % 8;
    const T* start = problem.arrays[ARRAY].of<const T>(head) + own * CHUNK;
    FOR(i, LINES / STEP) FOR(panel, PANELS) {
      const int feature = panel * PANEL + own * CHUNK;
      const bool exists = first + line + i * STEP < end;
      const T* from = advanced(start, first + line + i * STEP, stride) + panel * PANEL;
      char* to = chunk(line, own) + (panel * LINES + i * STEP) * 128;
      if (ALIGNED >> ARRAY & 1)
        copy_async(to, from, exists && (FEATURES % PANEL == 0 || feature < FEATURES));
      else
        FOR(j, CHUNK) reinterpret_cast<T*>(to)[j] = exists && feature + j < FEATURES ? from[j] : T(0);
    }
  }
};

// A block makes up to SLICE of a result's features, and blockIdx.y says which.
template <int FEATURES>
constexpr int EIGHTHS = ((FEATURES < SLICE ? FEATURES : SLICE) + GRAIN - 1) / GRAIN * GRAIN / 8;

__device__ inline int first_feature() { return DEPTH > SLICE || WIDTH > SLICE ? blockIdx.y * SLICE : 0; }

// Neighbours swap halves first, so that a row's four threads fill whole sectors.
template <int ARRAY, int FEATURES, int N>
__device__ inline void store_rows(const Fragment<N>& sums, float factor, const Problem& problem,
                                  const Head& head, int first_row) {
  const bool odd = threadIdx.x % 2;
  FOR(half, 2) FOR(pair, N / 2) {
    float values[4];
    FOR(i, 2) {
      const float left = sums[2 * pair][2 * half + i] * factor;
      const float right = sums[2 * pair + 1][2 * half + i] * factor;
      const float other = __shfl_xor_sync(~0u, odd ? left : right, 1);
      values[i] = odd ? other : left, values[2 + i] = odd ? right : other;
    }
    const int row = first_row + own_row(half);
    const int feature = first_feature() + 16 * pair + 8 * odd + threadIdx.x % 4 / 2 * 4;
    Out* to = problem.arrays[ARRAY].of<Out>(head) + row * problem.arrays[ARRAY].line + feature;
    if (row >= problem.rows() || feature >= FEATURES) continue;
    if (ALIGNED >> ARRAY & 1) store_pack(to, values);
    else FOR(i, 4) if (feature + i < FEATURES) to[i] = Out(values[i]);
  }
}
