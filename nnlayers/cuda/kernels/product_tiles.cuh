// What both products on tensor cores share: the order of the tiles, and what becomes of their sums.

constexpr int TILES_M = (M + TILE_M - 1) / TILE_M, TILES_N = (N + TILE_N - 1) / TILE_N;
constexpr int ROW_TILES = BATCHES * TILES_M, TILES = SPLITS * ROW_TILES * TILES_N;

// A stage holds one step of both operands. Lines along k make one box, and lines across it several.
constexpr int BOX_BYTES = DEPTH * LINE_BYTES;
constexpr int A_BOXES = A_ALONG_K ? 1 : TILE_M / DEPTH;
constexpr int B_BOXES = B_ALONG_K ? WINDOWS : (TILE_N + DEPTH - 1) / DEPTH;
constexpr int B_SIDE = B_ALONG_K ? TILE_N / WINDOWS : DEPTH;
constexpr int A_BYTES = TILE_M * LINE_BYTES;
constexpr int STAGE_BYTES = A_BYTES + (B_ALONG_K ? TILE_N * LINE_BYTES : B_BOXES * BOX_BYTES);

struct Tile {
  int split, batch, m, n, first_step, last_step;
};

// A tail may read the columns as two WINDOWS. A tile then holds the same columns of each, and this
// is the product's column at `within` the tile.
constexpr int WINDOW = N / WINDOWS, TILE_WINDOW = TILE_N / WINDOWS;

__device__ inline int column_of(Tile tile, int within) {
  return tile.n / WINDOWS + within / TILE_WINDOW * WINDOW + within % TILE_WINDOW;
}

// Tiles go down a BAND before they go across, so that those in work share operands in the cache.
__device__ inline Tile tile_at(unsigned number) {
  const unsigned split = number / (ROW_TILES * TILES_N), own = number % (ROW_TILES * TILES_N);
  const unsigned top = own / (BAND * TILES_N) * BAND, rest = own % (BAND * TILES_N);
  const bool whole = top + BAND <= ROW_TILES;
  constexpr unsigned LAST_BAND = ROW_TILES % BAND ? ROW_TILES % BAND : BAND;
  const unsigned column = whole ? rest / BAND : rest / LAST_BAND;
  const unsigned row = top + (whole ? rest % BAND : rest % LAST_BAND);
  const int batch = BATCHES > 1 ? row / TILES_M : 0;
  const long long steps = steps_of(batch);
  return {int(split), batch, int(row % TILES_M * TILE_M), int(column * TILE_N),
          SPLITS > 1 ? int(steps * split / SPLITS) : 0,
          int(SPLITS > 1 ? steps * (split + 1) / SPLITS : steps)};
}

#if IN_SHARES

// Stores a warp's sums for 16 rows from (m, n) of the tile on, in the share of its split.
template <int COUNT>
__device__ inline void put_sums(const float (&sums)[COUNT][4], Tile tile, int m, int n, char* shares) {
  const int lane = threadIdx.x % 32;
  float* share = reinterpret_cast<float*>(shares) + (long long)tile.split * SHARE;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const long long row = row_of(tile.batch, tile.m + m + lane / 4 + 8 * half);
    if (row < 0) continue;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int column = tile.n + n + 8 * i + lane % 4 * 2;
      float* at = share + row * RESULT_STRIDE_0 + (long long)column * RESULT_STRIDE_1;
      const float pair[] = {sums[i][2 * half], sums[i][2 * half + 1]};
      if constexpr (RESULT_STRIDE_1 == 1 && N % 2 == 0) {
        if (column < N) store_pack(at, pair);
      } else {
        if (column < N) at[0] = pair[0];
        if (column + 1 < N) at[RESULT_STRIDE_1] = pair[1];
      }
    }
  }
}

#else

// The sums pass through shared memory, from which the tail takes whole vectors of a row. The
// padding spreads a warp's eight rows over all banks.
constexpr int PITCH = (TILE_N + 8) * sizeof(T);

