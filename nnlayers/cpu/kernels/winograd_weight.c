// dw from the source x and the target's gradient dy, summed over BLOCK tiles at a time.
//
// With PARTS, each task maps and sums its own part of the tiles into a whole set of points, which
// suits small weights. Without, all tiles are mapped first, as one block, and each task then makes
// the points of one chunk and one panel.
#include "winograd.h"

#define PATCH_PLANE PLANE(BLOCK, CHUNK)
#define GRADIENT_PLANE PLANE(BLOCK, PANEL)
#define SUM_PLANE PLANE(CHUNK, PANEL)
#define PART_SIZE (PANELS * CHUNKS * POINTS * SUM_PLANE)
// With PARTS, each thread has its own of these two.
#define PATCHES(own) ((real *)arrays[3] + own * CHUNKS * POINTS * PATCH_PLANE)
#define GRADIENTS(own) ((real *)arrays[4] + own * PANELS * POINTS * GRADIENT_PLANE)
#define SUMS ((real *)arrays[5])  // [part, panel and chunk, or thread][point][channel][filter]

// Which products GCC fuses here would depend on the tests for edges that constant sizes remove.
#ifndef __clang__
__attribute__((optimize("fp-contract=off"), noinline))
#endif
static void map_tile(void *const *arrays, long own, long tile, long row) {
  map_patch(PATCHES(own) + row * CHUNK, PATCH_PLANE, arrays[0], tile);
  const struct place at = place_of(tile);
  for (long filter = 0; filter < PANELS * PANEL; filter += LANES) {
    const real *dy = (const real *)arrays[1] + filter;
    const long count = FILTERS % PANEL ? FILTERS - filter : LANES;
    real *to = GRADIENTS(own) + filter / PANEL * POINTS * GRADIENT_PLANE + filter % PANEL;
    MAP_SQUARE(tile_to_points, 4, 6,
               is_in_target(at, i, j) ? load_first(dy + target_pixel(at, i, j) * FILTERS, count)
                                      : (vec){0},
               store(to + (i * 6 + j) * GRADIENT_PLANE + row * PANEL, value));
  }
}

static void sum_tiles(void *const *arrays, long own, real *sums, long panel, long chunk, long count,
                      bool adds) {
  const real *patches = PATCHES(own) + chunk * POINTS * PATCH_PLANE;
  const real *gradients = GRADIENTS(own) + panel * POINTS * GRADIENT_PLANE;
  for (long point = 0; point < POINTS; point++)
    multiply_panel(sums + point * SUM_PLANE, PANEL, patches + point * PATCH_PLANE, 1, CHUNK,
                   gradients + point * GRADIENT_PLANE, LEFT(CHANNELS, chunk * CHUNK, CHUNK), PANEL,
                   count, adds);
}

// One channel's nine taps, for LANES filters. Padding counts as zeros.
RARELY void sum_directly(void *const *arrays, vec *taps, long filter, long channel) {
  clear(taps, 9);
  for (long line = 0; line < IMAGES * TARGET_Y; line++) {
    vec sums[9] = {0};
    for (long x = 0; x < TARGET_X; x++) {
      const real *dy = (const real *)arrays[1] + (line * TARGET_X + x) * FILTERS + filter;
      const vec gradient = load_first(dy, LEFT(FILTERS, filter, LANES));
      ROLLED for (long tap = 0; tap < 9; tap++) {
        const real *pixel =
            source_pixel(arrays[0], line / TARGET_Y, line % TARGET_Y + tap / 3, x + tap % 3);
        sums[tap] += (pixel ? pixel[channel] : 0) * gradient;
      }
    }
    for (long tap = 0; tap < 9; tap++) taps[tap] += sums[tap];
  }
}

// A square of LANES filters by LANES channels, from the sums of its first filter and channel.
static void store_filters(void *const *arrays, const real *sums, long filter, long channel) {
  const long channels = LEFT(CHANNELS, channel, LANES);
  real *dw = arrays[2];
  vec taps[LANES * 9] = {0};
  for (long part = 0; part < max(PARTS, 1); part++)
    for (long c = 0; c < channels; c++)
      MAP_SQUARE(points_to_filter, 6, 3,
                 load(sums + part * PART_SIZE + (i * 6 + j) * SUM_PLANE + c * PANEL),
                 taps[c * 9 + i * 3 + j] += TAP(i) * TAP(j) * value);
  if (!are_finite((real *)taps, channels * 9 * LANES))
    for (long c = 0; c < channels; c++)
      if (!are_finite((real *)(taps + c * 9), 9 * LANES))
        sum_directly(arrays, taps + c * 9, filter, channel + c);
  for (long i = 0; i < channels * 9; i += LANES)
    store_columns(dw + (filter * CHANNELS + channel) * 9 + i, CHANNELS * 9, taps + i,
                  LEFT(FILTERS, filter, LANES), CHANNELS % LANES ? channels * 9 - i : LANES);
}

#if PARTS
TASK(first) {
  const long start = TILES * task / PARTS, end = TILES * (task + 1) / PARTS;
  for (long tile = start; tile < end; tile += BLOCK) {
    const long count = min(BLOCK, end - tile);
    for (long i = 0; i < count; i++) map_tile(arrays, thread, tile + i, i);
    for (long item = 0; item < PANELS * CHUNKS; item++)
      sum_tiles(arrays, thread, SUMS + task * PART_SIZE + item * POINTS * SUM_PLANE, item / CHUNKS,
                item % CHUNKS, count, tile > start);
  }
}
#else
TASK(first) { FOR_SHARE(tile, TILES) map_tile(arrays, 0, tile, tile); }
#endif

TASK(second) {
  FOR_SHARE(item, PANELS * CHUNKS) {
    const long filter = item / CHUNKS * PANEL, channel = item % CHUNKS * CHUNK;
    real *sums = SUMS + (PARTS ? item : thread) * POINTS * SUM_PLANE;
    if (!PARTS) sum_tiles(arrays, 0, sums, item / CHUNKS, item % CHUNKS, TILES, 0);
    for (long lane = 0; lane < LEFT(FILTERS, filter, PANEL); lane += LANES)
      for (long c = 0; c < LEFT(CHANNELS, channel, CHUNK); c += LANES)
        store_filters(arrays, sums + c * PANEL + lane, filter + lane, channel + c);
  }
}
