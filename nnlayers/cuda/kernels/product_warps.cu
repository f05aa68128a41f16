// A product on the tensor cores of any GPU from sm_80 on, whatever its operands' alignment. All
// threads copy a few steps ahead, each warp multiplies a part of the tile, and all run the tail.

constexpr int WARP_N = 32, WARPS_N = TILE_N / WARP_N, WARP_M = TILE_M / (THREADS / 32 / WARPS_N);
constexpr int VECTOR = 16 / sizeof(T);

// The start of a line, which may be padding.
struct Line {
  Index offset;
  bool exists;
};

__device__ inline Line a_line(int line, int layer) {
#if GATHERS
  const Window window = window_at(line);
  const int z = window.start[0] + SHIFT[layer][0], y = window.start[1] + SHIFT[layer][1];
  const int x = window.start[2] + SHIFT[layer][2];
  const bool inside = (unsigned(z) < FRAME_0) & (unsigned(y) < FRAME_1) & (unsigned(x) < FRAME_2);
  return {(((Index(window.image) * FRAME_0 + z) * FRAME_1 + y) * FRAME_2 + x) * A_INNER,
          inside && line < A_LINES};
#else
  return {Index(line) * A_LINE_STRIDE + Index(layer) * A_LAYER_STRIDE, line < A_LINES};
#endif
}

__device__ inline Line b_line(int line, int layer) {
  return {Index(line) * B_LINE_STRIDE + Index(layer) * B_LAYER_STRIDE, line < B_LINES};
}

// Where a line's vector of 16 bytes lies, so that eight lines' vectors use all banks.
__device__ inline int swizzled(int line, int vector) { return line * LINE_BYTES + (vector ^ line % 8) * 16; }

template <int LINES, int INNER, bool ALIGNED, typename LineAt>
__device__ inline void copy_box(char* target, const T* array, Box box, LineAt line_at) {
  const int vector = threadIdx.x % 8, inner = box.inner + vector * VECTOR;
#pragma unroll
  for (int pass = 0; pass < LINES / (THREADS / 8); ++pass) {
    const int own = pass * (THREADS / 8) + threadIdx.x / 8;
    const Line line = line_at(box.line + own, box.layer);
    char* at = target + swizzled(own, vector);
    if constexpr (ALIGNED) {
      const bool exists = line.exists && inner < INNER;
      copy_async(at, array + (exists ? line.offset + inner : 0), exists);
    } else {
      Pack<T, VECTOR> pack;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        pack.at[i] = line.exists && inner + i < INNER ? array[line.offset + inner + i] : T{};
      copy_pack<T, VECTOR>(at, &pack);
    }
  }
}

// Sixteen rows or columns from `first` on, by a quarter of a step, in the order of mma's `a`.
template <bool ALONG_K>
__device__ inline void load_fragment(unsigned (&words)[4], const char* operand, int first, int quarter) {
  const int lane = threadIdx.x % 32;
  const char* box = operand + first / DEPTH * BOX_BYTES;
  if constexpr (ALONG_K) {
    load_matrices(words, operand + swizzled(first + lane % 16, 2 * quarter + lane / 16));
  } else if constexpr (sizeof(T) == 2) {
    const int k = 16 * quarter + lane / 16 * 8 + lane % 8;
    load_matrices_transposed(words, box + swizzled(k, first % DEPTH / 8 + lane / 8 % 2));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = 8 * quarter + i / 2 * 4 + lane % 4, across = first % DEPTH + i % 2 * 8 + lane / 4;
      words[i] = reinterpret_cast<const unsigned*>(box + swizzled(k, across / 4))[across % 4];
    }
  }
  if constexpr (sizeof(T) == 4)
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = round_to_tf32(__uint_as_float(words[i]));
}

struct Multiplier {
  const T *a, *b;
  char *stages, *results;

  __device__ void copy_step(Tile tile, int step, int stage) const {
    if (step < tile.last_step) {
      char* target = stages + stage * STAGE_BYTES;
#pragma unroll
      for (int i = 0; i < A_BOXES; ++i)
        copy_box<A_ALONG_K ? TILE_M : DEPTH, A_INNER, A_ALIGNED>(
            target + i * BOX_BYTES, a, a_box(tile.batch, tile.m + i * DEPTH, step), a_line);
#pragma unroll
      for (int i = 0; i < B_BOXES; ++i)
        copy_box<B_SIDE, B_INNER, B_ALIGNED>(target + A_BYTES + i * B_SIDE * LINE_BYTES, b,
                                             b_box(tile.batch, column_of(tile, i * B_SIDE), step), b_line);
    }
    commit_copies();
  }

  __device__ void begin(Tile tile) const {
    const int m = threadIdx.x / 32 / WARPS_N * WARP_M, n = threadIdx.x / 32 % WARPS_N * WARP_N;
    float sums[WARP_M / 16][WARP_N / 8][4] = {};
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i) copy_step(tile, tile.first_step + i, i);
#pragma unroll 1
    for (int step = tile.first_step, stage = 0; step < tile.last_step; ++step, stage = (stage + 1) % STAGES) {
      wait_for_copies<STAGES - 2>();
      sync();
      copy_step(tile, step + STAGES - 1, (stage + STAGES - 1) % STAGES);
      const char* operands = stages + stage * STAGE_BYTES;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        unsigned left[4], right[WARP_N / 16][4];
#pragma unroll
        for (int j = 0; j < WARP_N / 16; ++j)
          load_fragment<B_ALONG_K>(right[j], operands + A_BYTES, n + 16 * j, quarter);
#pragma unroll
        for (int i = 0; i < WARP_M / 16; ++i) {
          load_fragment<A_ALONG_K>(left, operands, m + 16 * i, quarter);
#pragma unroll
          for (int j = 0; j < WARP_N / 8; ++j)
            mma<T>(sums[i][j], left, right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
        }
      }
    }
    sync();  // The sums take the operands' place.
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) put_sums(sums[i], tile, m + 16 * i, n, results);
    if (!IN_SHARES) sync();
  }

  __device__ void wait(int) const {}
  __device__ void end() const { sync(); }
  __device__ void sync() const { __syncthreads(); }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    product(const T* a, const T* b, const __grid_constant__ Words<WORDS> words) {
  char* shared = dynamic_shared();
#if IN_SHARES
  const Multiplier multiplier = {a, b, shared, (char*)words.at[0]};
  for (int number = blockIdx.x; number < TILES; number += gridDim.x) multiplier.begin(tile_at(number));
#else
  run_tail(words.at, threadIdx.x, shared, Multiplier{a, b, shared, shared});
#endif
}
