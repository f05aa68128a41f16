// Which of INDICES rows of WIDTH values is each cell's first extreme, among those sent to it.
#include "task.h"

// A task owns some of the ROWS, and reads every index. NaN beats all.
TASK(winning_rows) {
  const ELEMENT *values = arrays[0];
  const long long *index = arrays[1];
  long long *winners = arrays[2];
  const long first = ROWS * task / tasks, end = ROWS * (task + 1) / tasks;
  for (long cell = first * WIDTH; cell < end * WIDTH; cell++) winners[cell] = -1;
  for (long i = 0; i < INDICES; i++) {
    if (index[i] < first || index[i] >= end) continue;
    long long *row = winners + index[i] * WIDTH;
    INDEPENDENT for (long j = 0; j < WIDTH; j++) {
      const ELEMENT new = values[i * WIDTH + j], old = values[max(row[j], 0) * WIDTH + j];
      const bool beats = (LEAST ? new < old : new > old) | ((new != new) & (old == old));
      row[j] = (row[j] < 0) | beats ? i : row[j];
    }
  }
}
