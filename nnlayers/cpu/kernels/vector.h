// Vectors as wide as the instruction set's registers, through the compilers' vector extensions.
#pragma once
#include "task.h"

#define LANES (VECTOR_BYTES / REAL_BYTES)
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real loose_vec __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES)));
#if REAL_BYTES == 4
typedef int whole;
#else
typedef long long whole;
#endif
typedef whole wholes __attribute__((vector_size(VECTOR_BYTES)));

#if LANES == 16
#define EACH_PAIR(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif LANES == 8
#define EACH_PAIR(f) f(0), f(1), f(2), f(3)
#elif LANES == 4
#define EACH_PAIR(f) f(0), f(1)
#else
#define EACH_PAIR(f) f(0)
#endif
#define IN_ORDER(i) 2 * i, 2 * i + 1
#define LOW_HALVES(i) i, LANES + i
#define HIGH_HALVES(i) LANES / 2 + i, LANES + LANES / 2 + i
#ifdef __clang__
#define shuffle(a, b, pairs) __builtin_shufflevector(a, b, EACH_PAIR(pairs))
#else
#define shuffle(a, b, pairs) __builtin_shuffle(a, b, (wholes){EACH_PAIR(pairs)})
#endif

#define load(from) (*(const loose_vec *)(from))
#define store(to, value) (*(loose_vec *)(to) = (value))
#define prefetch(address) __builtin_prefetch(address)
#define prefetch_far(address) __builtin_prefetch(address, 0, 2)  // To the second-level cache.

// These touch only the first `count` lanes, which may be none or more than all. The rest load as 0.
#if VECTOR_BYTES == 64 && !defined __SANITIZE_ADDRESS__
#define FIRST(count) ((1u << max(0, min(count, LANES))) - 1)
#if REAL_BYTES == 4
#define masked(action) __builtin_ia32_##action##ups512_mask
#else
#define masked(action) __builtin_ia32_##action##upd512_mask
#endif
INLINE vec load_first(const real *from, long count) {
  return masked(load)(from, (vec){0}, FIRST(count));
}
INLINE void store_first(real *to, vec value, long count) { masked(store)(to, value, FIRST(count)); }

#elif VECTOR_BYTES == 32 && !defined __SANITIZE_ADDRESS__
#if REAL_BYTES == 4
#define masked(action) __builtin_ia32_mask##action##ps256
#else
#define masked(action) __builtin_ia32_mask##action##pd256
#endif
#define FIRST(count) ((wholes)((wholes){EACH_PAIR(IN_ORDER)} < (whole)max(0, min(count, LANES))))
INLINE vec load_first(const real *from, long count) {
  return count >= LANES ? load(from) : masked(load)((const vec *)from, FIRST(count));
}
INLINE void store_first(real *to, vec value, long count) {
  if (count >= LANES) store(to, value);
  else masked(store)((vec *)to, FIRST(count), value);
}

#else
static inline vec load_first(const real *from, long count) {
  if (count >= LANES) return load(from);
  vec value = {0};
  for (long i = 0; i < count; i++) value[i] = from[i];
  return value;
}
static inline void store_first(real *to, vec value, long count) {
  if (count >= LANES) store(to, value);
  else for (long i = 0; i < count; i++) to[i] = value[i];
}
#endif

// How many of the `step` items from `start` on exist: a constant, if `step` divides `total`.
#define LEFT(total, start, step) ((total) % (step) ? min(step, (total) - (start)) : (step))

INLINE void transpose(vec block[LANES]) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    vec zipped[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = shuffle(block[i], block[i + LANES / 2], LOW_HALVES);
      zipped[2 * i + 1] = shuffle(block[i], block[i + LANES / 2], HIGH_HALVES);
    }
    UNROLLED for (int i = 0; i < LANES; i++) block[i] = zipped[i];
  }
}

// columns[j][i] = from[i * stride + j], for i < `height` and j < `width`, and otherwise 0.
INLINE void load_columns(vec columns[LANES], const real *from, long stride, long height,
                         long width) {
  UNROLLED for (int i = 0; i < LANES; i++)
    columns[i] = i < height ? load_first(from + i * stride, width) : (vec){0};
  transpose(columns);
}

// to[j * pitch + i] = from[i * stride + j], for i < `height` and j < `width`, which is at most LANES.
INLINE void turn(real *to, long pitch, const real *from, long stride, long height, long width) {
  for (long i = 0; i < height; i += LANES) {
    vec columns[LANES];
    load_columns(columns, from + i * stride, stride, height - i, width);
    UNROLLED for (int j = 0; j < LANES; j++) store(to + j * pitch + i, columns[j]);
  }
}

// The inverse of `load_columns`. It spoils `columns`.
INLINE void store_columns(real *to, long stride, vec columns[LANES], long height, long width) {
  transpose(columns);
  UNROLLED for (int i = 0; i < LANES; i++)
    if (i < height) store_first(to + i * stride, columns[i], width);
}
