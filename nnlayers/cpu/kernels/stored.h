// A product's right operand, which may be stored in 16 bits and is widened in registers.
// STORED is `real`, `bfloat16` or `float16`.
#pragma once
#include "vector.h"

#define load_stored JOIN(load, STORED)
#define load_first_stored JOIN(load_first, STORED)
#define load_real(from) load(from)
#define load_first_real load_first

#if REAL_BYTES == 4
typedef unsigned short bfloat16, float16;
typedef unsigned short shorts __attribute__((vector_size(2 * LANES), aligned(2)));
typedef unsigned words __attribute__((vector_size(VECTOR_BYTES)));

INLINE words load_words(const unsigned short *from) {
#if VECTOR_BYTES >= 32 && !defined __SANITIZE_ADDRESS__
  words value;  // GCC 12 would convert each half of the vector by itself.
  __asm__("vpmovzxwd %1, %0" : "=v"(value) : "m"(*(const shorts *)from));
  return value;
#else
  return __builtin_convertvector(*(const shorts *)from, words);
#endif
}

INLINE vec load_bfloat16(const bfloat16 *from) { return (vec)(load_words(from) << 16); }

INLINE vec load_float16(const float16 *from) {
#if VECTOR_BYTES == 64 && !defined __SANITIZE_ADDRESS__
  vec value;
  __asm__("vcvtph2ps %1, %0" : "=v"(value) : "m"(*(const shorts *)from));
  return value;
#else
  const words half = load_words(from);
  const wholes size = (wholes)(half & 0x7fff), is_subnormal = size < 0x400;
  const wholes normal = ((size << 13) + 0x38000000) | ((size >= 0x7c00) & 0x7f800000);
  const wholes subnormal = (wholes)(__builtin_convertvector(size, vec) * 0x1p-24f);
  return (vec)((words)((subnormal & is_subnormal) | (normal & ~is_subnormal)) | (half >> 15 << 31));
#endif
}

// As `load_first`.
#define DEFINE_LOAD_FIRST(type)                                \
  INLINE vec load_first_##type(const type *from, long count) { \
    if (count >= LANES) return load_##type(from);              \
    shorts first = {0};                                        \
    if (count > 0) copy_bytes(&first, from, 2 * count);        \
    return load_##type((const type *)&first);                  \
  }
DEFINE_LOAD_FIRST(bfloat16)
DEFINE_LOAD_FIRST(float16)
#endif
