// The target from the source and w. With FLIPPED it is the input gradient: w is turned half round,
// and its first two axes change places.
//
// Either the filters' points or the patches' are SHARED: mapped once, in a phase of their own. The
// other side is mapped by the task that multiplies it, and so never leaves the cache.
#include "winograd.h"

#define BLOCKS CEIL_DIV(TILES, BLOCK)
#define CHANNEL_STEP (FLIPPED ? FILTERS * 9 : 9)
#define FILTER_STEP (FLIPPED ? 9 : CHANNELS * 9)
#define PATCH_PLANE PLANE(BLOCK, CHUNK)
#define FILTER_PLANE PLANE(CHUNK, PANEL)
#define SUM_PLANE PLANE(BLOCK, PANEL)
#define PATCHES_SIZE (CHUNKS * POINTS * PATCH_PLANE)
#define PATCHES ((real *)arrays[OUTPUT + 1])  // [block or thread][chunk][point][tile][channel]
#define WEIGHTS ((real *)arrays[OUTPUT + 2])  // [panel and chunk, or thread][point][channel][filter]
#define SUMS ((real *)arrays[OUTPUT + 3])     // [thread][point][tile][filter]

static void map_filters(real *points, const real *w, long panel, long chunk) {
  const long depth = LEFT(CHANNELS, chunk * CHUNK, CHUNK);
  // In the order in which w lies.
  for (unsigned long item = 0; item < depth * TILE_VECTORS; item++) {
    const long c = FLIPPED ? item / TILE_VECTORS : item % depth;
    const long lane = (FLIPPED ? item % TILE_VECTORS : item / depth) * LANES;
    const long filter = panel * PANEL + lane;
    const real *from = w + (chunk * CHUNK + c) * CHANNEL_STEP + filter * FILTER_STEP;
    vec taps[ROUND_UP(9, LANES)];
    UNROLLED for (int tap = 0; tap < 9; tap += LANES)
      load_columns(taps + tap, from + tap, FILTER_STEP,
                   FILTERS % PANEL ? FILTERS - filter : LANES, 9 - tap);
    MAP_SQUARE(filter_to_points, 3, 6, taps[FLIPPED ? 8 - i * 3 - j : i * 3 + j],
               store(points + (i * 6 + j) * FILTER_PLANE + c * PANEL + lane, value));
  }
}

static void map_block_row(real *patches, const real *source, long tile) {
  map_patch(patches + tile % BLOCK * CHUNK, PATCH_PLANE, source, tile);
}

// One tile of `count` filters. Padding counts as zeros in forward, and as nothing in a gradient.
RARELY void convolve_directly(void *const *arrays, struct place at, long filter, long count) {
  const real *w = (const real *)arrays[1] + filter * FILTER_STEP, *pixels[6][6];
  ROLLED for (long i = 0; i < 36; i++)
    pixels[i / 6][i % 6] = source_pixel(arrays[0], at.image, at.y + i / 6, at.x + i % 6);
  vec sums[4][4] = {0};
  for (long c = 0; c < CHANNELS; c++)
    ROLLED for (long tap = 0; tap < 9; tap++) {
      vec weights = {0};
      for (long lane = 0; lane < count; lane++)
        weights[lane] = w[lane * FILTER_STEP + c * CHANNEL_STEP + (FLIPPED ? 8 - tap : tap)];
      ROLLED for (long i = 0; i < 16; i++) {
        const real *pixel = pixels[i / 4 + tap / 3][i % 4 + tap % 3];
        if (pixel || !FLIPPED) sums[i / 4][i % 4] += (pixel ? pixel[c] : 0) * weights;
      }
    }
  real *y = (real *)arrays[OUTPUT] + filter;
  ROLLED for (long i = 0; i < 16; i++)
    if (is_in_target(at, i / 4, i % 4))
      store_first(y + target_pixel(at, i / 4, i % 4) * FILTERS, sums[i / 4][i % 4], count);
}

// Returns a vector that is finite only if the whole tile is. One product takes in two values.
static vec store_target(void *const *arrays, const real *sums, long tile, long panel,
                        bool directly) {
  const struct place at = place_of(tile);
  const long filter = panel * PANEL, width = LEFT(FILTERS, filter, PANEL);
  real *y = (real *)arrays[OUTPUT] + filter;
  vec products = {0};
  for (long lane = 0; lane < width; lane += LANES) {
    const long count = LEFT(FILTERS, filter + lane, LANES);
    if (directly) convolve_directly(arrays, at, filter + lane, count);
    else
      MAP_SQUARE(points_to_tile, 6, 4, load(sums + (i * 6 + j) * SUM_PLANE + lane), {
        if (j % 2) products += value * out[j - 1];
        if (is_in_target(at, i, j))
          store_first(y + target_pixel(at, i, j) * FILTERS + lane, value, count);
      });
  }
  for (long i = 0; i < 4; i++)
    for (long j = 0; j < 4 && is_in_target(at, i, j); j++)
      finish(arrays, y + target_pixel(at, i, j) * FILTERS, target_pixel(at, i, j), filter, width);
  return products;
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
  vec checks[LARGEST_BLOCK], total = {0};
  for (long i = 0; i < count; i++)
    total += checks[i] = store_target(arrays, sums + i * PANEL, block * BLOCK + i, panel, 0);
  if (is_finite(total)) return;
  for (long i = 0; i < count; i++)
    if (!is_finite(checks[i])) store_target(arrays, 0, block * BLOCK + i, panel, 1);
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
