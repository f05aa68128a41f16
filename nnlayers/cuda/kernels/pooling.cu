// Pooling over channels-last arrays. One thread owns LANES channels of one point of the result,
// which has SIZE elements, so spreading gathers and needs no atomics.

__device__ inline Index own_element() { return (Index(blockIdx.x) * blockDim.x + threadIdx.x) * LANES; }

// Calls visit(tap, element) for each input in the window of the output `at`.
template <typename Visit>
__device__ inline void each_input(Index at, Visit visit) {
  const Index pixel = at / CHANNELS, image = pixel / OUTPUTS * INPUTS;
  const Point o = output_point(pixel);
#pragma unroll(UNROLLED_INPUTS)
  for (int tap = 0; tap < TAPS; ++tap)
    if (Point i; input_of(o, tap_point(tap), i))
      visit(tap, (image + (Index(i.z) * INPUT_1 + i.y) * INPUT_2 + i.x) * CHANNELS + at % CHANNELS);
}

// Calls visit(tap, element) for each output whose window holds the input `at`.
template <typename Visit>
__device__ inline void each_output(Index at, Visit visit) {
  const Index pixel = at / CHANNELS, image = pixel / INPUTS * OUTPUTS;
  const Point i = input_point(pixel);
  const int DEPTH = (KERNEL_0 + STRIDE_0 - 1) / STRIDE_0;
  const int HEIGHT = (KERNEL_1 + STRIDE_1 - 1) / STRIDE_1;
  const int WIDTH = (KERNEL_2 + STRIDE_2 - 1) / STRIDE_2;
#pragma unroll(UNROLLED_OUTPUTS)
  for (int nth = 0; nth < DEPTH * HEIGHT * WIDTH; ++nth) {
    const Point back = unravel(nth, DEPTH, HEIGHT, WIDTH);
    const Point k = {(i.z + PAD_0) % STRIDE_0 + back.z * STRIDE_0,
                     (i.y + PAD_1) % STRIDE_1 + back.y * STRIDE_1,
                     (i.x + PAD_2) % STRIDE_2 + back.x * STRIDE_2};
    if (Point o; k.z < KERNEL_0 && k.y < KERNEL_1 && k.x < KERNEL_2 && output_of(i, k, o))
      visit((k.z * KERNEL_1 + k.y) * KERNEL_2 + k.x,
            (image + (Index(o.z) * OUTPUT_1 + o.y) * OUTPUT_2 + o.x) * CHANNELS + at % CHANNELS);
  }
}

#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

extern "C" __global__ void max_pool(const T* __restrict__ x, T* __restrict__ y,
                                    Tap* __restrict__ taps AND_SIZES) {
  LOAD_SIZES;
  const Index at = own_element();
  if (at >= SIZE) return;
  real best[LANES];
  int winner[LANES];
  bool first = true;
  EACH_LANE best[lane] = -INFINITY, winner[lane] = 0;
  each_input(at, [&](int tap, Index element) {
    const auto values = load_pack<LANES>(x + element);
    EACH_LANE {
      const real value = real(lane_of(values, lane));
      if (first | (best[lane] == best[lane] & !(value <= best[lane])))
        best[lane] = value, winner[lane] = tap;
    }
    first = false;
  });
  store_pack(y + at, best);
  store_pack(taps + at, winner);
}

extern "C" __global__ void spread_to_taps(const T* __restrict__ dy, const Tap* __restrict__ taps,
                                          T* __restrict__ dx AND_SIZES) {
  LOAD_SIZES;
  const Index at = own_element();
  if (at >= SIZE) return;
  real total[LANES] = {};
  each_output(at, [&](int tap, Index element) {
    const auto values = load_pack<LANES>(dy + element);
    const auto winners = load_pack<LANES>(taps + element);
    EACH_LANE total[lane] += winners.at[lane] == tap ? real(lane_of(values, lane)) : real(0);
  });
  store_pack(dx + at, total);
}

extern "C" __global__ void pick_taps(const T* __restrict__ x, const Tap* __restrict__ taps,
                                     T* __restrict__ y AND_SIZES) {
  LOAD_SIZES;
  const Index at = own_element();
  if (at >= SIZE) return;
  const auto winners = load_pack<LANES>(taps + at);
  real picked[LANES] = {};
  each_input(at, [&](int tap, Index element) {
    EACH_LANE if (winners.at[lane] == tap) picked[lane] = real(x[element + lane]);
  });
  store_pack(y + at, picked);
}

extern "C" __global__ void sum_pool(const T* __restrict__ x, T* __restrict__ y AND_SIZES) {
  LOAD_SIZES;
  const Index at = own_element();
  if (at >= SIZE) return;
  real total[LANES] = {};
  each_input(at, [&](int, Index element) {
    const auto values = load_pack<LANES>(x + element);
    EACH_LANE total[lane] += real(lane_of(values, lane));
  });
  store_pack(y + at, total);
}

extern "C" __global__ void spread_to_windows(const T* __restrict__ dy, T* __restrict__ dx AND_SIZES) {
  LOAD_SIZES;
  const Index at = own_element();
  if (at >= SIZE) return;
  real total[LANES] = {};
  each_output(at, [&](int, Index element) {
    const auto values = load_pack<LANES>(dy + element);
    EACH_LANE total[lane] += real(lane_of(values, lane));
  });
  store_pack(dx + at, total);
}
