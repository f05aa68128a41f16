// The target from the source and w. With FLIPPED it is the input gradient: w is turned half round,
// and its first two axes change places.
//
// Either the filters' points or the patches' are SHARED: mapped once, in a phase of their own. The
// other side is mapped by the task that multiplies it, and so never leaves the cache.
#include "winograd.h"

#define BLOCKS CEIL_DIV(TILES, BLOCK)
#define PATCH_PLANE PLANE(BLOCK, CHUNK)
#define FILTER_PLANE PLANE(CHUNK, PANEL)
#define SUM_PLANE PLANE(BLOCK, PANEL)
#define PATCHES_SIZE (CHUNKS * POINTS * PATCH_PLANE)
#define PATCHES ((real *)arrays[OUTPUT + 1])  // [block or thread][chunk][point][tile][channel]
#define WEIGHTS ((real *)arrays[OUTPUT + 2])  // [panel and chunk, or thread][point][channel][filter]
#define SUMS ((real *)arrays[OUTPUT + 3])     // [thread][point][tile][filter]

static void map_filters(real *points, const real *w, long panel, long chunk) {
  const long depth = LEFT(CHANNELS, chunk * CHUNK, CHUNK);
  const long channel_step = FLIPPED ? FILTERS * 9 : 9, filter_step = FLIPPED ? 9 : CHANNELS * 9;
  // In the order in which w lies.
  for (unsigned long item = 0; item < depth * TILE_VECTORS; item++) {
    const long c = FLIPPED ? item / TILE_VECTORS : item % depth;
    const long lane = (FLIPPED ? item % TILE_VECTORS : item / depth) * LANES;
    const long filter = panel * PANEL + lane;
    const real *from = w + (chunk * CHUNK + c) * channel_step + filter * filter_step;
    vec taps[ROUND_UP(9, LANES)];
    UNROLLED for (int tap = 0; tap < 9; tap += LANES)
      load_columns(taps + tap, from + tap, filter_step,
                   FILTERS % PANEL ? FILTERS - filter : LANES, 9 - tap);
    MAP_SQUARE(filter_to_points, 3, 6, taps[FLIPPED ? 8 - i * 3 - j : i * 3 + j],
               store(points + (i * 6 + j) * FILTER_PLANE + c * PANEL + lane, value));
  }
}

static void map_block_row(real *patches, const real *source, long tile) {
  map_patch(patches + tile % BLOCK * CHUNK, PATCH_PLANE, source, tile);
}

static void store_target(void *const *arrays, const real *sums, long tile, long panel) {
  const struct place at = place_of(tile);
  const long filter = panel * PANEL, width = LEFT(FILTERS, filter, PANEL);
  real *y = (real *)arrays[OUTPUT] + filter;
  for (long lane = 0; lane < width; lane += LANES)
    MAP_SQUARE(points_to_tile, 6, 4, load(sums + (i * 6 + j) * SUM_PLANE + lane),
               if (is_in_target(at, i, j)) store_first(y + target_pixel(at, i, j) * FILTERS + lane,
                                                       value, LEFT(FILTERS, filter + lane, LANES)));
  for (long i = 0; i < 4; i++)
    for (long j = 0; j < 4 && is_in_target(at, i, j); j++)
      finish(arrays, y + target_pixel(at, i, j) * FILTERS, target_pixel(at, i, j), filter, width);
}

static void convolve_panel(void *const *arrays, const real *patches, long block, long panel,
                           long thread) {
  real *sums = SUMS + thread * POINTS * SUM_PLANE;
  const long count = LEFT(TILES, block * BLOCK, BLOCK);
  for (long chunk = 0; chunk < CHUNKS; chunk++) {
    real *weights =
        WEIGHTS + (SHARES_FILTERS ? panel * CHUNKS + chunk : thread) * POINTS * FILTER_PLANE;
    if (!SHARES_FILTERS) map_filters(weights, arrays[1], panel, chunk);
    for (long point = 0; point < POINTS; point++)
      multiply_panel(sums + point * SUM_PLANE, PANEL,
                     patches + (chunk * POINTS + point) * PATCH_PLANE, CHUNK, 1,
                     weights + point * FILTER_PLANE, count, PANEL,
                     LEFT(CHANNELS, chunk * CHUNK, CHUNK), chunk > 0);
  }
  for (long i = 0; i < count; i++) store_target(arrays, sums + i * PANEL, block * BLOCK + i, panel);
}

#if SHARES_FILTERS
TASK(share) {
  FOR_SHARE(item, PANELS * CHUNKS)
    map_filters(WEIGHTS + item * POINTS * FILTER_PLANE, arrays[1], item / CHUNKS, item % CHUNKS);
}

TASK(convolve) {
  real *patches = PATCHES + thread * PATCHES_SIZE;
  FOR_SHARE(block, BLOCKS) {
    for (long tile = block * BLOCK; tile < min((block + 1) * BLOCK, TILES); tile++)
      map_block_row(patches, arrays[0], tile);
    for (long panel = 0; panel < PANELS; panel++)
      convolve_panel(arrays, patches, block, panel, thread);
  }
}

#else
TASK(share) {
  FOR_SHARE(tile, TILES) map_block_row(PATCHES + tile / BLOCK * PATCHES_SIZE, arrays[0], tile);
}

TASK(convolve) {
  FOR_SHARE(item, BLOCKS * PANELS)
    convolve_panel(arrays, PATCHES + item / PANELS * PATCHES_SIZE, item / PANELS, item % PANELS,
                   thread);
}
#endif
