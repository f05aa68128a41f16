// A convolution whose output was max-pooled by the windows POOL_KERNEL_X and so on. `dy` and `taps`
// hold, for each pooled pixel and filter, the gradient and the tap of the window that it goes to.
// One filter's values stay in registers, HELD vectors at a time, for CHUNK pooled pixels.
//
// Zero times inf or NaN is NaN, so where the other operand holds one, the zeros are not skipped.
#pragma once
#include "convolution.h"
#include "finite.h"

#define POOLED_PIXELS (POOL_OUTPUT_Z * POOL_OUTPUT_Y * POOL_OUTPUT_X)
#define POOL_TAPS (POOL_KERNEL_Z * POOL_KERNEL_Y * POOL_KERNEL_X)
// The vectors of a filter from `first` on, of which it has VECTORS.
#define FOR_HELD(v, first) UNROLLED for (int v = 0; v < HELD; v++) if (first + v < VECTORS)

// These give where an output's window starts in a padded image, as `offset` measures it.
#define OF_POOLED_PIXEL(offset, image, pixel)                                   \
  offset(image, (pixel) / (POOL_OUTPUT_Y * POOL_OUTPUT_X) * POOL_STRIDE_Z * STRIDE_Z, \
         (pixel) / POOL_OUTPUT_X % POOL_OUTPUT_Y * POOL_STRIDE_Y * STRIDE_Y,    \
         (pixel) % POOL_OUTPUT_X * POOL_STRIDE_X * STRIDE_X)
#define OF_POOL_TAP(offset, tap)                                \
  offset(0, (tap) / (POOL_KERNEL_Y * POOL_KERNEL_X) * STRIDE_Z, \
         (tap) / POOL_KERNEL_X % POOL_KERNEL_Y * STRIDE_Y, (tap) % POOL_KERNEL_X * STRIDE_X)

// The gradient of one pixel of the convolution's output, zero or not.
RARELY real spread(const real *dy, const TAP *taps, long image, long pixel, long filter) {
  const long z = pixel / (OUTPUT_Y * OUTPUT_X), y = pixel / OUTPUT_X % OUTPUT_Y;
  real sum = 0;
  for (long tap = 0; tap < POOL_TAPS; tap++) {
    const long kz = tap / (POOL_KERNEL_Y * POOL_KERNEL_X), ky = tap / POOL_KERNEL_X % POOL_KERNEL_Y;
    const long pz = meeting(z - kz, POOL_STRIDE_Z, POOL_OUTPUT_Z);
    const long py = meeting(y - ky, POOL_STRIDE_Y, POOL_OUTPUT_Y);
    const long px = meeting(pixel % OUTPUT_X - tap % POOL_KERNEL_X, POOL_STRIDE_X, POOL_OUTPUT_X);
    const long window = image * POOLED_PIXELS + (pz * POOL_OUTPUT_Y + py) * POOL_OUTPUT_X + px;
    if (pz >= 0 && py >= 0 && px >= 0 && taps[window * FILTERS + filter] == tap)
      sum += dy[window * FILTERS + filter];
  }
  return sum;
}
