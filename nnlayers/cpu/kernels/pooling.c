// Pooling of IMAGES channels-last images; in C order, each channel counts as an image of its own.
// A task owns some lines of the output. TAP is the type of the taps, and KIND says what is done.
#include "windows.h"

#define MAXIMUM 0
#define PICK 1
#define SUM 2
#define BLOCK (CHANNELS < 64 ? CHANNELS : 64)
#define FOR_BLOCKS(start, count)                                                   \
  for (long start = 0, count; start < CHANNELS; start += BLOCK)                    \
    if ((count = CHANNELS % BLOCK ? min(BLOCK, CHANNELS - start) : BLOCK))
#define FOR_LANES(c, count) INDEPENDENT for (long c = 0; c < count; c++)

#ifndef SPREADS
TASK(pool) {
  const real *x = arrays[0];
  real *y = arrays[KIND == PICK ? 2 : 1];
  TAP *taps = KIND == SUM ? 0 : arrays[KIND == PICK ? 1 : 2];
  FOR_SHARE(line, IMAGES * OUTPUT_Z * OUTPUT_Y) {
    const long image = line / (OUTPUT_Z * OUTPUT_Y), oz = line / OUTPUT_Y % OUTPUT_Z;
    const long oy = line % OUTPUT_Y;
    for (long ox = 0; ox < OUTPUT_X; ox++) FOR_BLOCKS(start, count) {
      const long at = (line * OUTPUT_X + ox) * CHANNELS + start;
      real result[BLOCK];
      int chosen[BLOCK];
      FOR_LANES(c, count) {
        result[c] = KIND == MAXIMUM ? -INFINITY : 0;
        chosen[c] = KIND == PICK ? taps[at + c] : 0;
      }
      // From the last tap to the first, which therefore wins a tie.
      for (int tap = TAPS - 1; tap >= 0; tap--) {
        const long iz = MET(Z, oz, tap / (KERNEL_Y * KERNEL_X));
        const long iy = MET(Y, oy, tap / KERNEL_X % KERNEL_Y), ix = MET(X, ox, tap % KERNEL_X);
        if (!IS_INSIDE(Z, iz) || !IS_INSIDE(Y, iy) || !IS_INSIDE(X, ix)) continue;
        const real *from = x + input_pixel(image, iz, iy, ix) * CHANNELS + start;
        FOR_LANES(c, count) {
          const real value = from[c], before = result[c];
          const bool wins = KIND == PICK ? chosen[c] == tap : (value >= before) | (value != value);
          result[c] = KIND == SUM ? before + value : wins ? value : before;
          if (KIND == MAXIMUM) chosen[c] = wins ? tap : chosen[c];
        }
      }
      FOR_LANES(c, count) y[at + c] = result[c];
      if (KIND == MAXIMUM) FOR_LANES(c, count) taps[at + c] = chosen[c];
    }
  }
}

#else
// Each output `o` whose window holds input `i`, with the tap `k` at which it does.
#define FOR_COVERING(axis, i, o, k)                                                              \
  for (long o = FIRST_MEETING(axis, i, KERNEL_##axis - 1), k;                                    \
       o < OUTPUT_##axis && (k = (i - MET(axis, o, 0)) / DILATION_##axis, MET(axis, o, 0) <= i); \
       o++)                                                                                      \
    if (MET(axis, o, k) == i)

TASK(pool) {
  const real *dy = arrays[0];
  const TAP *taps = arrays[1];
  real *dx = arrays[KIND == PICK ? 2 : 1];
  FOR_SHARE(line, IMAGES * INPUT_Z * INPUT_Y) {
    const long image = line / (INPUT_Z * INPUT_Y), iz = line / INPUT_Y % INPUT_Z;
    const long iy = line % INPUT_Y;
    real *sums = dx + line * INPUT_X * CHANNELS;
    clear(sums, INPUT_X * CHANNELS);
    FOR_COVERING(Z, iz, oz, kz) FOR_COVERING(Y, iy, oy, ky)
      for (long kx = 0; kx < KERNEL_X; kx++)
        for (long ox = FIRST_MEETING(X, 0, kx); ox < FIRST_MEETING(X, INPUT_X, kx); ox++) {
          const long at = output_pixel(image, oz, oy, ox) * CHANNELS;
          const int tap = tap_number(kz, ky, kx);
          FOR_LANES(c, CHANNELS) {
            const real value = dy[at + c];
            sums[MET(X, ox, kx) * CHANNELS + c] += KIND == SUM || taps[at + c] == tap ? value : 0;
          }
        }
  }
}
#endif
