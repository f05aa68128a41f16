// Windows over three spatial axes: output o and tap k meet input o * STRIDE + k * DILATION - PAD.

struct Point {
  int z, y, x;
};

#define INPUTS (Index(INPUT_0) * INPUT_1 * INPUT_2)
#define OUTPUTS (Index(OUTPUT_0) * OUTPUT_1 * OUTPUT_2)

template <typename Flat>
__device__ __forceinline__ Point unravel(Flat flat, int depth, int height, int width) {
  return {int(flat / width / height % depth), int(flat / width % height), int(flat % width)};
}

template <typename Flat>
__device__ inline Point input_point(Flat flat) { return unravel(flat, INPUT_0, INPUT_1, INPUT_2); }
template <typename Flat>
__device__ inline Point output_point(Flat flat) {
  return unravel(flat, OUTPUT_0, OUTPUT_1, OUTPUT_2);
}
__device__ inline Point tap_point(unsigned flat) {
  return unravel(flat, KERNEL_0, KERNEL_1, KERNEL_2);
}

// The input that an output meets through a tap; false where that is padding.
__device__ inline bool input_of(Point o, Point k, Point& i) {
  i = {o.z * STRIDE_0 + k.z * DILATION_0 - PAD_0, o.y * STRIDE_1 + k.y * DILATION_1 - PAD_1,
       o.x * STRIDE_2 + k.x * DILATION_2 - PAD_2};
  const auto inside = [](int at, int size, int pad, int reach) {
    return (pad == 0 && reach < size) || unsigned(at) < unsigned(size);
  };
  return inside(i.z, INPUT_0, PAD_0, (OUTPUT_0 - 1) * STRIDE_0 + (KERNEL_0 - 1) * DILATION_0) &
         inside(i.y, INPUT_1, PAD_1, (OUTPUT_1 - 1) * STRIDE_1 + (KERNEL_1 - 1) * DILATION_1) &
         inside(i.x, INPUT_2, PAD_2, (OUTPUT_2 - 1) * STRIDE_2 + (KERNEL_2 - 1) * DILATION_2);
}

// The output that meets an input through a tap; false if there is none.
__device__ inline bool output_of(Point i, Point k, Point& o) {
  const auto solve = [](int shifted, unsigned stride, unsigned size, int& at) {
    at = unsigned(shifted) / stride;
    return (unsigned(shifted) < size * stride) & (unsigned(shifted) % stride == 0);
  };
  return solve(i.z + PAD_0 - k.z * DILATION_0, STRIDE_0, OUTPUT_0, o.z) &
         solve(i.y + PAD_1 - k.y * DILATION_1, STRIDE_1, OUTPUT_1, o.y) &
         solve(i.x + PAD_2 - k.x * DILATION_2, STRIDE_2, OUTPUT_2, o.x);
}
