// y = a b, as in matmul.c, where a has few rows and both operands are contiguous along the depth.
// Each result is a dot product, so b is read once, in the order of its memory, and never packed.
// A task owns strips of LANES columns, and keeps the sums of GROUP columns in registers at a time.
#include "stored.h"

#define STRIPS CEIL_DIV(COLUMNS, LANES)
#define FOR_ROWS(r) UNROLLED for (int r = 0; r < ROWS; r++)
#define FOR_GROUP(j) UNROLLED for (int j = 0; j < GROUP; j++)

// Lane i is the sum of the lanes of parts[i]. It spoils `parts`.
INLINE vec sum_each(vec parts[LANES]) {
  UNROLLED for (int half = LANES / 2; half; half /= 2)
    UNROLLED for (int i = 0; i < half; i++)
      parts[i] = shuffle(parts[i], parts[i + half], LOW_HALVES) +
                 shuffle(parts[i], parts[i + half], HIGH_HALVES);
  return parts[0];
}

INLINE void accumulate(vec sums[ROWS][GROUP], const real *a, const STORED *const columns[GROUP],
                       long k, long count) {
  vec right[GROUP];
  FOR_GROUP(j) {
    // The next group, in the order of memory, which the processor's own prefetcher then follows.
    prefetch(columns[0] + GROUP * (B_COLUMN + k) + j * LANES);
    right[j] = load_first_stored(columns[j] + k, count);
  }
  FOR_ROWS(r) {
    const vec left = load_first(a + r * A_ROW + k, count);
    FOR_GROUP(j) sums[r][j] += left * right[j];
  }
}

TASK(multiply) {
  FOR_SHARE(item, BATCH * STRIPS) {
    const long batch = item / STRIPS, column = item % STRIPS * LANES;
    const long width = LEFT(COLUMNS, column, LANES);
    const real *a = (const real *)arrays[0] + batch * A_BATCH;
    const STORED *b = (const STORED *)arrays[1] + batch * B_BATCH + column * B_COLUMN;
    vec parts[ROWS][LANES];
    ROLLED for (long first = 0; first < LANES; first += GROUP) {
      // A strip that hangs over the edge computes the last column again.
      const STORED *columns[GROUP];
      FOR_GROUP(j) columns[j] = b + min(first + j, width - 1) * B_COLUMN;
      vec sums[ROWS][GROUP];
      FOR_ROWS(r) FOR_GROUP(j) sums[r][j] = (vec){0};
      for (long k = 0; k + LANES <= DEPTH; k += LANES) accumulate(sums, a, columns, k, LANES);
      if (DEPTH % LANES) accumulate(sums, a, columns, DEPTH / LANES * LANES, DEPTH % LANES);
      FOR_ROWS(r) FOR_GROUP(j) parts[r][first + j] = sums[r][j];
    }
    for (long r = 0; r < ROWS; r++) {
      real *y = (real *)arrays[OUTPUT] + (batch * ROWS + r) * COLUMNS + column;
      store_first(y, sum_each(parts[r]), width);
      finish(arrays, y, batch * ROWS + r, column, width);
    }
  }
}
