// Attention's two kinds of product, by each warp for its own rows.

__device__ inline void publish_copies() {}
template <typename... Results> __device__ inline void await_products(Results&...) {}

// Under EXACT, a float is the sum of two tf32s, and the product of the small ones is left out.
__device__ inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (sizeof(T) == 2) return mma<T>(c, a, b0, b1);
  const auto large = [](unsigned x) { return round_to_tf32(__uint_as_float(x)); };
  const auto small = [&](unsigned x) {
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(large(x)));
  };
  const unsigned rounded[4] = {large(a[0]), large(a[1]), large(a[2]), large(a[3])};
  if constexpr (!EXACT) return mma<T>(c, rounded, large(b0), large(b1));
  const unsigned rest[4] = {small(a[0]), small(a[1]), small(a[2]), small(a[3])};
  float sums[4] = {};  // Tensor cores add by truncation, which would bias a long sum.
  mma<T>(sums, rest, large(b0), large(b1));
  mma<T>(sums, rounded, small(b0), small(b1));
  mma<T>(sums, rounded, large(b0), large(b1));
  FOR(i, 4) c[i] += sums[i];
}

// sums[row][column] = rows[row] . columns[column]
template <int FEATURES>
__device__ inline void multiply_lines(Fragment<COLUMNS / 8>& sums, Tile<ROWS, FEATURES> rows,
                                      Tile<COLUMNS, FEATURES> columns) {
  const int lane = own_lane();
  FOR(j, COLUMNS / 8) FOR(i, 4) sums[j][i] = 0;
  FOR(step, (FEATURES + 2 * CHUNK - 1) / (2 * CHUNK)) {
    unsigned a[4], b[4];
    load_matrices(a, rows.chunk(threadIdx.x / 32 * 16 + lane % 16, 2 * step + lane / 16));
    FOR(j, COLUMNS / 16) {
      load_matrices(b, columns.chunk(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) + j * 2048);
      FOR(half, 2) multiply_add(sums[2 * j + half], a, b[2 * half], b[2 * half + 1]);
    }
  }
}

// sums[row][feature] += the sum of factors[row][column] * columns[column][feature]
template <int N, int FEATURES>
__device__ inline void mix_lines(Fragment<N>& sums, const Fragment<COLUMNS / 8>& factors,
                                 Tile<COLUMNS, FEATURES> columns) {
  const int lane = own_lane(), first = first_feature();
  const auto exists = [&](int feature) { return first == 0 || first + feature < FEATURES; };
  unsigned a[4], b[4];
  if constexpr (sizeof(T) == 2) {
    FOR(step, COLUMNS / 16) {
      FOR(i, 4) {
        const float* pair = factors[2 * step + i / 2] + i % 2 * 2;
        a[i] = pack_pair<T>(pair[0], pair[1]);
      }
      FOR(j, N / 2) if (exists(16 * j)) {
        load_matrices_transposed(b, columns.chunk(lane % 16, first / 8 + 2 * j + lane / 16) + step * 2048);
        FOR(half, 2) multiply_add(sums[2 * j + half], a, b[2 * half], b[2 * half + 1]);
      }
    }
  } else {
    // The terms of a step are reordered, so that each thread already holds its factors.
    FOR(step, COLUMNS / 8) {
      FOR(i, 4) a[i] = __float_as_uint(factors[step][i % 2 * 2 + i / 2]);
      FOR(j, N) if (exists(8 * j)) {
        FOR(i, 2) {
          const char* chunk = columns.chunk(own_column(0, i), first / 4 + 2 * j + lane / 16);
          b[i] = reinterpret_cast<const unsigned*>(chunk + step * 1024)[lane / 4 % 4];
        }
        multiply_add(sums[j], a, b[0], b[1]);
      }
    }
  }
}
