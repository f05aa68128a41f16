// What the direct convolutions share. There are IMAGES channels-last images and GROUPS groups, each
// with CHANNELS channels in x and FILTERS in y. Weights are in C order.
#pragma once
#include "vector.h"
#include "windows.h"

#define X_WIDTH (GROUPS * CHANNELS)
#define Y_WIDTH (GROUPS * FILTERS)
#define FILTER_SIZE (CHANNELS * TAPS)
// The taps along X make one contiguous run if nothing lies between them.
#define RUN_TAPS (GROUPS == 1 && DILATION_X == 1 ? KERNEL_X : 1)
// How much of the padded input the windows cover.
#define SPAN(axis) (MET(axis, OUTPUT_##axis - 1, KERNEL_##axis - 1) + PAD_##axis + 1)
// How far a tap lies from the start of its window, as `offset` measures it.
#define OF_TAP(offset, tap)                             \
  offset(0, (tap) / (KERNEL_Y * KERNEL_X) * DILATION_Z, \
         (tap) / KERNEL_X % KERNEL_Y * DILATION_Y, (tap) % KERNEL_X * DILATION_X)

#ifdef COPIES_X
// With COPIES_X, kernels read a copy of x that has its padding written out, and so check no bounds.
#define EXTENT(axis) (COPIES_X ? SPAN(axis) : INPUT_##axis)
#define PADDED_X ((real *)arrays[COPIES_X ? OUTPUT + 1 : 0])

INLINE long padded_offset(long image, long z, long y, long x) {
  return (((image * EXTENT(Z) + z) * EXTENT(Y) + y) * EXTENT(X) + x) * X_WIDTH;
}

// Where the window of an output pixel starts.
INLINE long window_offset(unsigned long pixel) {
  return padded_offset(pixel / OUTPUT_PIXELS, pixel / (OUTPUT_Y * OUTPUT_X) % OUTPUT_Z * STRIDE_Z,
                       pixel / OUTPUT_X % OUTPUT_Y * STRIDE_Y, pixel % OUTPUT_X * STRIDE_X);
}

INLINE long tap_offset(unsigned long tap) { return OF_TAP(padded_offset, tap); }

#if COPIES_X
// X_IMAGE, X_CHANNEL, X_Z, X_Y and X_X are the strides of x.
TASK(pad) {
  FOR_SHARE(line, IMAGES * SPAN(Z) * SPAN(Y)) {
    const long image = line / (SPAN(Z) * SPAN(Y));
    const long z = line / SPAN(Y) % SPAN(Z) - PAD_Z, y = line % SPAN(Y) - PAD_Y;
    const long before = min(PAD_X, SPAN(X));
    const long count = IS_INSIDE(Z, z) && IS_INSIDE(Y, y) ? min(INPUT_X, SPAN(X) - before) : 0;
    const real *from = (const real *)arrays[0] + image * X_IMAGE + z * X_Z + y * X_Y;
    real *to = PADDED_X + line * SPAN(X) * X_WIDTH;
    clear(to, before * X_WIDTH);
    for (long x = 0; x < count; x++)
      INDEPENDENT for (long c = 0; c < X_WIDTH; c++)
        to[(before + x) * X_WIDTH + c] = from[x * X_X + c * X_CHANNEL];
    clear(to + (before + count) * X_WIDTH, (SPAN(X) - before - count) * X_WIDTH);
  }
}
#endif
#endif
