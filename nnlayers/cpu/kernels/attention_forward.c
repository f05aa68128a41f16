// Attention of queries by DEPTH, keys by DEPTH and keys by WIDTH. A task owns panels of queries.
#include "attention_panel.h"

TASK(attend) {
  struct panel current = {.sizes = *arrays++}, *const panel = &current;
  const struct scratch own = own_scratch(panel, arrays, thread);
  const long queries = panel->sizes->queries, panels = CEIL_DIV(queries, PANEL);
  real *const weights = own.buffers[0], scale[PANEL];
  const void *packed[2] = {0};
  FOR_SHARE(item, count_heads(panel, -1) * panels) {
    move_to_head(panel, -1, item / panels);
    point_at_head(panel, arrays, 0);
    if (packed[0] != panel->at[K] || packed[1] != panel->at[V]) {
      packed[0] = panel->at[K], packed[1] = panel->at[V];
      pack_lines(own.keyed, LINES(V, 0), STRIDE(V, LINE), panel->sizes->keys, WIDTH);
      panel->skips = SKIPS && keys_are_finite(panel);
    }
    panel->first = item % panels * PANEL, panel->count = min(PANEL, queries - panel->first);
    score_panel(panel, weights, weights, scale, own.block);
    if (WEIGHS) FOR_BLOCKS(key, keys, at) weigh(panel, key, keys, weights + at, 0, weights + at);
    mix_keys(panel, Y, weights, own.keyed, WIDTH);
  }
}
