// Convolution and its gradients as products whose operands are gathered on the fly, one batch for
// each group. All arrays are channels-last; X and Y are five strides each. A group has IN input
// channels and OUT output channels, and along k, or m for the weights, channels vary fastest.

#define AT(strides, outer, channel, point)                                                       \
  (Index(outer) * strides##_0 + Index(channel) * strides##_1 + Index((point).z) * strides##_2 + \
   Index((point).y) * strides##_3 + Index((point).x) * strides##_4)

// The input that a pixel of the output meets through a tap and channel. The offset is a sum of one
// term for each, so that the term which a loop does not change is computed once.
__device__ inline Element in_window(Count group, Count pixel, Count element) {
  const Point o = output_point(pixel), k = tap_point(element / IN);
  const Point start = {o.z * STRIDE_0 - PAD_0, o.y * STRIDE_1 - PAD_1, o.x * STRIDE_2 - PAD_2};
  const Point reach = {k.z * DILATION_0, k.y * DILATION_1, k.x * DILATION_2};
  Point i;
  return {AT(X, pixel / OUTPUTS, group * IN, start) + AT(X, 0, element % IN, reach),
          input_of(o, k, i)};
}

#if PART == 0

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const T* x, const T* w, Out* y, const __grid_constant__ Operands operands AND_SIZES) {
  LOAD_SIZES;
  tiled_product<true, true>(
      x, [](Count group, Count m, Count k) { return in_window(group, m, k); },
      w, [](Count group, Count n, Count k) { return Element{Index((group * OUT + n) * K + k), true}; },
      [&](Count group, Count, Count m, Count n, real value) {
        const Index channel = group * OUT + n;
        y[m * (BATCHES * OUT) + channel] =
            finish(value, operands, m / OUTPUTS, channel, output_point(m));
      });
}

#elif PART == 1

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const T* dy, const T* w, Out* dx, const __grid_constant__ Operands operands AND_SIZES) {
  LOAD_SIZES;
  tiled_product<true, false>(
      dy,
      [](Count group, Count m, Count k) {
        Point o;
        const bool exists = output_of(input_point(m), tap_point(k / OUT), o);
        return Element{AT(Y, m / INPUTS, group * OUT + k % OUT, o), exists};
      },
      w,
      [](Count group, Count n, Count k) {
        return Element{Index(((group * OUT + k % OUT) * TAPS + k / OUT) * IN + n), true};
      },
      [&](Count group, Count, Count m, Count n, real value) {
        const Index channel = group * IN + n;
        dx[m * (BATCHES * IN) + channel] =
            finish(value, operands, m / INPUTS, channel, input_point(m));
      });
}

#else

// Here a batch is one group of one sample, and each sample has K pixels of its own.
__device__ inline Count pixel_of(Count batch, Count k) {
  return BATCHES > GROUPS ? batch / GROUPS * K + k : k;
}
__device__ inline Count group_of(Count batch) { return BATCHES > GROUPS ? batch % GROUPS : batch; }

// Each split writes its own share, as (split, batch, tap, input channel, output channel).
extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const T* x, const T* dy, real* shares AND_SIZES) {
  LOAD_SIZES;
  tiled_product<false, false>(
      x,
      [](Count batch, Count m, Count k) {
        return in_window(group_of(batch), pixel_of(batch, k), m);
      },
      dy,
      [](Count batch, Count n, Count k) {
        return Element{Index((pixel_of(batch, k) * GROUPS + group_of(batch)) * OUT + n), true};
      },
      [&](Count batch, Count split, Count m, Count n, real value) {
        shares[((split * BATCHES + batch) * M + m) * N + n] = value;
      });
}

#endif
