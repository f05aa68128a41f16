// Convolution with one filter for each of CHANNELS channels, which are innermost in the IMAGES
// images and in the weights. A task owns some lines of y, or of dx with BACKWARD.
#include "finite.h"
#include "windows.h"

#define FOR_CHANNELS(c, count) \
  for (long c = 0, count; c < CHANNELS && (count = LEFT(CHANNELS, c, LANES)); c += LANES)
#define FOR_KERNEL_X(kx) UNROLLED for (long kx = 0; kx < KERNEL_X; kx++)

// PARTNER is the position on the other side that own position `i` meets at tap `k`, or -1.
#if BACKWARD
#define OWN(axis) INPUT_##axis
#define PARTNER(axis, i, k) MEETING(axis, i, k)
#define other_pixel output_pixel
#else
#define OWN(axis) OUTPUT_##axis
#define PARTNER(axis, i, k) (IS_INSIDE(axis, MET(axis, i, k)) ? MET(axis, i, k) : -1)
#define other_pixel input_pixel
#endif
#define LINES (IMAGES * OWN(Z) * OWN(Y))

// The line of `other` that an own line meets at the taps of one row of the kernel, or null.
INLINE const real *partner_line(const real *other, long line, long row) {
  const long z = PARTNER(Z, line / OWN(Y) % OWN(Z), row / KERNEL_Y);
  const long y = PARTNER(Y, line % OWN(Y), row % KERNEL_Y);
  return z < 0 || y < 0 ? 0 : other + other_pixel(line / (OWN(Z) * OWN(Y)), z, y, 0) * CHANNELS;
}

// Padding is skipped, but its zeros times inf or NaN are NaN. This adds `factor` times 0 to `to`
// for each tap and each pixel of the line that meets padding there.
RARELY void add_padding(real *to, const real *factor, long line, bool to_weights) {
  for (long tap = 0; tap < TAPS; tap++) {
    const long z = PARTNER(Z, line / OWN(Y) % OWN(Z), tap / (KERNEL_Y * KERNEL_X));
    const long y = PARTNER(Y, line % OWN(Y), tap / KERNEL_X % KERNEL_Y);
    for (long i = 0; i < OWN(X); i++)
      if (z < 0 || y < 0 || PARTNER(X, i, tap % KERNEL_X) < 0)
        for (long c = 0; c < CHANNELS; c++)
          to[(to_weights ? tap : i) * CHANNELS + c] +=
              factor[(to_weights ? i : tap) * CHANNELS + c] * 0;
  }
}

#ifndef PARTS
TASK(convolve) {
  const bool skips = BACKWARD || are_finite(arrays[1], TAPS * CHANNELS);
  FOR_SHARE(line, LINES) {
    real *y = (real *)arrays[OUTPUT] + line * OWN(X) * CHANNELS;
    clear(y, OWN(X) * CHANNELS);
    for (long row = 0; row < KERNEL_Z * KERNEL_Y; row++) {
      const real *x = partner_line(arrays[0], line, row);
      const real *w = (const real *)arrays[1] + row * KERNEL_X * CHANNELS;
      if (x) FOR_CHANNELS(c, count) {
        vec weights[KERNEL_X];
        FOR_KERNEL_X(kx) weights[kx] = load_first(w + kx * CHANNELS + c, count);
        for (long i = 0; i < OWN(X); i++) {
          vec sum = load_first(y + i * CHANNELS + c, count);
          FOR_KERNEL_X(kx) {
            const long j = PARTNER(X, i, kx);
            if (j >= 0) sum += weights[kx] * load_first(x + j * CHANNELS + c, count);
          }
          store_first(y + i * CHANNELS + c, sum, count);
        }
      }
    }
    if (!skips) add_padding(y, arrays[1], line, 0);
    for (long i = 0; i < OWN(X); i++)
      finish(arrays, y + i * CHANNELS, line * OWN(X) + i, 0, CHANNELS);
  }
}

#else
#define ALWAYS_MEETS(axis)                                                   \
  (MET(axis, 0, KERNEL_##axis - 1) >= 0 && DILATION_##axis <= INPUT_##axis && \
   MET(axis, OUTPUT_##axis - 1, 0) < INPUT_##axis)

// dw from x and dy, as PARTS partial sums.
TASK(sum_parts) {
  real *partial = (real *)arrays[3] + task * TAPS * CHANNELS;
  clear(partial, TAPS * CHANNELS);
  FOR_SHARE(line, LINES) {
    const real *dy = (const real *)arrays[1] + line * OUTPUT_X * CHANNELS;
    for (long row = 0; row < KERNEL_Z * KERNEL_Y; row++) {
      const real *x = partner_line(arrays[0], line, row);
      if (x) FOR_CHANNELS(c, count) {
        vec sums[KERNEL_X] = {0};
        for (long i = 0; i < OUTPUT_X; i++) {
          const vec gradient = load_first(dy + i * CHANNELS + c, count);
          FOR_KERNEL_X(kx) {
            const long j = PARTNER(X, i, kx);
            if (j >= 0) sums[kx] += gradient * load_first(x + j * CHANNELS + c, count);
          }
        }
        FOR_KERNEL_X(kx) {
          real *to = partial + (row * KERNEL_X + kx) * CHANNELS + c;
          store_first(to, load_first(to, count) + sums[kx], count);
        }
      }
    }
  }
  // An inf or NaN in dy shows in the sums, unless all its window lies in the padding.
  if (ALWAYS_MEETS(Z) && ALWAYS_MEETS(Y) && ALWAYS_MEETS(X) && are_finite(partial, TAPS * CHANNELS))
    return;
  FOR_SHARE(line, LINES)
    add_padding(partial, (const real *)arrays[1] + line * OUTPUT_X * CHANNELS, line, 1);
}

TASK(combine) {
  const real *partial = arrays[3];
  real *dw = arrays[2];
  FOR_SHARE(tap, TAPS) FOR_CHANNELS(c, count) {
    vec sum = {0};
    for (long part = 0; part < PARTS; part++)
      sum += load_first(partial + (part * TAPS + tap) * CHANNELS + c, count);
    store_first(dw + tap * CHANNELS + c, sum, count);
  }
}
#endif
