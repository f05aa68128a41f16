// A table of ROWS by WIDTH, and INDICES indices into it.
#include "task.h"

// y[i] = table[index[i]]. A task owns some of the indices.
TASK(take_rows) {
  const ELEMENT *table = arrays[0];
  const long long *index = arrays[1];
  ELEMENT *y = arrays[2];
  FOR_SHARE(i, INDICES) {
    const long row = max(0, min(index[i], ROWS - 1));
    copy_bytes(y + i * WIDTH, table + row * WIDTH, WIDTH * sizeof *y);
  }
}

// y[index[i]] += values[i]. A task owns some rows of y and reads every index, so sums keep their
// order.
TASK(add_rows) {
  const ELEMENT *values = arrays[0];
  const long long *index = arrays[1];
  SUM *y = arrays[2];
  const long first = ROWS * task / tasks, end = ROWS * (task + 1) / tasks;
  clear(y + first * WIDTH, (end - first) * WIDTH);
  for (long i = 0; i < INDICES; i++) {
    const long row = index[i];
    if (row < first || row >= end) continue;
    INDEPENDENT for (long j = 0; j < WIDTH; j++) y[row * WIDTH + j] += values[i * WIDTH + j];
  }
}
