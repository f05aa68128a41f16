// The index of the first element that BEATS all others, or of the first NaN, in each of ROWS rows.
#include "task.h"

TASK(find_extremes) {
  long long *y = arrays[1];
  FOR_SHARE(row, ROWS) {
    const ELEMENT *x = (const ELEMENT *)arrays[0] + row * WIDTH;
    ELEMENT best = x[0];
    long found = 0;
    for (long i = 1; i < WIDTH && best == best; i++)
      if (x[i] BEATS best || x[i] != x[i]) best = x[i], found = i;
    y[row] = found;
  }
}