template <int COUNT>
__device__ inline void put_sums(const float (&sums)[COUNT][4], Tile, int m, int n, char* staged) {
  const int lane = threadIdx.x % 32;
  char* first = staged + (m + lane / 4) * PITCH + (n + lane % 4 * 2) * sizeof(T);
#pragma unroll
  for (int i = 0; i < 2 * COUNT; ++i) {
    const float pair[] = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    store_pack(reinterpret_cast<T*>(first + i % 2 * 8 * PITCH) + i / 2 * 8, pair);
  }
}

// The tail's threads stand ACROSS by DOWN on the tile, and move down it in passes.
constexpr int ACROSS = TILE_WINDOW / LANES, DOWN = TAIL_THREADS / ACROSS;
constexpr int PASSES = (TILE_M + DOWN - 1) / DOWN;

// Merges the states down each column into its top thread's, in the place of the staged sums.
template <typename Source>
__device__ inline void merge_down(States& own, int thread, char* staged, Source source) {
  static_assert(DOWN / 2 * ACROSS * sizeof(States) <= STAGED_BYTES);
  States* exchange = reinterpret_cast<States*>(staged);
  const int down = thread / ACROSS;
#pragma unroll 1
  for (int count = DOWN; count > 1; count = (count + 1) / 2) {
    const int gap = (count + 1) / 2;
    source.sync();
    if (down >= gap && down < count) exchange[thread - gap * ACROSS] = own;
    source.sync();
    if (down + gap < count) own.merge(exchange[thread]);
  }
}

// Runs the tail on each of this block's tiles. `source` has the hooks `begin`, `wait` for the staged
// sums, `end` and `sync`. To reduce over all rows, a block keeps to one column of tiles, and stores
// one part. To reduce over each STRETCH of rows, such as an image, it stores a part for each tile.
template <typename Source>
__device__ inline void run_tail(const unsigned long long* words, int thread, char* staged, Source source) {
  const int across = thread % ACROSS * LANES, down = thread / ACROSS;
  Tail tail(words);
  tail.reset();
  // So few threads cannot hide memory's latency, so each asks a batch ahead for what it will load.
  const auto prefetch_pass = [&](Tile tile, int pass) {
    const int m = pass * DOWN + down, column = column_of(tile, across);
    const int row = down < DOWN && m < TILE_M && column < WINDOW ? row_of(tile.batch, tile.m + m) : -1;
    if (row >= 0) tail.prefetch_row(row, column);
  };
  for (int number = blockIdx.x, turn = 0; number < TILES; number += gridDim.x, ++turn) {
    const Tile tile = tile_at(number);
    source.begin(tile);
    const int column = column_of(tile, across), top = STRETCH ? tile.m : 0;
    const bool active = (TAIL_THREADS % ACROSS == 0 || down < DOWN) && (N % TILE_N == 0 || column < WINDOW);
    tail.enter(top, active ? column : 0);
    const Tile next = tile_at(min(number + int(gridDim.x), TILES - 1));
#pragma unroll 1
    for (int first = 0; first < PASSES; first += BATCH) {
      int rows[BATCH];
      Tail::Row loaded[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int m = (first + i) * DOWN + down;
        rows[i] = active && m < TILE_M ? row_of(tile.batch, tile.m + m) : -1;
        if (rows[i] >= 0) loaded[i] = tail.load(rows[i], column);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        first + BATCH < PASSES ? prefetch_pass(tile, first + BATCH + i) : prefetch_pass(next, i);
      if (first == 0) source.wait(turn);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const T* line = reinterpret_cast<const T*>(staged + ((first + i) * DOWN + down) * PITCH);
        if (rows[i] < 0) continue;
        Pack<T, LANES> sums[WINDOWS];
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) sums[w] = load_pack<LANES>(line + w * TILE_WINDOW + across);
        tail.finish(rows[i], column, sums, loaded[i]);
      }
    }
#if REDUCES
    if (STRETCH || number + gridDim.x >= TILES) {
      merge_down(tail, thread, staged, source);
      const int part = STRETCH ? top % (STRETCH ? STRETCH : 1) / TILE_M : blockIdx.x / TILES_N;
      if (down == 0 && active) tail.store_states(part, top, column);
      tail.reset();
    }
#endif
    source.end();
  }
}

#endif
