// A shortcut that reorders or skips products is right only for finite values. These tell a kernel
// when to take the long way, on which inf and NaN reach exactly what they do in the reference.
#pragma once
#include "vector.h"

#define RARELY static __attribute__((noinline, unused))

INLINE bool is_finite(vec value) {
  const wholes wrong = (wholes)(value - value != 0);
  whole any = 0;
  for (int lane = 0; lane < LANES; lane++) any |= wrong[lane];
  return !any;
}

INLINE bool are_finite(const real *values, long count) {
  vec zeros[4] = {0};
  long i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES)
    UNROLLED for (int v = 0; v < 4; v++) zeros[v] += load(values + i + v * LANES) * 0;
  for (; i < count; i += LANES) zeros[0] += load_first(values + i, count - i) * 0;
  return is_finite(zeros[0] + zeros[1] + zeros[2] + zeros[3]);
}
