// BATCHES products of (M, K) by (K, N), whose elements the caller fetches and stores.
// A block owns a TILE_M by TILE_N tile of one batch, and one of SPLITS ranges of K. A thread owns
// 4 by 4 results, for one of SLICES slices of each TILE_K step. Every sum has a fixed order.

constexpr int TILE_THREADS = TILE_M * TILE_N / 16, SLICES = THREADS / TILE_THREADS;
constexpr int PADDING = 4;  // Keeps rows aligned, and spreads a column over the banks.

struct Element {
  Index offset;
  bool exists;  // Otherwise it counts as 0.
};

// One operand's tile on its way to shared memory. Each access takes LANES neighbours: along k if
// ALONG_K, and else along the tile's side. Along k, only runs of 8 are fetched by neighbouring
// threads, so that a warp's stores fall in different banks.
template <int SIDE, bool ALONG_K, int LANES>
struct Fetcher {
  static constexpr int PACKS = SIDE * TILE_K / LANES, COUNT = (PACKS + THREADS - 1) / THREADS;
  Pack<T, LANES> held[COUNT];
  bool present[COUNT];

  __device__ static unsigned element(int i) { return (threadIdx.x % THREADS + i * THREADS) * LANES; }
  __device__ static int side(int i) { return (ALONG_K ? element(i) / 8 : element(i)) % SIDE; }
  __device__ static int depth(int i) {
    return ALONG_K ? element(i) / (8 * SIDE) * 8 + element(i) % 8 : element(i) / SIDE;
  }
  __device__ static bool in_tile(int i) { return PACKS % THREADS == 0 || element(i) < SIDE * TILE_K; }

  // Every load is made, from offset 0 if need be, so that none waits behind a branch.
  template <typename Locate>
  __device__ void fetch(const T* array, Count first, Count limit, Count k, Locate locate) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Element found = locate(first + side(i), k + depth(i));
      present[i] = found.exists & in_tile(i) & (limit % SIDE == 0 | first + side(i) < limit) &
                   (K % TILE_K == 0 | k + depth(i) < K);
      held[i] = load_pack<LANES>(array + (present[i] ? found.offset : 0));
    }
  }

  __device__ void share(real* tile) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (!in_tile(i)) continue;
      real values[LANES];
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) values[lane] = present[i] ? real(held[i].at[lane]) : 0;
      real* first = tile + depth(i) * (SIDE + PADDING) + side(i);
      if constexpr (ALONG_K) scatter_pack(first, values, SIDE + PADDING);
      else store_pack(first, values);
    }
  }
};

// in_a(batch, m, k) and in_b(batch, n, k) give an Element, and may be asked for one past the end.
// store(batch, split, m, n, value) takes a result.
template <bool A_ALONG_K, bool B_ALONG_K, typename A, typename B, typename Store>
__device__ inline void tiled_product(const T* a, A in_a, const T* b, B in_b, Store store) {
  constexpr int A_SIZE = TILE_K * (TILE_M + PADDING), B_SIZE = TILE_K * (TILE_N + PADDING);
  constexpr int RESULTS = THREADS * 16;
  __shared__ __align__(16) real shared[A_SIZE + B_SIZE > RESULTS ? A_SIZE + B_SIZE : RESULTS];
  const Count TILES_M = (M + TILE_M - 1) / TILE_M, TILES_N = (N + TILE_N - 1) / TILE_N;
  const Count RANGE = ((K + TILE_K - 1) / TILE_K + SPLITS - 1) / SPLITS * TILE_K;

  const Count first_n = blockIdx.x % TILES_N * TILE_N;
  const Count first_m = blockIdx.x / TILES_N % TILES_M * TILE_M;
  const Count batch = blockIdx.x / TILES_N / TILES_M % BATCHES;
  const Count split = SPLITS > 1 ? blockIdx.x / TILES_N / TILES_M / BATCHES : 0;
  const Count end = (split + 1) * RANGE < K ? (split + 1) * RANGE : K;
  const int slice = threadIdx.x / TILE_THREADS;
  const int row = threadIdx.x % TILE_THREADS / (TILE_N / 4) * 4;
  const int column = threadIdx.x % (TILE_N / 4) * 4;

  Fetcher<TILE_M, A_ALONG_K, LANES_0> next_a;
  Fetcher<TILE_N, B_ALONG_K, LANES_1> next_b;
  const auto fetch = [&](Count k) {
    next_a.fetch(a, first_m, M, k, [&](Count m, Count k) { return in_a(batch, m, k); });
    next_b.fetch(b, first_n, N, k, [&](Count n, Count k) { return in_b(batch, n, k); });
  };

  real total[4][4] = {};
  fetch(split * RANGE);
#pragma unroll 1
  for (Count k = split * RANGE; k < end; k += TILE_K) {
    next_a.share(shared);
    next_b.share(shared + A_SIZE);
    __syncthreads();
    if (k + TILE_K < end) fetch(k + TILE_K);
#pragma unroll
    for (int step = 0; step < TILE_K / SLICES; ++step) {
      const int depth = step * SLICES + slice;
      const auto left = load_pack<4>(shared + depth * (TILE_M + PADDING) + row);
      const auto right = load_pack<4>(shared + A_SIZE + depth * (TILE_N + PADDING) + column);
#pragma unroll
      for (int i = 0; i < 16; ++i) total[i / 4][i % 4] += left.at[i / 4] * right.at[i % 4];
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < 4; ++i)
    store_pack(shared + (slice * TILE_M + row + i) * TILE_N + column, total[i]);
  __syncthreads();
#pragma unroll
  for (int first = 0; first < TILE_M * TILE_N; first += THREADS) {
    const int at = first + threadIdx.x;
    const Count m = first_m + at / TILE_N, n = first_n + at % TILE_N;
    if (at >= TILE_M * TILE_N || m >= M || n >= N) continue;
    real value = 0;
#pragma unroll
    for (int part = 0; part < SLICES; ++part) value += shared[part * TILE_M * TILE_N + at];
    store(batch, split, m, n, value);
  }
}
