// Windows over three axes Z, Y and X, each with its INPUT, OUTPUT, KERNEL, STRIDE, PAD and DILATION.
#pragma once
#include "task.h"

#define INPUT_PIXELS (INPUT_Z * INPUT_Y * INPUT_X)
#define OUTPUT_PIXELS (OUTPUT_Z * OUTPUT_Y * OUTPUT_X)
#define TAPS (KERNEL_Z * KERNEL_Y * KERNEL_X)

// The input position that output `o` meets at tap `k`.
#define MET(axis, o, k) ((o) * STRIDE_##axis + (k) * DILATION_##axis - PAD_##axis)
#define IS_PADDED(axis) \
  (PAD_##axis || MET(axis, OUTPUT_##axis - 1, KERNEL_##axis - 1) >= INPUT_##axis)
#define IS_INSIDE(axis, i) (!IS_PADDED(axis) || (unsigned long)(i) < INPUT_##axis)
// The first output that meets an input at or after `i` at tap `k`, or else OUTPUT.
#define FIRST_MEETING(axis, i, k) \
  min(CEIL_DIV(max((i) - MET(axis, 0, k), 0), STRIDE_##axis), OUTPUT_##axis)

// The output that meets input `i` at tap `k`, or -1.
#define MEETING(axis, i, k) meeting(i - MET(axis, 0, k), STRIDE_##axis, OUTPUT_##axis)
INLINE long meeting(unsigned long distance, long stride, long outputs) {
  return distance % stride == 0 && distance / stride < outputs ? distance / stride : -1;
}

#define FOR_TAPS(kz, ky, kx)               \
  for (long kz = 0; kz < KERNEL_Z; kz++)   \
    for (long ky = 0; ky < KERNEL_Y; ky++) \
      for (long kx = 0; kx < KERNEL_X; kx++)

INLINE long tap_number(long kz, long ky, long kx) { return (kz * KERNEL_Y + ky) * KERNEL_X + kx; }

INLINE long input_pixel(long image, long z, long y, long x) {
  return ((image * INPUT_Z + z) * INPUT_Y + y) * INPUT_X + x;
}

INLINE long output_pixel(long image, long z, long y, long x) {
  return ((image * OUTPUT_Z + z) * OUTPUT_Y + y) * OUTPUT_X + x;
}
