// Where a product's operands lie. Each is a stack of layers, whose lines are contiguous. A tile
// takes them in boxes of lines of 128 bytes. Those run along k, or else across it.

constexpr int LINE_BYTES = 128, DEPTH = LINE_BYTES / sizeof(T);

// The first element of a box.
struct Box {
  int inner, line, layer;
};

__device__ inline Box box_at(bool along_k, int across, int k, int layer) {
  return along_k ? Box{k, across, layer} : Box{across, k, layer};
}

#if GATHERS

// A's lines are the windows of a GRID over each image, and its layers are their taps.
struct Window {
  int image, start[3];
};

__device__ inline Window window_at(unsigned line) {
  const unsigned x = line % GRID_2, row = line / GRID_2, y = row % GRID_1, plane = row / GRID_1;
  const int z = plane % GRID_0;
  return {int(plane / GRID_0),
          {START_0 + z * STRIDE_0, START_1 + int(y) * STRIDE_1, START_2 + int(x) * STRIDE_2}};
}

// Steps that one tap's channels take.
constexpr int BLOCKS = (A_INNER + DEPTH - 1) / DEPTH;

#endif

// Each form gives a batch's steps along k, their boxes, and the result's row for each m, or -1.
#if !GATHERS

__device__ inline int steps_of(int) { return STEPS; }
__device__ inline Box a_box(int batch, int m, int step) {
  return box_at(A_ALONG_K, m, step * DEPTH, A_LAYERS > 1 ? batch : 0);
}
__device__ inline Box b_box(int batch, int n, int step) {
  return box_at(B_ALONG_K, n, step * DEPTH, B_LAYERS > 1 ? batch : 0);
}
__device__ inline int row_of(int batch, int m) { return m < M ? batch * M + m : -1; }

#elif MAKES_IMAGES

// Along k lie taps and their channels. In the gradient of a strided convolution, the pixels at each
// offset within a CELL meet other taps, and so are a batch of their own.
__device__ inline int steps_of(int batch) {
  return BATCHES > 1 ? (FIRST_TAP[batch + 1] - FIRST_TAP[batch]) * BLOCKS : STEPS;
}
__device__ inline Box a_box(int batch, int m, int step) {
  return {step % BLOCKS * DEPTH, m, FIRST_TAP[batch] + step / BLOCKS};
}
__device__ inline Box b_box(int batch, int n, int step) {
  const Box a = a_box(batch, 0, step);
  return box_at(B_ALONG_K, n, a.inner, FILTER_TAP[a.layer]);
}
__device__ inline int row_of(int batch, int m) {
  if (BATCHES == 1 || m >= M) return m < M ? m : -1;
  const Window window = window_at(m);
  const int z = (window.start[0] - START_0) * CELL_0 + batch / CELL_2 / CELL_1;
  const int y = (window.start[1] - START_1) * CELL_1 + batch / CELL_2 % CELL_1;
  const int x = (window.start[2] - START_2) * CELL_2 + batch % CELL_2;
  if (z >= RESULT_0 || y >= RESULT_1 || x >= RESULT_2) return -1;
  return ((window.image * RESULT_0 + z) * RESULT_1 + y) * RESULT_2 + x;
}

#else

// The filters' gradient: along k lie pixels, and along m taps and their channels, in whole boxes.
constexpr int PADDED = BLOCKS * DEPTH;

__device__ inline int steps_of(int) { return STEPS; }
__device__ inline Box a_box(int, int m, int step) {
  return {m % PADDED, step * DEPTH, m < M ? m / PADDED : 0};
}
__device__ inline Box b_box(int, int n, int step) { return {n, step * DEPTH, 0}; }
__device__ inline int row_of(int, int m) {
  return m < M && m % PADDED < A_INNER ? m / PADDED * A_INNER + m % PADDED : -1;
}

#endif
