// dw from x and dy. A tile's rows are pairs of a tap and a channel, and its columns filters. A task
// sums one of PARTS parts of the pixels, for one panel and one of ROW_BLOCKS blocks of rows.
#define OUTPUT 2
#include "convolution.h"
#include "tile.h"

#define PIXELS (IMAGES * OUTPUT_PIXELS)
#define PANELS CEIL_DIV(FILTERS, PANEL)
#define TILES CEIL_DIV(FILTER_SIZE, TILE_ROWS)
#define PARTIAL ((real *)arrays[OUTPUT + 2])  // [part][group][panel][tap][channel][PANEL]
#define PART_SIZE (GROUPS * PANELS * FILTER_SIZE * PANEL)
#define CHUNK 128  // Pixels at a time.

TASK(convolve) {
  real packed[CHUNK * PANEL] __attribute__((aligned(64)));
  long windows[CHUNK];
  FOR_SHARE(item, PARTS * GROUPS * PANELS * ROW_BLOCKS) {
    const long block = item % ROW_BLOCKS, panel = item / ROW_BLOCKS;
    const long part = panel / (GROUPS * PANELS), group = panel / PANELS % GROUPS;
    const long filter = panel % PANELS * PANEL;
    const long first = PIXELS * part / PARTS, end = PIXELS * (part + 1) / PARTS;
    const real *x = PADDED_X + group * CHANNELS;
    for (long pixel = first; pixel < end; pixel += CHUNK) {
      const long count = min(CHUNK, end - pixel);
      const real *dy = (const real *)arrays[1] + pixel * Y_WIDTH + group * FILTERS + filter;
      pack_rows(packed, dy, Y_WIDTH, count, LEFT(FILTERS, filter, PANEL));
      for (long i = 0; i < count; i++) windows[i] = window_offset(pixel + i);
      for (long t = TILES * block / ROW_BLOCKS; t < TILES * (block + 1) / ROW_BLOCKS; t++) {
        const long row = t * TILE_ROWS, height = LEFT(FILTER_SIZE, row, TILE_ROWS);
        const real *left[TILE_ROWS];
        FOR_ROWS(r) {
          const long own = row + min(r, height - 1);
          left[r] = x + (CHANNELS % TILE_ROWS ? tap_offset(own / CHANNELS) + own % CHANNELS
                                              : tap_offset(row / CHANNELS) + row % CHANNELS + r);
        }
        tile sums;
        clear_tile(sums);
        for (long i = 0; i < count; i++) accumulate(sums, left, windows[i], packed + i * PANEL);
        real *to = PARTIAL + (panel * FILTER_SIZE + row) * PANEL;
        store_tile(to, PANEL, sums, height, PANEL, pixel > first);
      }
    }
  }
}

TASK(unpack) {
  const long strips = CEIL_DIV(FILTER_SIZE, LANES), vectors = CEIL_DIV(FILTERS, LANES);
  FOR_SHARE(item, GROUPS * vectors * strips) {
    const long group = item / (vectors * strips), filter = item / strips % vectors * LANES;
    const unsigned long i = item % strips * LANES, width = LEFT(FILTER_SIZE, i, LANES);
    const real *from =
        PARTIAL + (group * PANELS + filter / PANEL) * FILTER_SIZE * PANEL + filter % PANEL;
    vec columns[LANES];
    for (long j = 0; j < LANES; j++) {
      const real *row = from + ((i + j) % TAPS * CHANNELS + (i + j) / TAPS) * PANEL;
      vec sum = {0};
      for (long part = 0; j < width && part < PARTS; part++) sum += load(row + part * PART_SIZE);
      columns[j] = sum;
    }
    real *dw = (real *)arrays[OUTPUT] + (group * FILTERS + filter) * FILTER_SIZE + i;
    store_columns(dw, FILTER_SIZE, columns, LEFT(FILTERS, filter, LANES), width);
  }
}
