// dw from x, dy and the taps. A task sums one of PARTS parts of the pooled pixels, for one of
// FILTER_BLOCKS blocks of filters. Vectors lie along the runs in which a window lies in x.
#define OUTPUT 3
#include "pooled.h"

#define PIXELS (IMAGES * POOLED_PIXELS)
#define RUN (RUN_TAPS * CHANNELS)
#define RUN_VECTORS CEIL_DIV(RUN, LANES)
#define VECTORS (TAPS / RUN_TAPS * RUN_VECTORS)
#define PARTIAL(part, filter) ((vec *)arrays[OUTPUT + 2] + ((part) * FILTERS + filter) * VECTORS)
#define X_SIZE (IMAGES * EXTENT(Z) * EXTENT(Y) * EXTENT(X) * CHANNELS)
#define IS_FINITE ((bool *)arrays[OUTPUT + 3])  // For each task's share of x.

INLINE vec window_vector(const real *window, unsigned long v) {
  const long start = v % RUN_VECTORS * LANES;
  const real *from = window + tap_offset(v / RUN_VECTORS * RUN_TAPS) + start;
  return load_first(from, LEFT(RUN, start, LANES));
}

TASK(convolve) {
  const long part = task / FILTER_BLOCKS, block = task % FILTER_BLOCKS;
  const long first_filter = FILTERS * block / FILTER_BLOCKS;
  const long end_filter = FILTERS * (block + 1) / FILTER_BLOCKS, end = PIXELS * (part + 1) / PARTS;
  long shifts[POOL_TAPS];
  for (long tap = 0; tap < POOL_TAPS; tap++) shifts[tap] = OF_POOL_TAP(padded_offset, tap);
  const long scanned = X_SIZE * task / tasks;
  IS_FINITE[task] = are_finite(PADDED_X + scanned, X_SIZE * (task + 1) / tasks - scanned);
  clear(PARTIAL(part, first_filter), (end_filter - first_filter) * VECTORS);

  for (unsigned long pixel = PIXELS * part / PARTS; pixel < end; pixel += CHUNK) {
    const long count = min(CHUNK, end - pixel);
    const real *dy = (const real *)arrays[1] + pixel * FILTERS, *windows[CHUNK];
    const TAP *taps = (const TAP *)arrays[2] + pixel * FILTERS;
    for (unsigned long i = pixel; i < pixel + count; i++)
      windows[i - pixel] =
          PADDED_X + OF_POOLED_PIXEL(padded_offset, i / POOLED_PIXELS, i % POOLED_PIXELS);
    for (long first = 0; first < VECTORS; first += HELD)
      for (long filter = first_filter; filter < end_filter; filter++) {
        vec sums[HELD] = {0};
        for (long i = 0; i < count; i++) {
          const real *window = windows[i] + shifts[taps[i * FILTERS + filter]];
          const real gradient = dy[i * FILTERS + filter];
          FOR_HELD(v, first) sums[v] += gradient * window_vector(window, first + v);
        }
        FOR_HELD(v, first) PARTIAL(part, filter)[first + v] += sums[v];
      }
  }
}

RARELY void sum_densely(void *const *arrays, vec *sums, long filter) {
  clear(sums, VECTORS);
  for (long image = 0; image < IMAGES; image++)
    for (long pixel = 0; pixel < OUTPUT_PIXELS; pixel++) {
      const real gradient = spread(arrays[1], arrays[2], image, pixel, filter);
      const real *window = PADDED_X + window_offset(image * OUTPUT_PIXELS + pixel);
      ROLLED for (long v = 0; v < VECTORS; v++) sums[v] += gradient * window_vector(window, v);
    }
}

TASK(unpack) {
  bool finite = 1;
  for (long share = 0; share < PARTS * FILTER_BLOCKS; share++) finite &= IS_FINITE[share];
  FOR_SHARE(filter, FILTERS) {
    vec *sums = PARTIAL(0, filter);
    for (long part = 1; part < PARTS; part++)
      for (long v = 0; v < VECTORS; v++) sums[v] += PARTIAL(part, filter)[v];
    if (!finite) sum_densely(arrays, sums, filter);
    real *dw = (real *)arrays[OUTPUT] + filter * FILTER_SIZE;
    for (long tap = 0; tap < TAPS; tap++) {
      const real *run = (const real *)(sums + tap / RUN_TAPS * RUN_VECTORS);
      for (long c = 0; c < CHANNELS; c++) dw[c * TAPS + tap] = run[tap % RUN_TAPS * CHANNELS + c];
    }
  }
}
