// The heart of every product: TILE_ROWS by TILE_VECTORS sums that stay in registers. The left
// operand is read where it lies, a scalar at a time. The right one is packed into panels, whose
// rows are as wide as a tile.
#pragma once
#ifndef STORED
#define STORED real
#endif
#include "stored.h"

#define PANEL (TILE_VECTORS * LANES)
#define FOR_ROWS(r) UNROLLED for (int r = 0; r < TILE_ROWS; r++)
#define FOR_VECTORS(v) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

typedef vec tile[TILE_ROWS][TILE_VECTORS];

INLINE void clear_tile(tile sums) { FOR_ROWS(r) FOR_VECTORS(v) sums[r][v] = (vec){0}; }

// sums[r] += left[r][at] * row
INLINE void accumulate_row(tile sums, const real *const left[TILE_ROWS], long at,
                           const vec row[TILE_VECTORS]) {
  FOR_ROWS(r) {
    const real scalar = left[r][at];
    FOR_VECTORS(v) sums[r][v] += scalar * row[v];
  }
}

INLINE void accumulate(tile sums, const real *const left[TILE_ROWS], long at, const real *right) {
  vec row[TILE_VECTORS];
  FOR_VECTORS(v) row[v] = load(right + v * LANES);
  accumulate_row(sums, left, at, row);
}

// Pointers to `height` rows. A tile that hangs over the edge computes the last one again.
INLINE void point_at_rows(const real *rows[TILE_ROWS], const real *first, long stride,
                          long height) {
  FOR_ROWS(r) rows[r] = first + min(r, height - 1) * stride;
}

// Stores one row's first `width` sums, or adds them to what is there.
INLINE void store_row(real *to, const vec sums[TILE_VECTORS], long width, bool adds) {
  FOR_VECTORS(v) {
    real *at = to + v * LANES;
    const long count = width - v * LANES;
    store_first(at, adds ? sums[v] + load_first(at, count) : sums[v], count);
  }
}

INLINE void store_tile(real *to, long stride, tile sums, long height, long width, bool adds) {
  FOR_ROWS(r) if (r < height) store_row(to + r * stride, sums[r], width, adds);
}

// to[r][j] = sum of left[r * row_step + k * depth_step] * panel[k][j], for operands in the cache.
INLINE void multiply_panel(real *to, long stride, const real *left, long row_step, long depth_step,
                           const real *panel, long height, long width, long depth, bool adds) {
  for (long row = 0; row < height; row += TILE_ROWS) {
    const real *rows[TILE_ROWS];
    const long count = __builtin_constant_p(height) ? LEFT(height, row, TILE_ROWS) : height - row;
    point_at_rows(rows, left + row * row_step, row_step, count);
    tile sums;
    clear_tile(sums);
    for (long k = 0; k < depth; k++) accumulate(sums, rows, k * depth_step, panel + k * PANEL);
    if (adds) store_tile(to + row * stride, stride, sums, count, width, 1);
    else store_tile(to + row * stride, stride, sums, count, width, 0);
  }
}

// panel[k][j] = from[k * stride + j], for k < `depth` and j < `width`, and zeros to the right.
INLINE void pack_rows(real *panel, const STORED *from, long stride, long depth, long width) {
  for (long k = 0; k < depth; k++) FOR_VECTORS(v) {
    prefetch(from + (k + 16) * stride + v * LANES);
    store(panel + k * PANEL + v * LANES,
          load_first_stored(from + k * stride + v * LANES, width - v * LANES));
  }
}

// panel[k][j] = from[j * stride + k], likewise.
static inline void pack_columns(real *panel, const STORED *from, long stride, long depth,
                                long width) {
  for (long j = 0; j < PANEL; j += LANES)
    for (long k = 0; k < depth; k += LANES) {
      vec columns[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) {
        const STORED *column = from + (j + i) * stride + k;
        prefetch_far(column + LANES * stride);
        columns[i] = j + i < width ? load_first_stored(column, depth - k) : (vec){0};
      }
      transpose(columns);
      UNROLLED for (int i = 0; i < LANES; i++)
        if (k + i < depth) store(panel + (k + i) * PANEL + j, columns[i]);
    }
}
