// A recurrence along the middle axis of (OUTER, LENGTH, INNER). One item is LANES adjacent lines.
#include "task.h"

#define BLOCKS CEIL_DIV(INNER, LANES)

TASK(scan) {
  const ELEMENT *x = arrays[0], *factor = arrays[LINEAR];
  ELEMENT *y = arrays[LINEAR + 1];
  FOR_SHARE(item, OUTER * BLOCKS) {
    const long first = item % BLOCKS * LANES, lanes = min(LANES, INNER - first);
    CARRY carry[LANES];
    for (long step = 0; step < LENGTH; step++) {
      const long position = REVERSE ? LENGTH - 1 - step : step;
      const long at = (item / BLOCKS * LENGTH + position) * INNER + first;
      INDEPENDENT
      for (long i = 0; i < lanes; i++) {
        const CARRY value = x[at + i];
        if (step == 0) carry[i] = value;
        else if (PRODUCT) carry[i] *= value;
        else carry[i] = (LINEAR ? factor[at + i] : 1) * carry[i] + value;
        y[at + i] = carry[i];
      }
    }
  }
}
