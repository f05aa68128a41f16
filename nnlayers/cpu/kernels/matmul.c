// y = a b, for BATCH matrices of ROWS by DEPTH and DEPTH by COLUMNS. A_BATCH, A_ROW, A_DEPTH and
// B_BATCH, B_DEPTH, B_COLUMN are their strides. An item of work is one of ROW_BLOCKS blocks of a
// and one of PANEL_GROUPS groups of b's panels. It packs each panel SLAB rows at a time, so that it
// stays in the second-level cache, and the group's panels share that slab of the block.
// With PACKS_A, a is packed too: all of it first, or with PACKS_SLABS each slab when it is needed.
// It prefetches a once in each STRETCH of the depth. A slab is whole stretches, or all the depth.
// With PAIRS, the depth and the strides of a count pairs of bfloat16.
#include "tile.h"
#if PAIRS
#include "pairs.h"
#endif

#define TILES CEIL_DIV(ROWS, TILE_ROWS)
#define PANELS CEIL_DIV(COLUMNS, PANEL)
#define PACKING_DEPTH 8

#define BLOCK_ROWS (CEIL_DIV(TILES, ROW_BLOCKS) * TILE_ROWS)

// Packs one strip of the depth for the rows from `top` to `bottom`, into tiles that are `pitch`
// deep. A tile would otherwise use a few bytes each of cache lines that evict one another.
INLINE void pack_strip(real *packed, long pitch, const real *a, long top, long bottom, long depth) {
  for (long row = top; row < bottom; row += TILE_ROWS)
    for (long k = 0; k < min(depth, PACKING_DEPTH); k++) {
      real *to = packed + (row - top) * pitch + k * TILE_ROWS;
      const real *from = a + k * A_DEPTH + row;
      if (PACKS_SLABS) prefetch_far(from + PACKING_DEPTH * A_DEPTH);
      if (row + TILE_ROWS <= ROWS) copy_bytes(to, from, TILE_ROWS * sizeof *to);
      else FOR_ROWS(r) to[r] = from[min(r, ROWS % TILE_ROWS - 1)];
    }
}

#if PACKS_A && !PACKS_SLABS
TASK(pack_a) {
  const long strips = CEIL_DIV(DEPTH, PACKING_DEPTH);
  FOR_SHARE(item, BATCH * strips) {
    const long batch = item / strips, first = item % strips * PACKING_DEPTH;
    const real *a = (const real *)arrays[0] + batch * A_BATCH + first * A_DEPTH;
    real *packed = (real *)arrays[OUTPUT + 2] + (batch * TILES * DEPTH + first) * TILE_ROWS;
    pack_strip(packed, DEPTH, a, 0, ROWS, DEPTH - first);
  }
}
#endif

// Where a slab of the rows from `top` to `bottom` starts, once it is packed if it needs to be.
INLINE const real *slab_of_a(void *const *arrays, long thread, long batch, long top, long bottom,
                             long start) {
  const real *a = (const real *)arrays[0] + batch * A_BATCH + start * A_DEPTH;
  real *packed = arrays[OUTPUT + 2];
  if (!PACKS_A) return a + top * A_ROW;
  if (!PACKS_SLABS) return packed + (batch * TILES * TILE_ROWS + top) * DEPTH + start * TILE_ROWS;
  packed += thread * BLOCK_ROWS * SLAB;
  const long depth = LEFT(DEPTH, start, SLAB);
  for (long k = 0; k < depth; k += PACKING_DEPTH)
    pack_strip(packed + k * TILE_ROWS, SLAB, a + k * A_DEPTH, top, bottom, depth - k);
  return packed;
}
#define SLAB_ROW (PACKS_SLABS ? SLAB : PACKS_A ? DEPTH : A_ROW)

// The panel is `in_place` in b, or else `packed`.
INLINE void multiply_tile(void *const *arrays, long batch, long row, long column, long start,
                          const real *a, const STORED *in_place, const real *packed) {
  const long height = LEFT(ROWS, row, TILE_ROWS), width = LEFT(COLUMNS, column, PANEL);
  const long depth = LEFT(DEPTH, start, SLAB);
  const real *left[TILE_ROWS];
  if (PACKS_A) point_at_rows(left, a, 1, TILE_ROWS);
  else point_at_rows(left, a, A_ROW, height);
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

INLINE void multiply_block(void *const *arrays, real *packed, const real *a, long batch, long top,
                           long bottom, long column, long start) {
  const long width = LEFT(COLUMNS, column, PANEL), depth = LEFT(DEPTH, start, SLAB);
  // Packing pays only if several tiles read the panel.
  const bool in_place = !PAIRS && TILES <= 2 && B_COLUMN == 1 && width == PANEL;
  const STORED *b = (const STORED *)arrays[1] + batch * B_BATCH + column * B_COLUMN;
  b += (PAIRS ? 2 : 1) * start * B_DEPTH;
  if (B_COLUMN != 1) pack_columns(packed, b, B_COLUMN, depth, width);
  else if (!in_place) pack_rows(packed, b, B_DEPTH, depth, width);
  for (long row = top; row < bottom; row += TILE_ROWS, a += TILE_ROWS * SLAB_ROW)
    multiply_tile(arrays, batch, row, column, start, a, in_place ? b : 0, packed);
}

TASK(multiply) {
  real *packed = (real *)arrays[OUTPUT + 1] + thread * SLAB * PANEL;
  FOR_SHARE(item, BATCH * ROW_BLOCKS * PANEL_GROUPS) {
    const long batch = item / (ROW_BLOCKS * PANEL_GROUPS), group = item % PANEL_GROUPS;
    const long block = item / PANEL_GROUPS % ROW_BLOCKS;
    const long top = TILES * block / ROW_BLOCKS * TILE_ROWS;
    const long bottom = TILES * (block + 1) / ROW_BLOCKS * TILE_ROWS;
    for (long start = 0; start < DEPTH; start += SLAB) {
      const real *a = slab_of_a(arrays, thread, batch, top, bottom, start);
      for (long i = PANELS * group / PANEL_GROUPS; i < PANELS * (group + 1) / PANEL_GROUPS; i++)
        multiply_block(arrays, packed, a, batch, top, bottom, i * PANEL, start);
    }
  }
}
