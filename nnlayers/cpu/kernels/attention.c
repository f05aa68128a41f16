// Attention of QUERIES by DEPTH, KEYS by DEPTH and KEYS by WIDTH, for HEADS heads in each of BATCH.
// Scores are kept for one panel of queries at a time, with a row for each key, so that the softmax
// runs down the lanes. The gradient computes them again. Operand Q has the strides BATCH_Q, HEAD_Q
// and LINE_Q, and so do the other operands and the results.
#include "scalar.h"
#include "tile.h"

#define BLOCKS CEIL_DIV(QUERIES, PANEL)
#define WIDEST ROUND_UP(DEPTH > WIDTH ? DEPTH : WIDTH, PANEL)
#ifdef LINE_DY
enum { DY, Q, K, V, DQ, DK, DV, SCRATCH };
#else
enum { Q, K, V, Y, SCRATCH };
#endif
#define OPERAND(x, head) ((real *)arrays[x] + head / HEADS * BATCH_##x + head % HEADS * HEAD_##x)
#define FOR_LANES(j) INDEPENDENT for (long j = 0; j < PANEL; j++)

struct scratch {
  real weights[KEYS * PANEL], slopes[KEYS * PANEL];
  real keyed[KEYS * WIDEST], block[PANEL * WIDEST];
};

static void pack_lines(real *panels, const real *from, long stride, long lines, long features) {
  for (long f = 0; f < features; f += PANEL)
    pack_rows(panels + f * lines, from + f, stride, lines, features - f);
}

// to[key][query] = the product of a line of `keyed` and one of `queried`.
INLINE void score(real *to, const real *keyed, long key_stride, const real *queried, long stride,
                  long keys, long count, long features, real *block) {
  pack_columns(block, queried, stride, features, count);
  multiply_panel(to, PANEL, keyed, key_stride, 1, block, keys, PANEL, features, 0);
}

static void softmax(real *weights, long keys, long first) {
  real peak[PANEL], total[PANEL];
  FOR_LANES(j) peak[j] = -INFINITY, total[j] = 0;
  for (real *row = weights; row < weights + keys * PANEL; row += PANEL) {
    const int hidden = CAUSAL ? max((row - weights) / PANEL - first, 0) : 0;
    INDEPENDENT for (int j = 0; j < PANEL; j++) {
      const real scaled = row[j] * (real)SCALE, value = j < hidden ? -INFINITY : scaled;
      row[j] = value;
      peak[j] = value > peak[j] ? value : peak[j];
    }
  }
  for (real *row = weights; row < weights + keys * PANEL; row += PANEL)
    FOR_LANES(j) total[j] += row[j] = nl_exp(row[j] - peak[j]);
  FOR_LANES(j) total[j] = 1 / total[j];
  for (real *row = weights; row < weights + keys * PANEL; row += PANEL)
    FOR_LANES(j) row[j] *= total[j];
}

INLINE long visible_keys(long end) { return CAUSAL ? min(end, KEYS) : KEYS; }

// to[query] = the sum of factors[key][query] * keyed[key].
INLINE void mix_keys(real *to, long line, const real *factors, const real *keyed, long first,
                     long count, long features) {
  for (long f = 0; f < features; f += PANEL)
    for (long i = 0; i < count; i += TILE_ROWS)
      multiply_panel(to + (first + i) * line + f, line, factors + i, 1, PANEL, keyed + f * KEYS,
                     min(TILE_ROWS, count - i), LEFT(features, f, PANEL),
                     visible_keys(first + min(i + TILE_ROWS, count)), 0);
}

#ifndef LINE_DY
TASK(attend) {
  struct scratch *own = (struct scratch *)arrays[SCRATCH] + thread;
  long packed = -1;
  FOR_SHARE(item, BATCH * HEADS * BLOCKS) {
    const long head = item / BLOCKS, first = item % BLOCKS * PANEL;
    const long count = LEFT(QUERIES, first, PANEL), keys = visible_keys(first + count);
    if (packed != head) pack_lines(own->keyed, OPERAND(V, head), LINE_V, KEYS, WIDTH);
    packed = head;
    score(own->weights, OPERAND(K, head), LINE_K, OPERAND(Q, head) + first * LINE_Q, LINE_Q, keys,
          count, DEPTH, own->block);
    softmax(own->weights, keys, first);
    mix_keys(OPERAND(Y, head), LINE_Y, own->weights, own->keyed, first, count, WIDTH);
  }
}

#else
// to[key] += the sum of factors[key][query] * queried[query].
INLINE void mix_queries(real *to, long line, const real *factors, const real *queried, long stride,
                        long keys, long count, long features, real *block) {
  pack_lines(block, queried, stride, count, features);
  for (long f = 0; f < features; f += PANEL)
    multiply_panel(to + f, line, factors, PANEL, 1, block + f * count, keys,
                   LEFT(features, f, PANEL), count, 1);
}

// From the weights' gradient to the unscaled scores'.
static void through_softmax(real *slopes, const real *weights, long keys) {
  real mean[PANEL] = {0};
  for (long i = 0; i < keys * PANEL; i += PANEL)
    FOR_LANES(j) mean[j] += weights[i + j] * slopes[i + j];
  for (long i = 0; i < keys * PANEL; i += PANEL)
    FOR_LANES(j) slopes[i + j] = weights[i + j] * (slopes[i + j] - mean[j]) * (real)SCALE;
}

// A task owns whole heads.
TASK(attend) {
  struct scratch *own = (struct scratch *)arrays[SCRATCH] + thread;
  FOR_SHARE(head, BATCH * HEADS) {
    real *dk = OPERAND(DK, head), *dv = OPERAND(DV, head);
    for (long key = 0; key < KEYS; key++) {
      clear(dk + key * LINE_DK, DEPTH);
      clear(dv + key * LINE_DV, WIDTH);
    }
    pack_lines(own->keyed, OPERAND(K, head), LINE_K, KEYS, DEPTH);
    for (long first = 0; first < QUERIES; first += PANEL) {
      const long count = LEFT(QUERIES, first, PANEL), keys = visible_keys(first + count);
      const real *q = OPERAND(Q, head) + first * LINE_Q, *dy = OPERAND(DY, head) + first * LINE_DY;
      score(own->weights, OPERAND(K, head), LINE_K, q, LINE_Q, keys, count, DEPTH, own->block);
      softmax(own->weights, keys, first);
      mix_queries(dv, LINE_DV, own->weights, dy, LINE_DY, keys, count, WIDTH, own->block);
      score(own->slopes, OPERAND(V, head), LINE_V, dy, LINE_DY, keys, count, WIDTH, own->block);
      through_softmax(own->slopes, own->weights, keys);
      mix_queries(dk, LINE_DK, own->slopes, q, LINE_Q, keys, count, DEPTH, own->block);
      mix_keys(OPERAND(DQ, head), LINE_DQ, own->slopes, own->keyed, first, count, DEPTH);
    }
  }
}
#endif
