// What attention's forward and backward both do with a panel of queries. The generated functions
// `may_be_visible`, `is_visible` and `score` precede this file.
#pragma once
#include "attention.h"

#define WIDEST ROUND_UP(DEPTH > WIDTH ? DEPTH : WIDTH, PANEL)
#define KEY_TILE 8  // Keys are skipped in tiles of this many.

// These loop over the visible keys, `keys` at a time. Their scores lie at `at`, with no gaps.
#define FOR_PIECES(key, keys, at, most)                                            \
  for (long run_ = 0, at = 0; run_ < panel->run_count; run_++)                     \
    for (long key = panel->runs[run_].first, keys;                                 \
         (keys = min(most, panel->runs[run_].end - key)) > 0; key += keys, at += keys * PANEL)
#define FOR_RUNS(key, keys, at) FOR_PIECES(key, keys, at, panel->rows)
#define FOR_BLOCKS(key, keys, at) FOR_PIECES(key, keys, at, KEY_BLOCK)

struct scratch { real *buffers[BUFFERS], *keyed, *block; };

INLINE struct scratch own_scratch(struct panel *panel, void *const *arrays, long thread) {
  const long keys = panel->sizes->keys;
  real *next = (real *)arrays[ARRAYS] + thread * (BUFFERS * keys * PANEL + (keys + PANEL) * WIDEST);
  struct scratch own;
  for (int i = 0; i < BUFFERS; i++) own.buffers[i] = next, next += keys * PANEL;
  own.keyed = next, own.block = next + keys * WIDEST;
  panel->runs = (struct run *)((long *)arrays[ARRAYS + 1] + thread * (keys + 1));
  return own;
}

// How many heads lie along the leading axes whose bits are set.
INLINE long count_heads(const struct panel *panel, long axes) {
  long count = 1;
  for (int a = 0; a < LEADING; a++) count *= axes >> a & 1 ? panel->sizes->leading[a] : 1;
  return count;
}

INLINE void move_to_head(struct panel *panel, long axes, long number) {
  for (int a = LEADING - 1; a >= 0; a--)
    if (axes >> a & 1)
      panel->head[a] = number % panel->sizes->leading[a], number /= panel->sizes->leading[a];
}

static void point_at_head(struct panel *panel, void *const *arrays, long part) {
  for (int array = 0; array < ARRAYS; array++) {
    long offset = part * STRIDE(array, PART);
    for (int a = 0; a < LEADING; a++) offset += panel->head[a] * STRIDE(array, a + 1);
    panel->at[array] = (char *)arrays[array] + offset * panel->sizes->element_bytes[array];
  }
}

// A hidden key's inf or NaN spreads when it is multiplied by 0, so then nothing may be skipped.
INLINE bool lines_are_finite(const struct panel *panel, int array, long first, long count,
                             long features) {
  vec zeros = {0};
  for (long i = first; i < first + count; i++) {
    vec line = {0};
    for (long f = 0; f < features; f += LANES)
      line += load_first(LINES(array, i) + f, features - f) * 0;
    zeros += line;
  }
  return is_finite(zeros);
}

static bool keys_are_finite(const struct panel *panel) {
  const long keys = panel->sizes->keys;
  return lines_are_finite(panel, K, 0, keys, DEPTH) && lines_are_finite(panel, V, 0, keys, WIDTH);
}

static void add_run(struct panel *panel, long first, long end) {
  struct run *next = panel->runs + panel->run_count;
  if (panel->run_count && next[-1].end == first) next[-1].end = end;
  else *next = (struct run){first, end}, panel->run_count++;
  panel->rows += end - first;
}

// Halves the range while the bounds on the indices leave it open, and then looks at the elements.
static void find_runs(struct panel *panel, long first, long keys) {
  if (!may_be_visible(panel, first, keys)) return;
  if (keys > KEY_TILE) {
    const long half = ROUND_UP(keys / 2, KEY_TILE);
    find_runs(panel, first, half);
    find_runs(panel, first + half, keys - half);
  } else if (is_visible(panel, first, keys)) add_run(panel, first, first + keys);
}

