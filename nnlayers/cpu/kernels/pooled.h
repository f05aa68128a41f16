// A convolution whose output was max-pooled by the windows POOL_KERNEL_X and so on. `dy` and `taps`
// hold, for each pooled pixel and filter, the gradient and the tap of the window that it goes to.
// One filter's values stay in registers, HELD vectors at a time, for CHUNK pooled pixels.
#pragma once
#include "convolution.h"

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
