// The `nl_` functions that rendered formulas call. The common float32 ones have no branches and
// call nothing, so loops over them vectorise; the others are the C library's.
#pragma once
#include "task.h"

INLINE unsigned bits_of(float x) { return (union { float x; unsigned bits; }){x}.bits; }
INLINE float float_of(unsigned bits) { return (union { unsigned bits; float x; }){bits}.x; }

INLINE float from_bfloat16(unsigned short bits) { return float_of((unsigned)bits << 16); }

INLINE unsigned short to_bfloat16(float x) {
  const unsigned bits = bits_of(x);
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE float from_float16(unsigned short half) {
  const unsigned size = half & 0x7fffu, moved = size << 13;
  const unsigned finite = bits_of(float_of(moved) * 0x1p112f);
  return float_of((size >= 0x7c00 ? moved | 0x7f800000 : finite) | (half & 0x8000u) << 16);
}

INLINE unsigned short to_float16(float x) {
  const unsigned size = bits_of(x) & 0x7fffffff;
  const unsigned normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding 0.5 rounds to a multiple of 2^-24, which is the subnormals' step.
  const unsigned subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
  const unsigned finite = size < 0x38800000 ? subnormal : normal;
  const unsigned beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  return (size >= 0x47800000 ? beyond : finite) | (bits_of(x) >> 16 & 0x8000);
}

#if REAL_BYTES == 4
#define LIBM(name) __builtin_##name##f
#include "polynomials.h"
#else
#define LIBM(name) __builtin_##name
#define nl_exp LIBM(exp)
#define nl_expm1 LIBM(expm1)
#define nl_log LIBM(log)
#define nl_log1p LIBM(log1p)
#define nl_tanh LIBM(tanh)
#define nl_erf LIBM(erf)
#define nl_sin LIBM(sin)
#define nl_cos LIBM(cos)
#endif
#define nl_sqrt LIBM(sqrt)
#define nl_tan LIBM(tan)
#define nl_asin LIBM(asin)
#define nl_acos LIBM(acos)
#define nl_atan LIBM(atan)
#define nl_sinh LIBM(sinh)
#define nl_cosh LIBM(cosh)
#define nl_asinh LIBM(asinh)
#define nl_acosh LIBM(acosh)
#define nl_atanh LIBM(atanh)
#define nl_floor LIBM(floor)
#define nl_ceil LIBM(ceil)
#define nl_trunc LIBM(trunc)
#define nl_rint LIBM(rint)
#define nl_fabs LIBM(fabs)
#define nl_pow LIBM(pow)
#define nl_atan2 LIBM(atan2)
#define nl_fmod LIBM(fmod)
#define nl_coarse_tanh nl_tanh
#define nl_coarse_exp nl_exp
#define nl_coarse_reciprocal(x) (1 / (x))
#define nl_maximum(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define nl_minimum(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define nl_per_count(n) (1 / (n))
#define nl_rounded_mul(a, b) ((a) * (b))  // Loops are compiled without contraction.

// A value as it would be read back from an array of that type.
#define nl_as_bfloat16(x) from_bfloat16(to_bfloat16(x))
#define nl_as_float16(x) from_float16(to_float16(x))
#define nl_as_float32 (float)
#define nl_as_int8 (signed char)
#define nl_as_int16 (short)
#define nl_as_int32 (int)
#define nl_as_uint8 (unsigned char)
#define nl_as_uint16 (unsigned short)
#define nl_as_uint32 (unsigned)

// These three follow NumPy wherever C would trap or leave the result open.
INLINE long long nl_floordiv(long long a, long long b) {
  if (b == 0 || b == -1) return b ? -(unsigned long long)a : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE long long nl_shift_left(long long a, unsigned long long by) {
  return by < 64 ? (unsigned long long)a << by : 0;
}

INLINE long long nl_shift_right(long long a, unsigned long long by) {
  // Random bits are seen to fit in 32, and only such integers convert to floats in AVX2's vectors.
  const bool is_short = (unsigned long long)a >> 32 == 0 && 0 < by && by < 32;
  if (__builtin_constant_p(is_short) && is_short) return (int)((unsigned)a >> by);
  return a >> (by < 64 ? by : 63);
}

INLINE long long nl_philox(unsigned long long key, unsigned long long draw,
                           unsigned long long index) {
  unsigned k0 = key, k1 = key >> 32, c0 = index, c1 = index >> 32, c2 = draw, c3 = draw >> 32;
  UNROLLED for (int round = 0; round < 10; round++) {
    const unsigned long long first = 0xD2511F53ULL * c0, second = 0xCD9E8D57ULL * c2;
    c0 = (unsigned)(second >> 32) ^ c1 ^ k0, c1 = second;
    c2 = (unsigned)(first >> 32) ^ c3 ^ k1, c3 = first;
    k0 += 0x9E3779B9, k1 += 0xBB67AE85;
  }
  return c0;
}

INLINE long long nl_checked(long long index, long long low, long long high, long long code,
                            long long *fault) {
  if (index >= low && index < high) return index;
  if (__sync_bool_compare_and_swap(fault, 0, code))
    fault[1] = index, fault[2] = low, fault[3] = high;
  return low;
}
