// dx from dy, the taps and w. A task owns whole images, and sums each in its thread's scratch, where
// the padding is written out and every pixel takes whole vectors.
#include "pooled.h"

#define PIXEL_VECTORS CEIL_DIV(CHANNELS, LANES)
#define VECTORS (TAPS * PIXEL_VECTORS)
#define PACKED ((vec *)arrays[OUTPUT + 1])  // [filter][tap][channel]
#define IS_FINITE ((bool *)arrays[OUTPUT + 3])  // [filter]
#define IMAGE_VECTORS (SPAN(Z) * SPAN(Y) * SPAN(X) * PIXEL_VECTORS)

INLINE long sum_offset(long image, long z, long y, long x) {
  return ((z * SPAN(Y) + y) * SPAN(X) + x) * PIXEL_VECTORS;
}

INLINE long vector_offset(unsigned long v) {
  return OF_TAP(sum_offset, v / PIXEL_VECTORS) + v % PIXEL_VECTORS;
}

TASK(pack) {
  FOR_SHARE(filter, FILTERS) {
    const real *w = (const real *)arrays[2] + filter * FILTER_SIZE;
    real *to = (real *)(PACKED + filter * VECTORS);
    for (long tap = 0; tap < TAPS; tap++)
      for (long c = 0; c < PIXEL_VECTORS * LANES; c++) *to++ = c < CHANNELS ? w[c * TAPS + tap] : 0;
    IS_FINITE[filter] = are_finite(w, FILTER_SIZE);
  }
}

RARELY void add_densely(void *const *arrays, vec *sums, long image, long filter) {
  for (long pixel = 0; pixel < OUTPUT_PIXELS; pixel++) {
    const real gradient = spread(arrays[0], arrays[1], image, pixel, filter);
    const long z = pixel / (OUTPUT_Y * OUTPUT_X), y = pixel / OUTPUT_X % OUTPUT_Y;
    vec *window = sums + sum_offset(0, z * STRIDE_Z, y * STRIDE_Y, pixel % OUTPUT_X * STRIDE_X);
    ROLLED for (long v = 0; v < VECTORS; v++)
      window[vector_offset(v)] += gradient * PACKED[filter * VECTORS + v];
  }
}

static void store_image(void *const *arrays, const vec *sums, long image) {
  for (unsigned long i = 0; i < INPUT_PIXELS; i++) {
    const long z = i / (INPUT_Y * INPUT_X) + PAD_Z, y = i / INPUT_X % INPUT_Y + PAD_Y;
    const long x = i % INPUT_X + PAD_X, pixel = image * INPUT_PIXELS + i;
    const bool met = z < SPAN(Z) && y < SPAN(Y) && x < SPAN(X);
    real *dx = (real *)arrays[OUTPUT] + pixel * CHANNELS;
    for (long v = 0; v < PIXEL_VECTORS; v++)
      store_first(dx + v * LANES, met ? sums[sum_offset(0, z, y, x) + v] : (vec){0},
                  LEFT(CHANNELS, v * LANES, LANES));
    finish(arrays, dx, pixel, 0, CHANNELS);
  }
}

TASK(convolve) {
  vec *sums = (vec *)arrays[OUTPUT + 2] + thread * IMAGE_VECTORS;
  long shifts[POOL_TAPS];
  for (long tap = 0; tap < POOL_TAPS; tap++) shifts[tap] = OF_POOL_TAP(sum_offset, tap);

  FOR_SHARE(image, IMAGES) {
    clear(sums, IMAGE_VECTORS);
    for (unsigned long pixel = 0; pixel < POOLED_PIXELS; pixel += CHUNK) {
      const long count = min(CHUNK, POOLED_PIXELS - pixel);
      const long at = (image * POOLED_PIXELS + pixel) * FILTERS;
      const real *dy = (const real *)arrays[0] + at;
      const TAP *taps = (const TAP *)arrays[1] + at;
      vec *windows[CHUNK];
      for (long i = 0; i < count; i++) windows[i] = sums + OF_POOLED_PIXEL(sum_offset, 0, pixel + i);
      for (long first = 0; first < VECTORS; first += HELD)
        for (long filter = 0; filter < FILTERS; filter++) {
          if (!IS_FINITE[filter]) continue;
          vec weights[HELD] = {0};
          FOR_HELD(v, first) weights[v] = PACKED[filter * VECTORS + first + v];
          for (long i = 0; i < count; i++) {
            vec *window = windows[i] + shifts[taps[i * FILTERS + filter]];
            const real gradient = dy[i * FILTERS + filter];
            FOR_HELD(v, first) window[vector_offset(first + v)] += gradient * weights[v];
          }
        }
    }
    for (long filter = 0; filter < FILTERS; filter++)
      if (!IS_FINITE[filter]) add_densely(arrays, sums, image, filter);
    store_image(arrays, sums, image);
  }
}
