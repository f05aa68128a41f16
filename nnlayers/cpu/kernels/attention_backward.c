// The gradients of attention's q, k, v and trained operands. It computes the scores again. Heads
// along the leading axes in the bits of SHARED add to the same gradient, so a task owns all of
// those, for every `parts`th panel of queries.
#include "attention_panel.h"

// to[key] += the sum of factors[key][query] * queried[query].
INLINE void mix_queries(const struct panel *panel, int to, const real *factors, int queried,
                        long features, real *block) {
  const long count = panel->count;
  pack_lines(block, LINES(queried, panel->first), STRIDE(queried, LINE), count, features);
  for (long f = 0; f < features; f += PANEL) FOR_RUNS(key, keys, at)
    multiply_panel(LINES(to, key) + f, STRIDE(to, LINE), factors + at, PANEL, 1,
                   block + f * count, keys, LEFT(features, f, PANEL), count, 1);
}

static void differentiate_panel(struct panel *panel, const struct scratch *own) {
  real *const scores = own->buffers[0], *const slopes = own->buffers[1];
  real *const products = own->buffers[KEEPS_PRODUCTS ? 2 : 0];
  real *const weights = own->buffers[WEIGHS ? BUFFERS - 1 : 0];
  real scale[PANEL], mean[PANEL] = {0};
  score_panel(panel, products, scores, scale, own->block);
  multiply_lines(panel, slopes, V, DY, WIDTH, own->block);
  FOR_BLOCKS(key, keys, at) {
    if (WEIGHS) back_through_weight(panel, key, keys, scores + at, slopes + at, weights + at);
    for (long i = at; SOFTMAX && i < at + keys * PANEL; i += PANEL)
      FOR_LANES(j) mean[j] += scores[i + j] * slopes[i + j];
  }
  FOR_BLOCKS(key, keys, at) {
    for (long i = at; SOFTMAX && i < at + keys * PANEL; i += PANEL) FOR_LANES(j) {
      const real slope = scores[i + j] * (slopes[i + j] - mean[j]);
      slopes[i + j] = MASKED && scale[j] == 0 ? 0 : slope;
    }
    back_through_score(panel, key, keys, products + at, slopes + at, 0);
  }
  mix_queries(panel, DV, weights, DY, WIDTH, own->block);
  mix_queries(panel, DK, slopes, Q, DEPTH, own->block);
  mix_keys(panel, DQ, slopes, own->keyed, DEPTH);
}

INLINE bool is_first_to_reach(const struct panel *panel, int array) {
  for (int a = 0; a < LEADING; a++)
    if (panel->head[a] && !STRIDE(array, a + 1)) return 0;
  return 1;
}

// Clears the sums that this head begins, and packs its keys.
static void start_head(struct panel *panel, const struct scratch *own, long part) {
  const struct sizes *sizes = panel->sizes;
  for (long key = 0; key < sizes->keys && is_first_to_reach(panel, DK); key++) {
    clear(LINES(DK, key), DEPTH);
    clear(LINES(DV, key), WIDTH);
  }
  for (int array = DOPERAND; array < ARRAYS; array++) {
    if (!is_first_to_reach(panel, array)) continue;
    const long columns = STRIDE(array, COLUMN) ? sizes->keys : 1;
    for (long first = part * PANEL; first < sizes->queries; first += sizes->parts * PANEL)
      for (long i = first; i < min(first + PANEL, sizes->queries); i++)
        if (STRIDE(array, LINE)) clear(LINES(array, i), columns);
    if (!STRIDE(array, LINE)) clear(LINES(array, 0), columns);
  }
  pack_lines(own->keyed, LINES(K, 0), STRIDE(K, LINE), sizes->keys, DEPTH);
}

TASK(attend) {
  struct panel current = {.sizes = *arrays++}, *const panel = &current;
  const struct scratch own = own_scratch(panel, arrays, thread);
  const long queries = panel->sizes->queries, parts = panel->sizes->parts;
  FOR_SHARE(item, count_heads(panel, ~SHARED) * parts) {
    const long part = item % parts;
    move_to_head(panel, ~SHARED, item / parts);
    for (long member = 0; member < count_heads(panel, SHARED); member++) {
      move_to_head(panel, SHARED, member);
      point_at_head(panel, arrays, part);
      start_head(panel, &own, part);
      const bool finite = SKIPS && keys_are_finite(panel);
      for (panel->first = part * PANEL; panel->first < queries; panel->first += parts * PANEL) {
        panel->count = min(PANEL, queries - panel->first);
        panel->skips = finite && lines_are_finite(panel, DY, panel->first, panel->count, WIDTH);
        differentiate_panel(panel, &own);
      }
    }
  }
}
