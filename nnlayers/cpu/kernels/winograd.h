// Winograd's F(4x4, 3x3): a 6x6 patch and a 3x3 filter are each mapped to 36 points, multiplied
// point by point, and mapped back to a 4x4 tile. Summed over channels, each point is one matrix
// product. The nodes 0, +-A, +-B and infinity lose fewer digits than the usual 0, +-1, +-2.
//
// There are IMAGES channels-last images. The source is SOURCE_Y by SOURCE_X by CHANNELS with PAD_Y
// and PAD_X, and the target TARGET_Y by TARGET_X by FILTERS. Channels go in chunks of CHUNK.
//
// The maps mix all the pixels of a patch, and can overflow where the sums would not. So a result
// that is not finite is computed again directly.
#pragma once
#include "finite.h"
#include "tile.h"

#define POINTS 36
#define A 0.70710678118654752f
#define B 1.41421356237309505f
#define TILES_Y CEIL_DIV(TARGET_Y, 4)
#define TILES_X CEIL_DIV(TARGET_X, 4)
#define TILES (IMAGES * TILES_Y * TILES_X)
#define CHUNKS CEIL_DIV(CHANNELS, CHUNK)
#define PANELS CEIL_DIV(FILTERS, PANEL)
// The step from one point's matrix to the next. The gap keeps them in different cache sets.
#define PLANE(height, width) ((height) * (width) + 16)
#define FOR(i, count) UNROLLED for (int i = 0; i < count; i++)

// Each map takes one line and gives another.
INLINE void patch_to_points(vec *m, const vec *d) {
  const vec even_a = d[4] - 2.f * d[2], odd_a = d[3] - 2.f * d[1];
  const vec even_b = d[4] - .5f * d[2], odd_b = d[3] - .5f * d[1];
  m[0] = d[0] - 2.5f * d[2] + d[4];
  m[1] = even_a + A * odd_a, m[2] = even_a - A * odd_a;
  m[3] = even_b + B * odd_b, m[4] = even_b - B * odd_b;
  m[5] = d[1] - 2.5f * d[3] + d[5];
}

INLINE void filter_to_points(vec *m, const vec *g) {
  const vec even_a = (g[0] + .5f * g[2]) * (-2 / 3.f), even_b = (g[0] + 2.f * g[2]) * (1 / 6.f);
  m[0] = g[0];
  m[1] = even_a - (2 * A / 3) * g[1], m[2] = even_a + (2 * A / 3) * g[1];
  m[3] = even_b + (B / 6) * g[1], m[4] = even_b - (B / 6) * g[1];
  m[5] = g[2];
}

INLINE void points_to_tile(vec *y, const vec *m) {
  const vec even_a = m[1] + m[2], odd_a = A * (m[1] - m[2]);
  const vec even_b = m[3] + m[4], odd_b = B * (m[3] - m[4]);
  y[0] = m[0] + even_a + even_b;
  y[1] = odd_a + odd_b;
  y[2] = .5f * even_a + 2.f * even_b;
  y[3] = m[5] + .5f * odd_a + 2.f * odd_b;
}

// The weight gradient needs the transposes of the last two. This one leaves out a factor of TAP(i):
// in a sum of two products, which one is fused would depend on whether the sizes are constants.
#define TAP(i) ((i) == 1 ? B / 6 : 1)
INLINE void points_to_filter(vec *g, const vec *m) {
  const vec even_a = m[1] + m[2], even_b = m[3] + m[4];
  g[0] = m[0] + (1 / 6.f) * (even_b - 4.f * even_a);
  g[1] = (m[3] - m[4]) - 2.f * (m[1] - m[2]);
  g[2] = m[5] + (1 / 3.f) * (even_b - even_a);
}

INLINE void tile_to_points(vec *m, const vec *y) {
  const vec even_a = y[0] + .5f * y[2], odd_a = y[1] + .5f * y[3];
  const vec even_b = y[0] + 2.f * y[2], odd_b = y[1] + 2.f * y[3];
  m[0] = y[0];
  m[1] = even_a + A * odd_a, m[2] = even_a - A * odd_a;
  m[3] = even_b + B * odd_b, m[4] = even_b - B * odd_b;
  m[5] = y[3];
}

// Applies `map` along both axes. `read` and `write` are written in the row i and the column j, and
// `write` also in `value`.
#define MAP_SQUARE(map, from, to, read, write) \
  do {                                         \
    vec half[to][from], in[from], out[to];     \
    FOR(j, from) {                             \
      FOR(i, from) in[i] = read;               \
      map(out, in);                            \
      FOR(i, to) half[i][j] = out[i];          \
    }                                          \
    FOR(i, to) {                               \
      map(out, half[i]);                       \
      FOR(j, to) {                             \
        const vec value = out[j];              \
        write;                                 \
      }                                        \
    }                                          \
  } while (0)

struct place {
  long image, y, x;
};

INLINE struct place place_of(unsigned long tile) {
  return (struct place){tile / (TILES_Y * TILES_X), tile / TILES_X % TILES_Y * 4,
                        tile % TILES_X * 4};
}

INLINE long target_pixel(struct place at, long i, long j) {
  return (at.image * TARGET_Y + at.y + i) * TARGET_X + at.x + j;
}

INLINE bool is_in_target(struct place at, long i, long j) {
  return (TARGET_Y % 4 == 0 || at.y + i < TARGET_Y) && (TARGET_X % 4 == 0 || at.x + j < TARGET_X);
}

// The source's pixel at row `y` and column `x` of the padded image, or null in the padding.
INLINE const real *source_pixel(const real *source, long image, unsigned long y, unsigned long x) {
  y -= PAD_Y, x -= PAD_X;
  if (y >= SOURCE_Y || x >= SOURCE_X) return 0;
  return source + ((image * SOURCE_Y + y) * SOURCE_X + x) * CHANNELS;
}

static const real zeros[ROUND_UP(CHANNELS, LANES)];

// One tile's patch, as one row in each of the matrices [chunk][point], which are `plane` apart.
INLINE void map_patch(real *points, long plane, const real *source, long tile) {
  const struct place at = place_of(tile);
  const real *pixels[6][6];
  FOR(i, 6) FOR(j, 6) {
    const unsigned long y = at.y + i - PAD_Y, x = at.x + j - PAD_X;
    const real *pixel = source + ((at.image * SOURCE_Y + y) * SOURCE_X + x) * CHANNELS;
    pixels[i][j] = y < SOURCE_Y && x < SOURCE_X ? pixel : zeros;
  }
  for (unsigned long c = 0; c < CHANNELS; c += LANES) {
    real *to = points + c / CHUNK * POINTS * plane + c % CHUNK;
    MAP_SQUARE(patch_to_points, 6, 6, load_first(pixels[i][j] + c, LEFT(CHANNELS, (long)c, LANES)),
               store(to + (i * 6 + j) * plane, value));
  }
}
