// What attention's generated formulas see. Scores are kept for one panel of queries at a time, with
// a row for each key, so that the softmax runs down the lanes.
#pragma once
#include "finite.h"
#include "scalar.h"
#include "tile.h"

// The operands follow V. Forward then has Y, and backward DY and the gradients.
enum { Q, K, V, Y = 3 + OPERANDS, DY = Y, DQ, DK, DV, DOPERAND };
enum { PART, LINE = LEADING + 1, COLUMN };  // An array's strides, with the leading axes' between.
#define KEY_BLOCK 32  // The formulas take up to this many rows at a time.
#define FOR_LANES(j) INDEPENDENT ROLLED for (int j = 0; j < PANEL; j++)

struct sizes {
  long leading[LEADING], queries, keys, parts;
  long strides[ARRAYS][COLUMN + 1], element_bytes[ARRAYS], numbers[];
};

struct panel {
  const struct sizes *sizes;
  long head[LEADING], first, count;  // Its place on the leading axes, and its queries.
  void *at[ARRAYS];                  // Where this head begins in each array.
  bool skips;                        // Whether hidden keys may be left out.
  struct run { long first, end; } *runs;  // The keys that are not left out.
  long run_count, rows;                   // `rows` counts those keys.
};

#define STRIDE(array, axis) panel->sizes->strides[array][axis]
#define LINES(array, first) ((real *)panel->at[array] + (first) * STRIDE(array, LINE))
#define ELEMENT(type, operand, lane, key)                                                   \
  ((const type *)panel->at[3 + operand])[(panel->first + lane) * STRIDE(3 + operand, LINE) + \
                                         (key) * STRIDE(3 + operand, COLUMN)]

// to[key][query] = an operand whose keys lie next to each other.
INLINE void stage_reals(const struct panel *panel, int operand, long first_key, long keys, real *to) {
  pack_columns(to, LINES(3 + operand, panel->first) + first_key, STRIDE(3 + operand, LINE), keys,
               panel->count);
}

// Adds terms[key][query] to an operand's gradient, which may lack the axis of queries.
INLINE void add_terms(const struct panel *panel, int array, long first_key, long keys,
                      const real *terms) {
  for (long j = 0; j < panel->count; j += LANES)
    for (long row = 0; row < keys; row += LANES) {
      vec lines[LANES];
      load_columns(lines, terms + row * PANEL + j, PANEL, keys - row, LANES);
      for (long i = 0; i < min(LANES, panel->count - j); i++) {
        real *to = LINES(array, panel->first + j + i) + first_key + row;
        store_first(to, load_first(to, keys - row) + lines[i], keys - row);
      }
    }
}