static void pack_lines(real *panels, const real *from, long stride, long lines, long features) {
  for (long f = 0; f < features; f += PANEL)
    pack_rows(panels + f * lines, from + f, stride, lines, features - f);
}

// to[key][query] = the product of a line of `keyed` and one of `queried`.
INLINE void multiply_lines(const struct panel *panel, real *to, int keyed, int queried,
                           long features, real *block) {
  pack_columns(block, LINES(queried, panel->first), STRIDE(queried, LINE), features, panel->count);
  FOR_RUNS(key, keys, at)
    multiply_panel(to + at, PANEL, LINES(keyed, key), STRIDE(keyed, LINE), 1, block,
                   keys, PANEL, features, 0);
}

// to[query] = the sum of factors[key][query] * keyed[key], where `keyed` is packed.
INLINE void mix_keys(const struct panel *panel, int to, const real *factors, const real *keyed,
                     long features) {
  for (long f = 0; f < features; f += PANEL) FOR_RUNS(key, keys, at)
    multiply_panel(LINES(to, panel->first) + f, STRIDE(to, LINE), factors + at, 1, PANEL,
                   keyed + f * panel->sizes->keys + key * PANEL, panel->count,
                   LEFT(features, f, PANEL), keys, at > 0);
}

// Turns the products into normalized scores, and sets `scale`, which is 0 in a row that sees no key.
// Returns whether the keys that were skipped would have changed nothing.
static bool normalize(const struct panel *panel, const real *products, real *scores, real *scale) {
  real peak[PANEL], total[PANEL];
  FOR_LANES(j) peak[j] = -INFINITY, total[j] = 0;
  FOR_BLOCKS(key, keys, at) {
    score(panel, key, keys, products + at, 0, scores + at);
    for (const real *row = scores + at; row < scores + at + keys * PANEL; row += PANEL)
      if (SOFTMAX) { FOR_LANES(j) peak[j] = row[j] > peak[j] ? row[j] : peak[j]; }
      else if (SKIPS) FOR_LANES(j) total[j] += row[j] * 0;
  }
  if (SOFTMAX) {
    real shift[PANEL], *const end = scores + panel->rows * PANEL;
    FOR_LANES(j) shift[j] = MASKED && peak[j] == -INFINITY ? 0 : peak[j];
    for (real *row = scores; row < end; row += PANEL)
      FOR_LANES(j) total[j] += row[j] = nl_exp(row[j] - shift[j]);
    FOR_LANES(j) scale[j] = total[j] == 0 ? 0 : 1 / total[j];
    for (real *row = scores; row < end; row += PANEL) FOR_LANES(j) row[j] *= scale[j];
  }
  for (long j = 0; SKIPS && j < panel->count; j++)
    if (total[j] - total[j] != 0 || (SOFTMAX && peak[j] < LEAST_PEAK)) return 0;
  return 1;
}

// Chooses the panel's keys, and gives them their products and their normalized scores.
static void score_panel(struct panel *panel, real *products, real *scores, real *scale,
                        real *block) {
  const long keys = panel->sizes->keys;
  panel->run_count = panel->rows = 0;
  if (SKIPS && panel->skips && lines_are_finite(panel, Q, panel->first, panel->count, DEPTH)) {
    find_runs(panel, 0, keys);
    if (!panel->rows) add_run(panel, 0, 1);  // One hidden key shows what all would give.
  } else add_run(panel, 0, keys);
  for (;;) {
    multiply_lines(panel, products, K, Q, DEPTH, block);
    if (normalize(panel, products, scores, scale) || panel->rows == keys) return;
    panel->run_count = panel->rows = 0;
    add_run(panel, 0, keys);
  }
}
