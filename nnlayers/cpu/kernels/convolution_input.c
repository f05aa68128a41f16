// dx from dy and w. A task owns one panel of channels in a band of dx's lines. Tap by tap it lists
// the pairs of pixels that meet in the band, so strides and padding cost no arithmetic.
#include "convolution.h"
#include "tile.h"

#define LINES (IMAGES * INPUT_Z * INPUT_Y)
#define PANELS CEIL_DIV(CHANNELS, PANEL)
#define PACKED ((real *)arrays[OUTPUT + 1])  // [group][panel][tap][filter][PANEL]
#define MOST_PAIRS (32 * TILE_ROWS)

TASK(pack) {
  FOR_SHARE(item, GROUPS * PANELS * FILTERS) {
    const long group = item / (PANELS * FILTERS), filter = item % FILTERS;
    const long channel = item / FILTERS % PANELS * PANEL, width = LEFT(CHANNELS, channel, PANEL);
    const real *w =
        (const real *)arrays[1] + (group * FILTERS + filter) * FILTER_SIZE + channel * TAPS;
    real *to = PACKED + (item / FILTERS * TAPS * FILTERS + filter) * PANEL;
    if (TAPS == 1) {
      pack_rows(to, w, 0, 1, width);
      continue;
    }
    for (long c = 0; c < PANEL; c += LANES)
      for (long tap = 0; tap < TAPS; tap += LANES) {
        vec columns[LANES];
        load_columns(columns, w + c * TAPS + tap, TAPS, width - c, LEFT(TAPS, tap, LANES));
        for (long j = 0; j < LEFT(TAPS, tap, LANES); j++)
          store(to + (tap + j) * FILTERS * PANEL + c, columns[j]);
      }
  }
}

struct pairs {
  long count;
  const real *dy[MOST_PAIRS];
  real *dx[MOST_PAIRS];
};

static void add_products(struct pairs *pairs, const real *panel, long channel) {
  const long count = pairs->count;
  for (long i = count; i < ROUND_UP(count, TILE_ROWS); i++) pairs->dy[i] = pairs->dy[0];
  for (long first = 0; first < count; first += TILE_ROWS) {
    tile sums;
    clear_tile(sums);
    for (long k = 0; k < FILTERS; k++) accumulate(sums, pairs->dy + first, k, panel + k * PANEL);
    FOR_ROWS(r) if (first + r < count)
      store_row(pairs->dx[first + r], sums[r], LEFT(CHANNELS, channel, PANEL), 1);
  }
  pairs->count = 0;
}

TASK(convolve) {
  struct pairs pairs;
  pairs.count = 0;
  FOR_SHARE(item, BANDS * GROUPS * PANELS) {
    const long band = item / (GROUPS * PANELS), group = item / PANELS % GROUPS;
    const long first = LINES * band / BANDS, end = LINES * (band + 1) / BANDS;
    const long channel = item % PANELS * PANEL, width = LEFT(CHANNELS, channel, PANEL);
    const long column = group * CHANNELS + channel;
    const real *dy = (const real *)arrays[0] + group * FILTERS;
    real *dx = (real *)arrays[OUTPUT] + column;
    for (long pixel = first * INPUT_X; pixel < end * INPUT_X; pixel++)
      store_row(dx + pixel * X_WIDTH, (vec[TILE_VECTORS]){0}, width, 0);

    FOR_TAPS(kz, ky, kx) {
      const long tap = tap_number(kz, ky, kx);
      const real *panel = PACKED + (item % (GROUPS * PANELS) * TAPS + tap) * FILTERS * PANEL;
      const long leftmost = FIRST_MEETING(X, 0, kx), beyond = FIRST_MEETING(X, INPUT_X, kx);
      for (unsigned long line = first; line < end; line++) {
        const long oz = MEETING(Z, line / INPUT_Y % INPUT_Z, kz);
        const long oy = MEETING(Y, line % INPUT_Y, ky);
        if (oz < 0 || oy < 0) continue;
        const real *source = dy + output_pixel(line / (INPUT_Z * INPUT_Y), oz, oy, 0) * Y_WIDTH;
        for (long ox = leftmost; ox < beyond;) {
          const long stop = min(beyond, ox + MOST_PAIRS - pairs.count);
          long i = pairs.count;
          for (; ox < stop; ox++, i++) {
            pairs.dy[i] = source + ox * Y_WIDTH;
            pairs.dx[i] = dx + (line * INPUT_X + MET(X, ox, kx)) * X_WIDTH;
          }
          if ((pairs.count = i) == MOST_PAIRS) add_products(&pairs, panel, channel);
        }
      }
      add_products(&pairs, panel, channel);
    }
    for (long pixel = first * INPUT_X; pixel < end * INPUT_X; pixel++)
      finish(arrays, dx + pixel * X_WIDTH, pixel, column, width);
  }
}
