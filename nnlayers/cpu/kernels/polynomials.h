// float32 exp, log, sin and their kin, from least-squares fits at Chebyshev points. They are
// within a few units in the last place, and keep inf and NaN.
#pragma once

#if defined __FMA__ || defined __aarch64__
#define mad __builtin_fmaf
#else
#define mad(a, b, c) ((a) * (b) + (c))
#endif
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

// Splits x into n ln 2 + r, and returns exp(r) - 1.
INLINE float reduced_expm1(float x, int *n) {
  const float rounder = 0x1.8p23f, shifted = mad(x, 1.44269504f, rounder), k = shifted - rounder;
  const float r = mad(k, -LN2_LOW, mad(k, -LN2_HIGH, x));
  *n = bits_of(shifted) - bits_of(rounder);
  const float high = mad(mad(0.00139416804f, r, 0.00836728779f), r, 0.0416663482f);
  return mad(mad(mad(high, r, 0.166665375f), r, 0.5f), r * r, r);
}

INLINE float two_to(int n) { return float_of((unsigned)(n + 127) << 23); }

INLINE float nl_exp(float x) {
  int n;
  // Masked logits must not pass through subnormals, which some processors are slow at.
  const float small = reduced_expm1(x < -104 ? 0 : x > 89 ? 89 : x, &n);
  const float y = (1 + small) * two_to(n >> 1) * two_to(n - (n >> 1));
  return x < -104 ? 0 : y;
}

INLINE float nl_expm1(float x) {
  int n;
  const float small = reduced_expm1(x < -20 ? -20 : x > 89 ? 89 : x, &n), half = two_to(n - 1);
  const float y = 2 * mad(half, small, half - 0.5f);
  return __builtin_fabsf(x) < 0x1p-25f ? x : y;
}

INLINE float nl_tanh(float x) {
  int n;
  const float size = __builtin_fabsf(x), small = reduced_expm1(size > 10 ? 20 : 2 * size, &n);
  const float grown = mad(two_to(n), small, two_to(n) - 1);
  return __builtin_copysignf(grown / (grown + 2), x);
}

INLINE float nl_log(float x) {
  const unsigned root_of_half = 0x3f3504f3, bits = bits_of(x < 0x1p-126f ? x * 0x1p23f : x);
  const int n = (int)(bits - root_of_half) >> 23;
  const float k = n - (x < 0x1p-126f ? 23.f : 0.f), f = float_of(bits - ((unsigned)n << 23)) - 1;
  const float s = f / (2 + f), z = s * s;  // log(1 + f) = 2 atanh(s)
  const float tail = z * mad(mad(0.295832468f, z, 0.399886995f), z, 0.666666853f);
  const float y = mad(k, LN2_HIGH, mad(k, LN2_LOW, mad(s, tail - f, f)));
  return x < 0 ? NAN : x == 0 ? -INFINITY : x < INFINITY ? y : x;
}

INLINE float nl_log1p(float x) {
  const float sum = 1 + x, y = nl_log(sum), rounded_off = (x - (sum - 1)) / sum;
  return __builtin_fabsf(y) < INFINITY ? y + rounded_off : y;
}

INLINE float nl_erf(float x) {
  const float size = __builtin_fabsf(x), z = x * x, t = (size > 4 ? 4 : size) - 1;
  float near = mad(mad(7.8824971e-05f, z, -0.000801885499f), z, 0.00518931194f);
  near = mad(mad(mad(mad(near, z, -0.0268543288f), z, 0.112835975f), z, -0.376126269f), z,
             1.12837917f);
  float log_erfc = mad(mad(mad(-1.9585673e-05f, t, 0.000278634545f), t, -0.00199137087f), t,
                       0.0100285382f);
  log_erfc = mad(mad(mad(mad(log_erfc, t, -0.0415560883f), t, -0.843108413f), t, -2.63896743f), t,
                 -1.84960551f);
  const float far = __builtin_copysignf(1 - nl_exp(log_erfc), x);
  return size < 1 ? x * near : far;
}

// x / 2 pi less the nearest whole number, for an x of any size. All parts of 1 / 2 pi but the last
// have 29 bits, so their products with a float are exact.
INLINE double turns_of(float x) {
  static const double parts[] = {0x1.45f306dp-3, 0x1.9391054p-32, 0x1.4fe13abp-61,
                                 0x1.d1f534dp-90, 0x1.b81b6c5p-119, 0x1.5993c439041fep-150};
  double turns = 0;
  UNROLLED for (int i = 0; i < 5; i++) turns += x * parts[i] - __builtin_rint(x * parts[i]);
  return turns - __builtin_rint(turns) + x * parts[5];
}

// For at most a quarter turn either way.
INLINE float sine_of_turns(double turns) {
  const float r = turns * 6.283185307179586, z = r * r;
  const float high = mad(2.6052644e-06f, z, -0.000198093388f);
  return mad(mad(mad(high, z, 0.00833306182f), z, -0.166666597f) * z, r, r);
}

INLINE float nl_sin(float x) {
  const double turns = turns_of(x), mirrored = __builtin_copysign(0.5, turns) - turns;
  const float y = sine_of_turns(__builtin_fabs(turns) > 0.25 ? mirrored : turns);
  return x == 0 ? x : y;
}

INLINE float nl_cos(float x) { return sine_of_turns(0.25 - __builtin_fabs(turns_of(x))); }
