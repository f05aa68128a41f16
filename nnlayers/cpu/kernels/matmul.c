// y = a b, for BATCH matrices of ROWS by DEPTH and DEPTH by COLUMNS. A_BATCH, A_ROW, A_DEPTH and
// B_BATCH, B_DEPTH, B_COLUMN are their strides. A task packs one panel of b, SLAB rows at a time
// so that it stays in the second-level cache, and multiplies one of ROW_BLOCKS blocks of a by it.
// It prefetches a once in each STRETCH of the depth. A slab is whole stretches, or all the depth.
// With PAIRS, the depth and the strides of a count pairs of bfloat16.
#include "tile.h"
#if PAIRS
#include "pairs.h"
#endif

#define TILES CEIL_DIV(ROWS, TILE_ROWS)
#define PANELS CEIL_DIV(COLUMNS, PANEL)
#define PACKING_DEPTH 8

#if PACKS_A
// A tile would otherwise use a few bytes each of cache lines that evict one another.
TASK(pack_a) {
  const long strips = CEIL_DIV(DEPTH, PACKING_DEPTH);
  FOR_SHARE(item, BATCH * strips) {
    const long batch = item / strips, first = item % strips * PACKING_DEPTH;
    const real *a = (const real *)arrays[0] + batch * A_BATCH + first * A_DEPTH;
    real *packed = (real *)arrays[OUTPUT + 2] + (batch * TILES * DEPTH + first) * TILE_ROWS;
    for (long row = 0; row < ROWS; row += TILE_ROWS)
      for (long k = 0; k < LEFT(DEPTH, first, PACKING_DEPTH); k++) {
        real *to = packed + row * DEPTH + k * TILE_ROWS;
        const real *from = a + k * A_DEPTH + row;
        if (row + TILE_ROWS <= ROWS) copy_bytes(to, from, TILE_ROWS * sizeof *to);
        else FOR_ROWS(r) to[r] = from[min(r, ROWS % TILE_ROWS - 1)];
      }
  }
}
#endif

// The panel is `in_place` in b, or else `packed`.
INLINE void multiply_tile(void *const *arrays, long batch, long row, long column, long start,
                          const STORED *in_place, const real *packed) {
  const long height = LEFT(ROWS, row, TILE_ROWS), width = LEFT(COLUMNS, column, PANEL);
  const long depth = LEFT(DEPTH, start, SLAB);
  const real *left[TILE_ROWS];
#if PACKS_A
  const real *a = (const real *)arrays[OUTPUT + 2] + (batch * TILES * TILE_ROWS + row) * DEPTH;
  point_at_rows(left, a + start * TILE_ROWS, 1, TILE_ROWS);
#else
  const real *a = (const real *)arrays[0] + batch * A_BATCH + row * A_ROW;
  point_at_rows(left, a + start * A_DEPTH, A_ROW, height);
#endif
  real *y = (real *)arrays[OUTPUT] + (batch * ROWS + row) * COLUMNS + column;
  tile sums;
  clear_tile(sums);
  FOR_ROWS(r) FOR_VECTORS(v) prefetch(y + r * COLUMNS + v * LANES);
  for (long first = 0; first < depth; first += STRETCH) {
    // Rows may share a cache set, so the next tile's are fetched each at another depth.
    if (PACKS_A) FOR_ROWS(r) prefetch(left[0] + (first + 4 * STRETCH) * TILE_ROWS + r * STRETCH);
    else FOR_ROWS(r) prefetch_far(left[r] + TILE_ROWS * A_ROW + first + (r + 1) * STRETCH);
    const long count = DEPTH % STRETCH ? min(STRETCH, depth - first) : STRETCH;
#if !PAIRS  // GCC would spill their sums.
#pragma GCC unroll 4
#endif
    for (long i = 0; i < count; i++) {
      const long k = first + i;
      vec right[TILE_VECTORS];
      FOR_VECTORS(v) if (in_place) {
        if (LANES == 16) prefetch(in_place + (k + 8) * B_DEPTH + v * LANES);
        right[v] = load_stored(in_place + k * B_DEPTH + v * LANES);
      } else {
        if (LANES == 16) prefetch(packed + (k + 8) * PANEL + v * LANES);
        right[v] = load(packed + k * PANEL + v * LANES);
      }
      accumulate_row(sums, left, k * (PACKS_A ? TILE_ROWS : A_DEPTH), right);
    }
  }
  store_tile(y, COLUMNS, sums, height, width, SLAB < DEPTH && start);
  if (start + depth == DEPTH)
    for (long r = 0; r < height; r++)
      finish(arrays, y + r * COLUMNS, batch * ROWS + row + r, column, width);
}

TASK(multiply) {
  real *packed = (real *)arrays[OUTPUT + 1] + thread * SLAB * PANEL;
  FOR_SHARE(item, BATCH * ROW_BLOCKS * PANELS) {
    const long batch = item / (ROW_BLOCKS * PANELS), block = item / PANELS % ROW_BLOCKS;
    const long column = item % PANELS * PANEL, width = LEFT(COLUMNS, column, PANEL);
    // Packing pays only if several tiles read the panel.
    const bool in_place = !PAIRS && TILES <= 2 && B_COLUMN == 1 && width == PANEL;
    for (long start = 0; start < DEPTH; start += SLAB) {
      const STORED *b = (const STORED *)arrays[1] + batch * B_BATCH + column * B_COLUMN;
      b += (PAIRS ? 2 : 1) * start * B_DEPTH;
      const long depth = LEFT(DEPTH, start, SLAB);
      if (B_COLUMN != 1) pack_columns(packed, b, B_COLUMN, depth, width);
      else if (!in_place) pack_rows(packed, b, B_DEPTH, depth, width);
      for (long i = TILES * block / ROW_BLOCKS; i < TILES * (block + 1) / ROW_BLOCKS; i++)
        multiply_tile(arrays, batch, i * TILE_ROWS, column, start, in_place ? b : 0, packed);
    }
  }
}
