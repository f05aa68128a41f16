// Convolution and its gradients as products whose operands are gathered on the fly, one batch for
// each group. X, W and Y are the strides of each array's five axes. A group has IN input channels
// and OUT output channels, and along k, or m for the weights, channels vary fastest.

template <typename Stride>
__device__ inline Index offset(Index outer, Index channel, Point p, Stride s0, Stride s1, Stride s2,
                               Stride s3, Stride s4) {
  return outer * s0 + channel * s1 + p.z * s2 + p.y * s3 + p.x * s4;
}
#define AT(strides, outer, channel, point)                                                     \
  offset<Index>(outer, channel, point, strides##_0, strides##_1, strides##_2, strides##_3, \
                strides##_4)

// The input that an output pixel of the batch meets through a tap and channel.
__device__ inline real window_element(const T* x, Count group, Count pixel, Count element,
                                      bool inside) {
  Point i;
  inside &= input_of(output_point(pixel), tap_point(element / IN), i);
  return inside ? real(x[AT(X, pixel / OUTPUTS, group * IN + element % IN, i)]) : real(0);
}

#if PART == 0

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const T* __restrict__ x, const T* __restrict__ w, Out* __restrict__ y,
             const __grid_constant__ Operands operands) {
  tiled_product<true, true>(
      [&](Count group, Count m, Count k, bool inside) {
        return window_element(x, group, m, k, inside);
      },
      [&](Count group, Count n, Count k, bool inside) {
        return inside ? real(w[AT(W, group * OUT + n, k % IN, tap_point(k / IN))]) : real(0);
      },
      [&](Count group, Count, Count m, Count n, real value) {
        const Index image = m / OUTPUTS, channel = group * OUT + n;
        const Point p = output_point(m);
        y[AT(Y, image, channel, p)] = finish(value, operands, image, channel, p);
      });
}

#elif PART == 1

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const T* __restrict__ dy, const T* __restrict__ w, Out* __restrict__ dx,
             const __grid_constant__ Operands operands) {
  tiled_product<true, false>(
      [&](Count group, Count m, Count k, bool inside) {
        Point o;
        inside &= output_of(input_point(m), tap_point(k / OUT), o);
        return inside ? real(dy[AT(Y, m / INPUTS, group * OUT + k % OUT, o)]) : real(0);
      },
      [&](Count group, Count n, Count k, bool inside) {
        return inside ? real(w[AT(W, group * OUT + k % OUT, n, tap_point(k / OUT))]) : real(0);
      },
      [&](Count group, Count, Count m, Count n, real value) {
        const Index image = m / INPUTS, channel = group * IN + n;
        const Point p = input_point(m);
        dx[AT(X, image, channel, p)] = finish(value, operands, image, channel, p);
      });
}

#else

// Each split writes its own share, as (split, group, tap, input channel, output channel).
extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const T* __restrict__ x, const T* __restrict__ dy, real* __restrict__ shares) {
  tiled_product<false, false>(
      [&](Count group, Count m, Count k, bool inside) {
        return window_element(x, group, k, m, inside);
      },
      [&](Count group, Count n, Count k, bool inside) {
        return inside ? real(dy[AT(Y, k / OUTPUTS, group * OUT + n, output_point(k))]) : real(0);
      },
      [&](Count group, Count split, Count m, Count n, real value) {
        shares[((split * BATCHES + group) * M + m) * N + n] = value;
      });
}

#endif
