// Pooling of IMAGES channels-last images; in C order, each channel counts as an image of its own.
// A task owns some lines of the output. TAP is the type of the taps, and KIND says what is done.
#include "vector.h"
#include "windows.h"

#define MAXIMUM 0
#define PICK 1
#define SUM 2

#ifndef SPREADS
typedef TAP narrow_taps __attribute__((vector_size(LANES * sizeof(TAP))));

INLINE wholes choose(wholes wins, wholes a, wholes b) { return wins & a | ~wins & b; }

// `count` channels of one window, whose first lies at `x` in the image's first pixel.
INLINE void pool_window(real *y, TAP *taps, const real *x, long oz, long oy, long ox, long count) {
  vec result = (vec){0} - (KIND == MAXIMUM ? INFINITY : 0);
  narrow_taps narrow = {0};
  if (KIND == PICK) copy_bytes(&narrow, taps, count * sizeof *taps);
  wholes chosen = __builtin_convertvector(narrow, wholes);
  // From the last tap to the first, which therefore wins a tie.
  _Pragma("GCC unroll 9") for (int tap = TAPS - 1; tap >= 0; tap--) {
    const long iz = MET(Z, oz, tap / (KERNEL_Y * KERNEL_X));
    const long iy = MET(Y, oy, tap / KERNEL_X % KERNEL_Y), ix = MET(X, ox, tap % KERNEL_X);
    if (!IS_INSIDE(Z, iz) || !IS_INSIDE(Y, iy) || !IS_INSIDE(X, ix)) continue;
    const vec value = load_first(x + input_pixel(0, iz, iy, ix) * CHANNELS, count);
    const wholes wins =
        KIND == PICK ? (wholes)(chosen == tap) : (wholes)((value >= result) | (value != value));
    result = KIND == SUM ? result + value : (vec)choose(wins, (wholes)value, (wholes)result);
    if (KIND == MAXIMUM) chosen = choose(wins, (wholes){0} + tap, chosen);
  }
  store_first(y, result, count);
  narrow = __builtin_convertvector(chosen, narrow_taps);
  if (KIND == MAXIMUM) copy_bytes(taps, &narrow, count * sizeof *taps);
}

TASK(pool) {
  FOR_SHARE(line, IMAGES * OUTPUT_Z * OUTPUT_Y) {
    const real *x = (const real *)arrays[0] + line / (OUTPUT_Z * OUTPUT_Y) * INPUT_PIXELS * CHANNELS;
    const long oz = line / OUTPUT_Y % OUTPUT_Z, oy = line % OUTPUT_Y;
    for (long ox = 0; ox < OUTPUT_X; ox++) {
      const long at = (line * OUTPUT_X + ox) * CHANNELS, rest = CHANNELS % LANES;
      real *y = (real *)arrays[KIND == PICK ? 2 : 1] + at;
      TAP *taps = KIND == SUM ? 0 : (TAP *)arrays[KIND == PICK ? 1 : 2] + at;
      long c = 0;
      for (; c < CHANNELS - rest; c += LANES) pool_window(y + c, taps + c, x + c, oz, oy, ox, LANES);
      if (rest) pool_window(y + c, taps + c, x + c, oz, oy, ox, rest);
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
          INDEPENDENT for (long c = 0; c < CHANNELS; c++) {
            const real value = dy[at + c];
            sums[MET(X, ox, kx) * CHANNELS + c] += KIND == SUM || taps[at + c] == tap ? value : 0;
          }
        }
  }
}
#endif
