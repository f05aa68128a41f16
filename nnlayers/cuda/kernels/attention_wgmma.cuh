// The products of attention_mma.cuh on Hopper, where the four warps start them together. Their
// results are there only after `await_products`.

__device__ inline void publish_copies() { publish_shared(); }

template <typename... Results>
__device__ inline void await_products(Results&... results) {
  wait_for_products<0>();
  (pin(results), ...);
}

__device__ inline unsigned long long describe(const char* tile, int offset) {
  const unsigned long long origin = matrix_at(0, 1024);  // Only its low word moves.
  return origin >> 32 << 32 | shared_address(tile) / 16 + (unsigned(origin) + offset / 16);
}

#define NL_FOUR(mode, c) mode(c[0]), mode(c[1]), mode(c[2]), mode(c[3])
#define NL_WGMMA_OF(type, operands, mode, c, ...)                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {"                \
               "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "   \
               "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "  \
               operands ";"                                                                    \
               : NL_FOUR(mode, c[0]), NL_FOUR(mode, c[1]), NL_FOUR(mode, c[2]),                \
                 NL_FOUR(mode, c[3]), NL_FOUR(mode, c[4]), NL_FOUR(mode, c[5]),                \
                 NL_FOUR(mode, c[6]), NL_FOUR(mode, c[7]) : __VA_ARGS__)
#define NL_WGMMA(...)                                      \
  if constexpr (BFLOAT16) NL_WGMMA_OF("bf16", __VA_ARGS__); \
  else NL_WGMMA_OF("f16", __VA_ARGS__)

template <int FEATURES>
__device__ inline void multiply_lines(Fragment<COLUMNS / 8>& sums, Tile<ROWS, FEATURES> rows,
                                      Tile<COLUMNS, FEATURES> columns) {
  open_products();
  FOR(step, (FEATURES + 15) / 16) {
    const auto a = describe(rows.bytes, step / 4 * ROWS * 128 + step % 4 * 32);
    const auto b = describe(columns.bytes, step / 4 * COLUMNS * 128 + step % 4 * 32);
    if (step == 0) { NL_WGMMA("%32, %33, 0, 1, 1, 0, 0", "=f", sums, "l"(a), "l"(b)); }
    else { NL_WGMMA("%32, %33, 1, 1, 1, 0, 0", "+f", sums, "l"(a), "l"(b)); }
  }
  commit_products();
}

template <int N, int FEATURES>
__device__ inline void mix_lines(Fragment<N>& sums, const Fragment<COLUMNS / 8>& factors,
                                 Tile<COLUMNS, FEATURES> columns) {
  unsigned a[COLUMNS / 16][4];
  FOR(step, COLUMNS / 16) FOR(i, 4) {
    const float* pair = factors[2 * step + i / 2] + i % 2 * 2;
    a[step][i] = pack_pair<T>(pair[0], pair[1]);
    asm volatile("" : "+r"(a[step][i]) :: "memory");
  }
  pin(sums);
  open_products();
  FOR(step, COLUMNS / 16) FOR(j, N / 8) {
    // Past the last panel, that one is used again, for results that are not stored.
    const int panel = min(first_feature() / PANEL + j, columns.PANELS - 1);
    const auto b = describe(columns.bytes, (panel * COLUMNS + 16 * step) * 128);
    float (*c)[4] = sums + 8 * j;
    NL_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "+f", c, NL_FOUR("r", a[step]), "l"(b));
  }
  commit_products();
}
