// y from x and w. A tile's rows are output pixels, and its columns filters.
#include "convolution.h"
#include "tile.h"

#define PIXELS (IMAGES * OUTPUT_PIXELS)
#define PANELS CEIL_DIV(FILTERS, PANEL)
#define PACKED ((real *)arrays[OUTPUT + 2])  // [group][panel][tap][channel][PANEL]

TASK(pack) {
  FOR_SHARE(item, GROUPS * PANELS * TILE_VECTORS) {
    const long group = item / (PANELS * TILE_VECTORS);
    const long filter = item % (PANELS * TILE_VECTORS) * LANES;
    const real *w = (const real *)arrays[1] + (group * FILTERS + filter) * FILTER_SIZE;
    real *to = PACKED + item / TILE_VECTORS * FILTER_SIZE * PANEL + filter % PANEL;
    for (unsigned long i = 0; i < FILTER_SIZE; i += LANES) {
      vec columns[LANES];
      load_columns(columns, w + i, FILTER_SIZE, FILTERS - filter, LEFT(FILTER_SIZE, i, LANES));
      for (long j = 0; j < LEFT(FILTER_SIZE, i, LANES); j++)
        store(to + ((i + j) % TAPS * CHANNELS + (i + j) / TAPS) * PANEL, columns[j]);
    }
  }
}

// An item is one panel and a block of BLOCK_PIXELS, which the next panels find in the cache.
TASK(convolve) {
  FOR_SHARE(item, CEIL_DIV(PIXELS, BLOCK_PIXELS) * GROUPS * PANELS) {
    const long first = item / (GROUPS * PANELS) * BLOCK_PIXELS, group = item / PANELS % GROUPS;
    const long filter = item % PANELS * PANEL, width = LEFT(FILTERS, filter, PANEL);
    const long column = group * FILTERS + filter;
    const real *x = PADDED_X + group * CHANNELS;
    const real *panel = PACKED + item % (GROUPS * PANELS) * FILTER_SIZE * PANEL;
    for (long pixel = first; pixel < min(first + BLOCK_PIXELS, PIXELS); pixel += TILE_ROWS) {
      const long height = LEFT(PIXELS, pixel, TILE_ROWS);
      const real *left[TILE_ROWS];
      FOR_ROWS(r)
        left[r] = x + (OUTPUT_X % TILE_ROWS ? window_offset(pixel + min(r, height - 1))
                                            : window_offset(pixel) + r * STRIDE_X * X_WIDTH);
      tile sums;
      clear_tile(sums);
      for (long tap = 0; tap < TAPS; tap += RUN_TAPS)
        for (long i = 0; i < RUN_TAPS * CHANNELS; i++)
          accumulate(sums, left, tap_offset(tap) + i, panel + (tap * CHANNELS + i) * PANEL);
      real *y = (real *)arrays[OUTPUT] + pixel * Y_WIDTH + column;
      store_tile(y, Y_WIDTH, sums, height, width, 0);
      for (long r = 0; r < height; r++) finish(arrays, y + r * Y_WIDTH, pixel + r, column, width);
    }
  }
}
