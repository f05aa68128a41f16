// Products of two bfloat16 operands with AVX-512's vdpbf16ps, which multiplies two neighbours along
// the depth at once. Such a pair takes the place of one `real`, in a and in the panels.
#pragma once
#include "tile.h"

typedef int pair __attribute__((may_alias, aligned(2)));

// As `accumulate_row`.
INLINE void accumulate_pairs(tile sums, const real *const left[TILE_ROWS], long at,
                             const vec row[TILE_VECTORS]) {
  FOR_ROWS(r) {
    const wholes pairs = (wholes){0} + *(const pair *)(left[r] + at);
    FOR_VECTORS(v) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums[r][v]) : "v"(pairs), "v"(row[v]));
  }
}

// As `pack_rows`, for `depth` pairs of rows.
INLINE void pack_row_pairs(real *panel, const bfloat16 *from, long stride, long depth, long width) {
  for (long k = 0; k < depth; k++) FOR_VECTORS(v) {
    const bfloat16 *even = from + 2 * k * stride + v * LANES, *odd = even + stride;
    prefetch(even + 16 * stride), prefetch(odd + 16 * stride);
    const words low = (words)load_first_bfloat16(even, width - v * LANES) >> 16;
    const words high = (words)load_first_bfloat16(odd, width - v * LANES);
    store(panel + k * PANEL + v * LANES, (vec)(low | high));
  }
}

// As `pack_columns`, whose pairs lie together already.
static inline void pack_column_pairs(real *panel, const bfloat16 *from, long stride, long depth,
                                     long width) {
  for (long j = 0; j < PANEL; j += LANES)
    for (long k = 0; k < depth; k += LANES) {
      vec columns[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) {
        const bfloat16 *column = from + (j + i) * stride + 2 * k;
        prefetch_far(column + LANES * stride);
        columns[i] = j + i < width ? load_first((const real *)column, depth - k) : (vec){0};
      }
      transpose(columns);
      UNROLLED for (int i = 0; i < LANES; i++)
        if (k + i < depth) store(panel + (k + i) * PANEL + j, columns[i]);
    }
}

#define accumulate_row accumulate_pairs
#define pack_rows pack_row_pairs
#define pack_columns pack_column_pairs
