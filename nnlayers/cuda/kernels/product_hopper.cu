// A product on Hopper. One thread fetches the operands into a ring of stages, two warpgroups
// multiply half of a tile each, and the other warps run the tail on the tile before.

constexpr int MULTIPLIERS = 2, SLABS = TILE_M / MULTIPLIERS / 64;
constexpr int STAGED_AT = STAGES * STAGE_BYTES;

struct Barriers {
  unsigned first;
  __device__ unsigned filled(int stage) const { return first + 8 * stage; }
  __device__ unsigned emptied(int stage) const { return filled(STAGES + stage); }
  __device__ unsigned staged() const { return filled(2 * STAGES); }
  __device__ unsigned finished() const { return filled(2 * STAGES + 1); }
};

struct Ring {
  int stage = 0, lap = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, ++lap;
  }
};

__device__ inline void fetch_a(unsigned target, const TensorMap& map, unsigned barrier, Box box) {
#if GATHERS
  const Window window = window_at(box.line);
  fetch_pixels<HAS_DEPTH>(target, map, barrier, box.inner, window.image, window.start, SHIFT[box.layer]);
#else
  fetch_box(target, map, barrier, box.inner, box.line, box.layer);
#endif
}

__device__ inline void fetch_tiles(const TensorMap& a, const TensorMap& b, unsigned stages, Barriers barriers) {
  Ring ring;
  for (int number = blockIdx.x; number < TILES; number += gridDim.x) {
    const Tile tile = tile_at(number);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.last_step; ++step, ring.advance()) {
      const unsigned target = stages + ring.stage * STAGE_BYTES, filled = barriers.filled(ring.stage);
      wait_for_phase(barriers.emptied(ring.stage), ring.lap - 1);
      arrive_expecting(filled, STAGE_BYTES);
#pragma unroll
      for (int i = 0; i < A_BOXES; ++i)
        fetch_a(target + i * BOX_BYTES, a, filled, a_box(tile.batch, tile.m + i * DEPTH, step));
#pragma unroll
      for (int i = 0; i < B_BOXES; ++i) {
        const Box box = b_box(tile.batch, column_of(tile, i * B_SIDE), step);
        fetch_box(target + A_BYTES + i * B_SIDE * LINE_BYTES, b, filled, box.inner, box.line, box.layer);
      }
    }
  }
}

__device__ inline void multiply_tiles(int group, unsigned stages, Barriers barriers, char* results) {
  // One instruction takes 32 bytes of a line along k, or 16 lines across it.
  constexpr int A_QUARTER = A_ALONG_K ? 2 : LINE_BYTES, B_QUARTER = B_ALONG_K ? 2 : LINE_BYTES;
  const int thread = threadIdx.x % GROUP_THREADS;
  float sums[SLABS][TILE_N / 8][4];
  Ring ring;
  for (int number = blockIdx.x, turn = 0; number < TILES; number += gridDim.x, ++turn) {
    const Tile tile = tile_at(number);
    int previous = 0;
#pragma unroll 1
    for (int step = tile.first_step; step < tile.last_step; ++step, ring.advance()) {
      const unsigned stage = stages + ring.stage * STAGE_BYTES;
      const auto a = matrix_at(stage + group * SLABS * 64 * LINE_BYTES, BOX_BYTES);
      const auto b = matrix_at(stage + A_BYTES, BOX_BYTES);
      wait_for_phase(barriers.filled(ring.stage), ring.lap);
      open_products();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
          wgmma(sums[slab], a + slab * 4 * LINE_BYTES + quarter * A_QUARTER, b + quarter * B_QUARTER,
                quarter || step > tile.first_step);
      commit_products();
      wait_for_products<1>();
      if (step > tile.first_step && thread == 0) arrive(barriers.emptied(previous));
      previous = ring.stage;
    }
    wait_for_products<0>();
    const bool has_steps = !HAS_EMPTY_BATCH || tile.last_step > tile.first_step;
    if (has_steps && thread == 0) arrive(barriers.emptied(previous));
    if (!IN_SHARES) wait_for_phase(barriers.finished(), turn - 1);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int m = (group * SLABS + slab) * 64 + thread / 32 * 16;
      const float zeros[TILE_N / 8][4] = {};
      pin(sums[slab]);
      if (has_steps) put_sums(sums[slab], tile, m, 0, results);
      else put_sums(zeros, tile, m, 0, results);
    }
    if (!IN_SHARES) arrive(barriers.staged());
  }
}

struct StagedSums {
  Barriers barriers;
  __device__ void begin(Tile) const {}
  __device__ void wait(int turn) const { wait_for_phase(barriers.staged(), turn); }
  __device__ void end() const { arrive(barriers.finished()); }
  __device__ void sync() const { sync_some_threads<1, TAIL_THREADS>(); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    product(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
            const __grid_constant__ Words<WORDS> words) {
  char* shared = dynamic_shared();
  const unsigned stages = shared_address(shared);
  const Barriers barriers = {stages + BARRIERS_AT};
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      start_barrier(barriers.filled(stage), 1);
      start_barrier(barriers.emptied(stage), MULTIPLIERS);
    }
    if (!IN_SHARES) {
      start_barrier(barriers.staged(), MULTIPLIERS * GROUP_THREADS);
      start_barrier(barriers.finished(), TAIL_THREADS);
    }
    publish_shared();
  }
  __syncthreads();

  // The shuffle tells the compiler that a whole warp takes the same branch.
  const int warp = __shfl_sync(0xffffffffu, threadIdx.x / 32, 0), group = warp / 4;
  if (group < MULTIPLIERS) {
    trade_registers<REGISTERS_0, REGISTERS_1>();
    multiply_tiles(group, stages, barriers, IN_SHARES ? (char*)words.at[0] : shared + STAGED_AT);
  } else {
    trade_registers<REGISTERS_0, REGISTERS_2>();
    const int tail_thread = threadIdx.x - (THREADS - TAIL_THREADS);
    if (warp == 4 * MULTIPLIERS) {
      if (threadIdx.x % 32 == 0) fetch_tiles(a, b, stages, barriers);
    } else {
#if !IN_SHARES
      run_tail(words.at, tail_thread, shared + STAGED_AT, StagedSums{barriers});
#endif
    }
  }
}
